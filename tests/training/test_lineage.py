"""Resume, `eval`, `adapter` and `export` all go by what a run stood on: its prompts, base weights, date and rewards."""

import json
import os
import shutil
from collections import namedtuple
from datetime import datetime
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rlhf_reinforce import Config, RewardConfig, RewardTrainer, Trainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.runs import export, read_changes
from rlhf_reinforce.runs.provenance import Provenance
from tests.support.classifiers import classifier
from tests.support.launching import ranks
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer
from tests.support.toy_run import (
    HELD_OUT,
    ROWS,
    SETTINGS,
    lines,
    logged_steps,
    snapshot,
    state,
    toy,
    vowels,
    write_recipe,
)

MANY = [{"question": f"{number}+1?"} for number in range(40)]
PAIRS = [{"question": row["question"], "chosen": "xx", "rejected": "o"} for row in MANY]
EPOCH = {"eval_size": 8, "prompts_per_step": 32, "num_generations": 2, "max_steps": 1}


def questions(prompts):
    return set(prompts.rows.column("question"))


def evaluated(monkeypatch, *words):
    """The ids of the prompts that the command `eval` gives the trained model, and those that it gives the base."""
    seen, evaluate = [], Trainer.evaluate

    def watched(trainer):
        evaluation = evaluate(trainer)
        seen.append(sorted(group.prompt.ids for group in evaluation.groups))
        return evaluation

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", watched)
        main(["eval", *words])
    return seen


def write_rows(rows, path="task/train.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("lora_r", [2, 0])
def test_eval_after_an_edit_to_the_data_uses_the_runs_own_held_out_prompts(model_dir, monkeypatch, lora_r):
    recipe = write_recipe("task", model_dir, lora_r=lora_r, **EPOCH)
    write_rows(MANY)
    main(["train", recipe, "--output_dir", "run"])
    export("run", "merged")
    (held_out,) = evaluated(monkeypatch, recipe)
    write_rows(MANY[1:])
    assert evaluated(monkeypatch, recipe) != [held_out]
    for model in ("run", "run/checkpoint-1", "merged"):
        assert evaluated(monkeypatch, recipe, "--adapter", model) == [held_out, held_out]
    only = ["--dataset", "null", "--eval_size", "null", "--eval_dataset", "task/train.jsonl"]
    assert evaluated(monkeypatch, recipe, "--adapter", "run", *only) == [held_out, held_out]


@pytest.mark.parametrize("link", ["adapter", "whole model", "loaded model", "save_model"])
def test_a_chain_of_runs_remembers_the_prompts_of_its_first(model_dir, link):
    settings = EPOCH | {"lora_r": 0 if link == "whole model" else 2}

    def after(trainer, rows, **more):
        folder = Path(trainer.config.output_dir, "by hand" if link == "save_model" else "final")
        if link == "save_model":
            trainer.save_model(folder)
        model = {"whole model": str(folder), "loaded model": trainer.model}.get(link)
        return toy(model or model_dir, rows=rows, **settings | more, adapter=None if model else folder)

    first = toy(model_dir, rows=MANY, output_dir="first", **settings)
    first.train()
    second = after(first, ROWS, output_dir="second", eval_size=None)
    second.train()
    shutil.rmtree("first")
    third = after(second, MANY[1:] + ROWS)
    assert questions(third.parts.eval_prompts) == questions(first.parts.eval_prompts)


def test_a_loaded_model_remembers_training_that_followed_a_look_by_another_trainer(model_dir):
    first = toy(model_dir, rows=MANY, **EPOCH)
    toy(first.model, rows=HELD_OUT).evaluate()
    first.train()
    later = toy(first.model, rows=MANY[1:], **EPOCH)
    assert questions(later.parts.eval_prompts) == questions(first.parts.eval_prompts)


def test_a_run_resumes_on_its_own_split_whatever_became_of_its_adapter(model_dir):
    toy(model_dir, rows=MANY, output_dir="first", **EPOCH).train()
    settings = EPOCH | {"rows": MANY[1:], "adapter": "first/final", "output_dir": "run"}
    stopped = toy(model_dir, **settings)
    stopped.train()
    Path("first/final/provenance.json").unlink()
    resumed = toy(model_dir, **settings | {"max_steps": 2})
    assert questions(resumed.parts.eval_prompts) != questions(stopped.parts.eval_prompts)
    resumed.train(resume=True)
    stopped.step()
    assert questions(resumed.parts.eval_prompts) == questions(stopped.parts.eval_prompts)
    assert torch.equal(state(resumed), state(stopped))


def test_a_split_of_prompts_that_are_all_trained_on_is_refused_but_for_a_resume(model_dir):
    recipe, first = write_recipe("task", model_dir, eval_size=2), ["--eval_size", "null", "--output_dir", "first"]
    further = ["--adapter", "first", "--output_dir", "run"]
    main(["train", recipe, *first, "--max_steps", "1"])
    main(["train", recipe, *further, "--max_steps", "1"])
    held_out = Provenance.read(Path("run/final")).held_out
    main(["train", recipe, *first, "--resume"])
    for command in ("check", "train", "eval"):
        with pytest.raises(SystemExit, match="2"):
            main([command, recipe, "--adapter", "first"])
    with pytest.raises(UserError, match="trained on every prompt"):
        toy(model_dir, adapter="first", eval_size=2).train()
    main(["train", recipe, *further, "--max_steps", "2", "--resume"])
    assert logged_steps("run") == [1, 2] and Provenance.read(Path("run/final")).held_out == held_out


def reward_trainer(model, rows=PAIRS, **settings):
    return RewardTrainer(model, rows, RewardConfig(**{"eval_size": 8, "max_steps": 1, "lora_r": 2} | settings))


def test_a_reward_model_hands_its_held_out_pairs_on_and_ignores_a_policys(model_dir):
    toy(model_dir, rows=MANY, output_dir="policy", **EPOCH | {"eval_size": None, "prompts_per_step": 40}).train()
    first = reward_trainer(str(export("policy", "merged")), output_dir="first")
    first.train()
    assert reward_trainer(model_dir, PAIRS[1:]).eval_pairs != first.eval_pairs
    assert reward_trainer("first/final", PAIRS[1:]).eval_pairs == first.eval_pairs


def save_base(folder="base", change=None, **shape):
    model = tiny_model(**shape)
    if change:
        model.get_parameter(change).data.view(-1)[-1] += 0.5
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "change", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
)
def test_one_changed_number_of_the_base_is_refused_everywhere(capsys, change):
    recipe = write_recipe("task", "../base", max_steps=1, output_dir="run")
    save_base()
    main(["train", recipe])
    before = snapshot("run")
    save_base(change=change)
    for words in [
        ["train", recipe, "--resume", "--max_steps", "2"],
        ["eval", recipe, "--adapter", "run"],
        ["train", recipe, "--adapter", "run", "--output_dir", "next"],
        ["export", "run", "merged"],
    ]:
        with pytest.raises(SystemExit):
            main(words)
        assert f"such as `{change}`" in capsys.readouterr().err
    assert snapshot("run") == before


