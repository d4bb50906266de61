"""The commands, as a user meets them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlhf_reinforce import Config, Trainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.recipe import load_recipe
from tests.support.launching import Job
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.toy_run import HELD_OUT, lines, saved_state, toy, write_recipe


@pytest.fixture
def recipe(model_dir):
    return write_recipe("task", model_dir)


@pytest.fixture
def run(capsys):
    """Runs a command, and returns what it printed."""

    def command(*words):
        capsys.readouterr()
        main([str(word) for word in words])
        return capsys.readouterr().out

    return command


def row(table, label):
    """The first figure of each column."""
    (line,) = [line for line in table.splitlines() if line.strip().startswith(label)]
    return [float(cell.split()[0]) for cell in re.split(r"\s{2,}", line.strip())[1:]]


def test_help_and_a_mistyped_setting_import_no_torch():
    script = """
import contextlib, sys
from rlhf_reinforce.cli import main
from rlhf_reinforce.recipe import load_recipe
for words in ["--help"], ["train", "--help"], ["train", "quickstart", "--lerning_rate", "1"]:
    with contextlib.suppress(SystemExit):
        main(words)
assert not {"torch", "transformers", "datasets", "numpy"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"--{name} " in done.stdout for name in Config.model_fields) and "--learning_rate" in done.stderr