def test_a_replaced_base_is_refused_after_full_fine_tuning_and_for_a_reward_model(capsys):
    recipe = write_recipe("task", "../base", max_steps=1, lora_r=0, output_dir="run")
    save_base()
    main(["train", recipe])
    reward_trainer("base", output_dir="judge").train()
    save_base(seed=1)
    for words in ["train", recipe, "--resume"], ["eval", recipe, "--adapter", "run"]:
        with pytest.raises(SystemExit):
            main(words)
        assert "trained on other weights" in capsys.readouterr().err
    with pytest.raises(UserError, match="trained on other weights"):
        reward_trainer("base", output_dir="judge").train(resume=True)
    main(["eval", recipe, "--model", "run/final"])  # it is whole, and stands alone


@pytest.mark.parametrize("lora_r", [2, 0])
def test_a_base_that_has_only_moved_can_be_named(capsys, lora_r):
    recipe = write_recipe("task", "../base", lora_r=lora_r, output_dir="run")
    save_base()
    main(["train", recipe, "--output_dir", "unbroken"])
    main(["train", recipe, "--max_steps", "2"])
    Path("base").rename("elsewhere")
    save_base(seed=1)
    main(["eval", recipe, "--adapter", "run", "--model", "elsewhere"])
    main(["export", "run", "merged", "--model", "elsewhere"])
    main(["train", recipe, "--resume", "--model", "elsewhere"])
    assert lines("run") == lines("unbroken") and export("run", "again").is_dir()


def test_an_adapter_that_is_trained_further_names_its_base_where_that_is_now():
    toy(save_base(), output_dir="first", max_steps=1).train()
    Path("base").rename("elsewhere")
    toy("elsewhere", adapter="first", output_dir="second", max_steps=1).train()
    assert json.loads(Path("second/final/adapter_config.json").read_text())["base_model_name_or_path"] == "elsewhere"


@pytest.mark.parametrize(
    "first, then",
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)],
    ids=str,
)
def test_a_base_that_is_loaded_in_another_dtype_is_the_same_base(model_dir, first, then):
    for steps, dtype in enumerate((first, then), 1):
        model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype)
        assert toy(model, max_steps=steps, output_dir="run").train(resume=True).steps == steps


def test_a_base_in_torchs_own_format_is_known_in_another_dtype_and_keeps_its_embeddings():
    Path(save_base(), "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), "base/pytorch_model.bin")
    for steps, dtype in enumerate((torch.float16, torch.bfloat16), 1):
        trainer = toy(AutoModelForCausalLM.from_pretrained("base", dtype=dtype), max_steps=steps, output_dir="run")
        assert trainer.train(resume=True).steps == steps and not trainer.lineage.embeddings


@pytest.mark.parametrize("lora_r", [2, 0])
def test_a_model_that_was_trained_in_place_resumes_in_a_new_trainer(model_dir, lora_r):
    unbroken = toy(model_dir, lora_r=lora_r)
    unbroken.train()
    first = toy(model_dir, lora_r=lora_r, max_steps=2, output_dir="run")
    first.train()
    toy(first.model, lora_r=lora_r, max_steps=3, output_dir="run").train(resume=True)
    last = toy(model_dir, lora_r=lora_r, output_dir="run")
    last.train(resume=True)
    assert torch.equal(state(last), state(unbroken))
    assert [list(change.settings) for change in read_changes(Path("run"))] == [["max_steps"]] * 2


DATED = "{{ strftime_now('%d') }}" + TEMPLATE


@pytest.fixture
def today(monkeypatch):
    """Sets the day of the month, for this package and for transformers."""

    def set_day(day):
        frozen = type("frozen", (datetime,), {"now": staticmethod(lambda: datetime(2031, 5, day))})
        for module in ("rlhf_reinforce.training.setup", "rlhf_reinforce.training.preference"):
            monkeypatch.setattr(f"{module}.datetime", frozen)
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", frozen)

    return set_day


def test_a_run_keeps_its_date_past_midnight_across_a_resume_and_in_eval(model_dir, today, monkeypatch):
    judge = classifier()
    judge.save_pretrained("judge")
    tiny_tokenizer(chat_template=DATED).save_pretrained("judge")
    rewards = [{"use": "model", "model": "../judge"}]
    recipe = write_recipe("task", model_dir, chat_template=DATED, rewards=rewards, eval_size=2)
    today(11)
    main(["train", recipe, "--output_dir", "unbroken"])
    (prompts,) = evaluated(monkeypatch, recipe)
    config = Config(**yaml.safe_load(Path("unbroken/config.yaml").read_text())).replace(output_dir="run")
    Trainer(config=config, callbacks=[lambda trainer, _: today(22) or trainer.steps == 2]).train()
    main(["train", recipe, "--output_dir", "run", "--resume"])
    assert [line for line in lines("run") if line["step"] != 2 or "reward" in line] == lines("unbroken")
    assert evaluated(monkeypatch, recipe, "--adapter", "run") == [prompts, prompts]
    assert evaluated(monkeypatch, recipe) != [prompts]


def test_a_reward_models_run_keeps_its_date(model_dir, today):
    today(11)
    reward_trainer(model_dir, chat_template=DATED, max_steps=2, output_dir="unbroken").train()
    reward_trainer(model_dir, chat_template=DATED, output_dir="run").train()
    today(22)
    reward_trainer(model_dir, chat_template=DATED, max_steps=2, output_dir="run").train(resume=True)
    assert lines("run")[-2:] == lines("unbroken")[-2:]


@pytest.mark.parametrize(
    "file, old, new, rescaled",
    [
        ("rewards.py", "aeiou", "aeiouy", ["reward", "eval_reward"]),
        ("rewards.py", "def vowels", "# A remark.\ndef vowels", []),
        ("held_out.jsonl", "5-1", "6-1", ["eval_reward"]),
    ],
)
def test_an_edit_that_no_setting_shows_is_on_record_and_in_the_card(model_dir, file, old, new, rescaled):
    recipe = write_recipe("task", model_dir, eval_dataset="held_out.jsonl", output_dir="run")
    main(["train", recipe, "--max_steps", "2"])
    Path("task", file).write_text(Path("task", file).read_text().replace(old, new))
    main(["train", recipe, "--resume"])
    assert read_changes(Path("run"))[0].rescaled == dict.fromkeys(rescaled, 3)
    card = (export("run", "merged") / "README.md").read_text()
    (row,) = [line for line in card.splitlines() if line.startswith("| `eval_reward` ")]
    assert ("(step 0)" in row) == (not rescaled) and "From step 3 on, `max_steps`" in card


def test_a_python_reward_is_known_by_its_code(model_dir):
    rewards = [lambda completions, **_: [1.0] * len(completions) for _ in range(2)]
    rewards.append(lambda completions, **_: [100.0] * len(completions))
    for steps, reward in enumerate(rewards, 1):
        toy(model_dir, reward, max_steps=steps, output_dir="run").train(resume=True)
    assert [change.rescaled.get("reward") for change in read_changes(Path("run"))] == [None, 3]


@pytest.mark.parametrize("kind", ["policy", "reward model"])
def test_the_settings_of_a_run_describe_the_adapter_that_was_passed(model_dir, kind):
    lora = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], task_type=None if kind == "policy" else "SEQ_CLS")
    if kind == "policy":
        trainer = toy(get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), lora), max_steps=1)
    else:
        model = get_peft_model(classifier(), lora)
        trainer = RewardTrainer(model, PAIRS, RewardConfig(max_steps=1), tokenizer=tiny_tokenizer())
    settings = yaml.safe_load((trainer.train().folder / "config.yaml").read_text())
    assert (settings["lora_r"], settings["lora_alpha"], settings["lora_target_modules"]) == (3, 5, ["q_proj"])