MISTAKES = {
    "--lerning_rate 1": "Did you mean `--learning_rate`",
    "--max_steps many": "`max_steps` is 'many'",
    "--rewards [math": "--rewards line 1 is not valid YAML",
    "--dataset absent.jsonl": "absent.jsonl",
    "--dataset torn.jsonl": "torn.jsonl line 2",
    "--dataset empty.jsonl": "empty.jsonl",
    "--prompt_column task": "`task`",
    "--rewards bad.py:needs_column": "needs a column `level`",
    "--rewards []": "Set `rewards`",
    "--model ./absent": "./absent",
    "--num_generations 1": "`num_generations` must be at least 2",
    "--max_completion_length 256": "the model holds only 256 tokens",
    "--rewards bad.py:infinite": "`infinite`",
    "--rewards bad.py:too_few": "`too_few` gave 3 value(s) for 16",
    "--resume": "`--resume` needs `output_dir`",
    "--output_dir bad.py": "not a folder",
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_ends_with_a_few_lines_that_name_the_cause(recipe, capsys, words):
    Path("torn.jsonl").write_text('{"question": "1"}\n{"question": \n')
    Path("empty.jsonl").touch()
    Path("bad.py").write_text(
        "def infinite(completions, **_): return [float('inf')] * len(completions)\n"
        "def too_few(**_): return [1, 2, 3]\n"
        "def needs_column(level, **_): return level\n"
    )
    with pytest.raises(SystemExit) as ended:
        main(["train", recipe, *words.split()])
    printed = capsys.readouterr().err
    message = printed[printed.index("Error: ") :]
    assert ended.value.code == 2 and MISTAKES[words] in message
    assert len(message.splitlines()) <= 4 and "Traceback" not in printed


def test_a_crash_in_the_users_reward_is_not_dressed_up_as_a_mistake(recipe):
    Path("bad.py").write_text("def crash(**_): raise ValueError('mine')")
    with pytest.raises(ValueError, match="mine"):
        main(["train", recipe, "--rewards", "bad.py:crash"])


def test_train_equals_the_library_and_prints_code_that_loads_the_result(model_dir, recipe, run):
    printed = run("train", recipe, "--eval-dataset", "task/held_out.jsonl", "--learning_rate=1e-2", "--output_dir", "a")
    trainer = toy(model_dir, held_out=HELD_OUT, learning_rate=0.01, output_dir="b")
    result = trainer.train()
    assert lines("a") == lines("b")
    assert row(printed, "reward") == pytest.approx([e.metrics["eval_reward"] for e in (result.before, result.after)])
    exec("\n".join(line.strip() for line in printed.splitlines()[-2:]), names := {})
    ids = torch.tensor([[1, 5, 6, 7]])
    torch.testing.assert_close(names["model"](ids).logits, trainer.model(ids).logits)


def test_no_run_folder_is_overwritten_and_its_config_repeats_the_run_from_anywhere(recipe, run, capsys, monkeypatch):
    run("train", recipe, "--algorithm", "ppo", "--beta", 0.1, "--gradient_checkpointing", "--max_steps", 2)
    (first,) = Path("runs").resolve().iterdir()
    contents = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    assert yaml.safe_load(contents[first / "config.yaml"]).keys() == Config.model_fields.keys()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(SystemExit):
        run("train", first / "config.yaml")
    assert "already holds a run" in capsys.readouterr().err
    run("train", first / "config.yaml", "--output_dir", "null")
    (second,) = Path("runs").iterdir()
    assert lines(first) == lines(second) and torch.equal(saved_state(first, 2), saved_state(second, 2))
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_check_shows_the_first_step_as_training_will_see_it_and_writes_nothing(model_dir, recipe, run):
    printed, step = run("check", recipe), toy(model_dir).step()
    group = next(group for group in step.groups if group.varies)
    assert f"<bos><turn>u:{group.prompt.content[0]['content']}<eos><turn>a:" in printed
    assert all(f"[vowels {score.total:g}, extracted answer: " in printed for score in group.scores)
    assert all(score.text in printed for score in group.scores)
    assert f"signal: {sum(group.varies for group in step.groups)} of 4" in printed
    assert f"cut off at 8 tokens: {step.metrics['completions/clipped_ratio']:.0%}" in printed
    assert "path: fast, in float32" in printed and re.search(r"s a step, about [\d:]+ for 4 steps", printed)
    assert "nothing to learn" not in printed and not Path("runs").exists()


def test_check_says_when_there_is_no_signal_and_prints_escape_codes_as_text(recipe, run):
    Path("odd.jsonl").write_text('{"question": "1+1?", "answer": "\\u001b[2J"}')
    printed = run("check", recipe, "--dataset", "odd.jsonl", "--rewards", "exact_match")
    assert "signal: 0 of 4" in printed and "nothing to learn from" in printed
    assert "\\x1b[2J" in printed and "\x1b" not in printed


@pytest.mark.parametrize("lora_r", [2, 0])
def test_eval_puts_the_base_beside_the_result_and_repeats_the_runs_own_figures(model_dir, run, lora_r):
    settings = {"eval_dataset": "held_out.jsonl", "eval_num_generations": 4, "learning_rate": 0.03}
    recipe = write_recipe("task", model_dir, lora_r=lora_r, **settings)
    run("train", recipe, "--output_dir", "run")
    run("export", "run", "merged")
    base, trained = (line["eval_reward"] for line in lines("run") if "eval_reward" in line)
    assert trained > base and row(run("eval", recipe), "reward") == pytest.approx([base])
    for adapter in ("run", "run/final", "run/checkpoint-4", "merged"):
        assert row(run("eval", recipe, "--adapter", adapter), "reward") == pytest.approx([base, trained])


def test_eval_needs_no_training_data_and_says_when_it_has_nothing_else(recipe, run):
    assert "figures are for the training data" in run("eval", recipe)
    only = ["--dataset", "null", "--eval_dataset", "task/held_out.jsonl", "--eval_rewards", "math"]
    printed = run("eval", recipe, *only, "--eval_num_generations", 2)
    assert "training data" not in printed and len(row(printed, "pass@2") + row(printed, "share cut off")) == 2


def test_eval_never_passes_trained_rows_off_as_held_out(model_dir, run, caplog):
    recipe = write_recipe("task", model_dir, eval_size=3, max_steps=1)
    run("train", recipe, "--seed", 1, "--output_dir", "run")
    assert "reward" in run("eval", recipe, "--adapter", "run", "--eval_size", 8)
    assert "Only 6 rows are held out, not 8" in caplog.text
    logged = [line["eval_reward"] for line in lines("run") if "eval_reward" in line]
    assert row(run("eval", "run/config.yaml", "--adapter", "run"), "reward") == pytest.approx(logged, abs=1e-3)
    assert row(run("eval", recipe, "--adapter", "run"), "reward") == pytest.approx(logged, abs=1e-3)


def test_a_recipe_s_own_values_outlast_an_override(model_dir):
    recipe = write_recipe("task", model_dir, learning_rate=5e-5)
    assert load_recipe(recipe, Config, lora_r=0).learning_rate == 5e-5


def test_a_run_that_went_past_its_final_model_is_not_taken_for_finished(model_dir, recipe, run, capsys):
    toy(model_dir, max_steps=1, output_dir="run").train()
    with pytest.raises(ZeroDivisionError):
        toy(model_dir, output_dir="run", callbacks=[lambda *_: 1 / 0]).train(resume=True)
    for words in ["export", "run", "merged"], ["eval", recipe, "--adapter", "run"]:
        with pytest.raises(SystemExit):
            run(*words)
        assert "run/checkpoint-2" in capsys.readouterr().err


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_export_tells_a_base_that_was_changed_in_python_from_one_that_was_rounded(model_dir, run, capsys, stored):
    def train(folder, change):
        model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=stored)
        model.model.layers[1].self_attn.v_proj.weight.data += change
        toy(model, max_steps=1, output_dir=folder).train()

    train("same", 0), train("changed", 1e-3)
    assert "Wrote" in run("export", "same", "merged")
    with pytest.raises(SystemExit):
        run("export", "changed", "wrong")
    assert "trained on other weights" in capsys.readouterr().err and not Path("wrong").exists()


def test_a_rewards_secret_option_reaches_the_reward_and_no_file(recipe, run):
    Path("judge.py").write_text("def judge(completions, api_key): return [len(api_key)] * len(completions)")
    run("train", recipe, "--rewards", "{use: 'judge.py:judge', api_key: made-up-key}", "--output_dir", "out/run")
    run("export", "out/run", "out/merged")
    assert lines("out/run")[0]["reward"] == len("made-up-key")
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"made-up-key" in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("rewards", "math,length", ["math", "length"]),
        ("lora_target_modules", "q_proj,v_proj", ["q_proj", "v_proj"]),
        ("lora_target_modules", "q_proj", ["q_proj"]),
        ("lora_target_modules", r".*\.\d{1,2}\..*_proj", r".*\.\d{1,2}\..*_proj"),
        ("stop_tokens", r"\n", ["\n"]),
        ("stop_tokens", "13", [13]),
        ("stop_tokens", "[13, a]", [13, "a"]),
        *(("stop_tokens", mark, [mark]) for mark in ",:#"),
        ("stop_tokens", "null", []),
        ("report_to", "none", []),
        ("baseline", "none", "none"),
        ("system_prompt", "null", None),
    ],
)
def test_a_value_on_the_command_line_means_what_it_says(recipe, monkeypatch, name, typed, meant):
    seen = []
    monkeypatch.setattr("rlhf_reinforce.cli.commands.check_command", lambda config: seen.append(getattr(config, name)))
    main(["check", recipe, f"--{name}", typed])
    assert seen == [meant]


@pytest.mark.parametrize("name", ["quickstart", "svamp", "gsm8k_rloo", "gsm8k_grpo", "math"])
def test_a_bundled_maths_recipe_takes_a_step_on_local_data(model_dir, recipe, run, name):
    small = ["--dtype", "float32", "--prompts_per_step", 2, "--max_completion_length", 4, "--eval_size", "null"]
    data = ["--dataset", "task/train.jsonl", "--eval_dataset", "task/held_out.jsonl"]
    run("train", name, "--model", model_dir, "--max_steps", 1, "--output_dir", "run", *small, *data)
    assert [line["step"] for line in lines("run") if "rewards/math/mean" in line] == [1]


def test_the_library_says_how_to_make_a_config(recipe):
    for config in recipe, {"max_steps": 1}:
        with pytest.raises(UserError, match="load_recipe"):
            Trainer(config=config)


def test_report_rewrites_one_runs_page_and_overlays_several(recipe, run):
    for name in ("left", "right"):
        run("train", recipe, "--output_dir", name, "--max_steps", 1)
    os.remove("left/report.html")
    assert "left/report.html" in run("report", "left") and Path("left/report.html").is_file()
    run("report", "left", "right", "--out", "both.html")
    assert all(f'"name":"{name}"' in Path("both.html").read_text() for name in ("left", "right"))


CHAT = [{"role": "user", "content": HELD_OUT[0]["question"]}]


def load_plainly(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        return loading, model(**inputs).logits, model.generate(**inputs, max_new_tokens=30)[0].tolist()


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "lm_head"]], ids=["plain", "tied head"])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_export_is_the_trained_policy_with_its_template_and_stop_token(run, targets):
    base = tiny_model(tie_word_embeddings=True)
    base.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    template = "{{ bos_token }}q={{ messages[0].content }}\na="
    settings = {"lora_target_modules": targets, "chat_template": template, "stop_tokens": list("aeiou")}
    settings |= {"output_dir": "run", "max_completion_length": 30, "learning_rate": 0.03}
    trainer = toy("base", lambda completion_ids, **_: [-len(c) for c in completion_ids], held_out=HELD_OUT, **settings)
    group = trainer.train().after.groups[0]
    run("export", "run", "merged")

    with Job(load_plainly, "merged") as job:
        loading, logits, generated = job.result()
    assert not any(loading.values())
    ids = torch.tensor([group.prompt.ids])
    torch.testing.assert_close(logits, trainer.model(ids).logits, atol=1e-4, rtol=0)
    assert (logits - base(ids).logits).abs().max() > 0.1
    assert generated == group.prompt.ids + group.completions[0].ids
    assert trainer.tokenizer.decode(generated[-1]) in "aeiou" and group.completions[0].finished

    assert AutoTokenizer.from_pretrained("run/final").apply_chat_template(CHAT)["input_ids"] == group.prompt.ids
    adapted, stops = (
        AutoPeftModelForCausalLM.from_pretrained("run/final"),
        GenerationConfig.from_pretrained("run/final"),
    )
    assert adapted.generate(ids, generation_config=stops, max_new_tokens=30)[0].tolist() == generated