def test_a_resume_that_would_train_other_layers_is_refused(model_dir):
    toy(model_dir, lora_target_modules=["q_proj", "v_proj"], max_steps=1, output_dir="run").train()
    for layers in (["q_proj"], "all-linear"):
        with pytest.raises(UserError, match="Set `lora_target_modules` back"):
            toy(model_dir, lora_target_modules=layers, output_dir="run").train(resume=True)


def test_records_from_pandas_with_an_empty_date_train_and_resume(model_dir):
    rows = pd.DataFrame(ROWS).assign(when=pd.to_datetime(["2031-05-01"] * 9 + [None])).to_dict("records")
    for steps in (1, 2):
        assert toy(model_dir, rows=rows, max_steps=steps, output_dir="run").train(resume=True).steps == steps


@pytest.mark.parametrize("fault", ["config", "tokenizer", "disk"])
def test_what_would_spoil_the_first_checkpoint_is_found_before_the_first_step(monkeypatch, fault):
    trainer = Trainer(tiny_model(), ROWS, vowels, Config(**SETTINGS | {"lora_r": 0}), tokenizer=tiny_tokenizer())
    if fault == "config":
        trainer.model.config.owner = object()
    elif fault == "tokenizer":
        trainer.tokenizer.init_kwargs["owner"] = object()
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Disk", "total free")(10**9, 10**5))
    with pytest.raises(UserError, match="0.1 MB free" if fault == "disk" else f"{fault} cannot be saved"):
        trainer.train()
    assert trainer.steps == 0


@pytest.mark.parametrize("lora_r", [2, 0])
def test_sampling_settings_that_transformers_refuses_to_save_cost_no_run(lora_r):
    Path(save_base(), "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    toy("base", lora_r=lora_r, max_steps=1, output_dir="run").train()
    assert "temperature" not in (export("run", "merged") / "generation_config.json").read_text()


def test_a_model_config_that_cannot_be_saved_does_not_stop_an_adapter(model_dir):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    model.config.max_length = 100  # transformers wants it in the generation config
    toy(model, max_steps=1, output_dir="run").train()
    assert (export("run", "merged") / "config.json").is_file()


def start_on_own_base():
    with pytest.raises(UserError, match="Processes 0 and 1 differ in `model`"):
        toy(f"base-{os.environ['RANK']}", held_out=HELD_OUT)


def test_processes_that_stand_on_different_weights_are_refused():
    save_base("base-0"), save_base("base-1", change="model.norm.weight")
    with ranks(2, start_on_own_base) as jobs:
        for job in jobs:
            job.result()


def test_another_tools_record_beside_a_model_is_left_alone():
    save_base("base")
    Path("base/provenance.json").write_text('{"source": "elsewhere"}')
    assert toy("base").lineage.past.trained == b""


def test_a_damaged_record_is_named(model_dir):
    toy(model_dir, max_steps=1, output_dir="run").train()
    Path("run/final/provenance.json").write_text("{")
    with pytest.raises(UserError, match="provenance.json is damaged"):
        toy(model_dir, adapter="run")
