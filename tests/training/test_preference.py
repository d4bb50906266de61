import copy
import json
import random
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf_reinforce import RewardConfig, RewardTrainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.data.pairs import read_pairs
from rlhf_reinforce.recipe import load_recipe
from rlhf_reinforce.rewards.model import RewardModel
from rlhf_reinforce.training import signals
from tests.support.classifiers import assistant, classifier, directly, user
from tests.support.launching import ranks
from tests.support.tiny import tiny_tokenizer
from tests.support.toy_run import snapshot


def pairs(count):
    """The chosen reply has `x`s where the rejected one has `o`s. Lengths say nothing."""
    draw = random.Random(0)
    return [
        {"prompt": f"say {i // 2}:", "chosen": "x" * draw.randint(1, 9), "rejected": "o" * draw.randint(1, 9)}
        for i in range(count)
    ]


def trainer(rows, model=None, eval_rows=None, **settings):
    config = RewardConfig(**{"eval_size": None} | settings)
    return RewardTrainer(model or classifier(), rows, config, tokenizer=tiny_tokenizer(), eval_dataset=eval_rows)


@pytest.mark.parametrize("kind", ["llama", "bert"])
@pytest.mark.parametrize(
    "settings", [{"lora_r": 0}, {"micro_batch_tokens": 1}, {"micro_batch_tokens": 50, "gradient_checkpointing": True}]
)
def test_a_step_equals_bradley_terry_in_a_plain_loop(kind, settings):
    rows = pairs(5)
    run = trainer(rows, classifier(kind), pairs_per_step=5, optimizer="sgd", learning_rate=0.1, max_steps=2, **settings)
    run.step()  # so that both LoRA factors have a gradient
    plain = copy.deepcopy(run.model)
    plain.zero_grad()

    def score(text):
        return plain(input_ids=torch.tensor([run.tokenizer.encode(text)])).logits[0, 0]

    margins = torch.stack(
        [score(row["prompt"] + row["chosen"]) - score(row["prompt"] + row["rejected"]) for row in rows]
    )
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.SGD(plain.parameters(), 0.1).step()
    metrics = run.step()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["accuracy"] == pytest.approx((margins > 0).float().mean().item())
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict(), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"lora_r": 0}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "lora_r": 0}])
def test_a_language_model_becomes_a_plain_classifier_that_scores_as_in_training(model_dir, settings):
    config = RewardConfig(learning_rate=3e-3, max_steps=8, max_length=40, pairs_per_step=8, **settings)
    rows = [row | {"prompt": user(row["prompt"])} for row in pairs(40)]
    result = RewardTrainer(model_dir, rows[8:], config, eval_dataset=rows[:8]).train()
    assert result.evaluation["eval_accuracy"] == 1
    lengths = [
        (len(row["chosen"]) > len(row["rejected"])) + (len(row["chosen"]) >= len(row["rejected"])) for row in rows
    ]
    assert result.evaluation["eval_length_accuracy"] == sum(lengths[:8]) / 16

    final = result.folder / "final"
    model, loading = AutoModelForSequenceClassification.from_pretrained(final, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(final)
    assert not any(loading.values()) and not (final / "adapter_config.json").exists()
    assert tokenizer.model_max_length == 40
    prompts = [row["prompt"] for row in rows[:8]] * 2
    replies = [assistant(row[side]) for side in ("chosen", "rejected") for row in rows[:8]]
    scores = torch.cat([directly(model, tokenizer, p + r) for p, r in zip(prompts, replies, strict=True)])
    margin = float((scores[:8] - scores[8:]).mean())
    assert margin == pytest.approx(result.evaluation["eval_margin"], rel=0.03 if "dtype" in settings else 1e-4)
    assert RewardModel(result.folder)(prompts, replies) == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_classifier_with_other_labels_gets_a_new_head(dtype):
    classifier("bert", num_labels=3, problem_type="single_label_classification").save_pretrained("three")
    tiny_tokenizer().save_pretrained("three")
    folder = RewardTrainer("three", pairs(8), RewardConfig(max_steps=1, dtype=dtype)).train().folder
    assert AutoModelForSequenceClassification.from_pretrained(folder / "final").config.num_labels == 1


def test_every_form_of_a_chat_pair_gives_the_same_ids():
    whole = {"chosen": user("q") + assistant("a"), "rejected": user("q") + assistant("")}
    forms = [
        whole,
        whole | {"prompt": "q"},
        whole | {"prompt": user("q")},
        {"prompt": user("q"), "chosen": assistant("a"), "rejected": assistant("")},
        {"prompt": user("q"), "chosen": "a", "rejected": ""},
        {"prompt": "q", "chosen": assistant("a"), "rejected": assistant("")},
        {"Question": "q", "Chosen": "a", "Rejected": ""},
    ]
    for row in forms:
        run = trainer([row], lora_r=0)
        (pair,) = run.pairs
        assert run.tokenizer.decode(list(pair.chosen)) == "<bos><turn>u:q<eos><turn>a:a<eos>"
        assert run.tokenizer.decode(list(pair.rejected)) == "<bos><turn>u:q<eos><turn>a:<eos>"
        assert pair.extra_characters == 1


def test_pairs_that_differ_only_past_the_limit_are_dropped_with_a_count_and_stay_out_of_accuracy(caplog):
    late = {"prompt": "q", "chosen": "a" * 30 + "good", "rejected": "a" * 30 + "bad"}
    long_prompt = {"prompt": "q" * 99, "chosen": "good", "rejected": "bad"}
    run = trainer([late, long_prompt], eval_rows=[long_prompt, late, late], max_length=20)
    metrics = run.evaluate()
    assert len(run.pairs) == metrics["eval_pairs"] == 1
    assert metrics["eval_accuracy"] in (0, 1)
    assert "Dropped 1 of 2 pairs" in caplog.text and "Dropped 2 of 3 pairs" in caplog.text
    assert "Every evaluation prompt of the evaluation set is also trained on" in caplog.text
    with pytest.raises(UserError, match=r"same within `max_length` \(20 tokens\)"):
        trainer([late], max_length=20)


@pytest.mark.parametrize("form", ["column", "chat", "text", "groups"])
def test_pairs_that_share_a_prompt_or_a_group_stay_on_one_side(form):
    def row(i, chosen, rejected):
        prompt = f"Human: what is {i}?\n\nAssistant:"
        return {"id": i} | {
            "column": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
            "chat": {"chosen": user(prompt) + assistant(chosen), "rejected": user(prompt) + assistant(rejected)},
            "text": {"chosen": prompt + chosen, "rejected": prompt + rejected},
            # Each prompt is in two trees, which link it to its neighbours among four.
            "groups": {
                "prompt": prompt,
                "chosen": chosen,
                "rejected": rejected,
                "tree": (i // 4, i + (chosen == " a")),
            },
        }[form]

    replies = [(" a", " b"), (" Sure. It is", " Sure. No"), (" it is a", " it is b")]
    config = RewardConfig(eval_size=0.3, group_column="tree" if form == "groups" else None)
    sides = read_pairs(config, [row(i, *two) for i in range(24) for two in replies])
    train, held_out = ({i // (4 if form == "groups" else 1) for i in side.column("id")} for side in sides)
    assert train.isdisjoint(held_out) and len(sides[1]) == 24


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"chosen": "a"}], {}, "no column `rejected`"),
        ([{"chosen": "a", "rejected": "b"}, {"chosen": "a"}], {}, "row 2 of the data set: `rejected` is missing"),
        ([{"chosen": [{"content": "a"}], "rejected": "b"}], {}, "row 1 of the data set: `chosen` has the message"),
        ([{"chosen": [{"content": ""}], "rejected": "b"}], {}, "row 1 of the data set: `chosen` has the message"),
        (pairs(4), {"group_column": "tree", "eval_size": 1}, "Set `group_column`"),
        (pairs(4), {"warmup_steps": 5}, r"`warmup_steps` \(5\) is more than `max_steps` \(1\)"),
    ],
)
def test_bad_pairs_are_refused_with_their_place(rows, settings, message):
    with pytest.raises(UserError, match=message):
        trainer(rows, **settings)


@pytest.fixture
def recipe(model_dir):
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs(12)))
    Path("recipe.yaml").write_text(
        f"model: {model_dir}\ndataset: pairs.jsonl\npairs_per_step: 3\nmax_steps: 5\nlearning_rate: 0.01\neval_steps: 2"
    )
    return ["train-reward", "recipe.yaml"]


def outcome(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    losses = [(line["step"], line.get("loss", line.get("eval_loss"))) for line in lines]
    return {"losses": torch.tensor(losses), **load_file(Path(folder, "final", "model.safetensors"))}


def test_a_resumed_run_equals_an_unbroken_one(recipe, capsys):
    main([*recipe, "--output_dir", "whole"])
    assert "longer reply" in capsys.readouterr().out
    main([*recipe, "--output_dir", "broken", "--max_steps", "2"])
    config = load_recipe("recipe.yaml", RewardConfig, output_dir="broken")
    with Path("broken/metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "loss": 1.0}\n')  # as after a kill
    before = snapshot("broken")
    with pytest.raises(UserError, match="pairs have changed"):
        RewardTrainer(config=config.replace(max_length=10)).train(resume=True)
    assert snapshot("broken") == before
    first, again = (RewardTrainer(config=config).train(resume=True) for _ in range(2))
    assert first.evaluation["eval_pairs"] and again == first
    torch.testing.assert_close(outcome("broken"), outcome("whole"), atol=0, rtol=0)


def test_ctrl_c_saves_the_step_with_its_evaluation_and_the_run_goes_on(recipe, monkeypatch):
    def interrupted(position):
        if stopped.steps == 1:
            signal.raise_signal(signal.SIGINT)
        return RewardTrainer.draw(stopped, position)

    monkeypatch.setattr(signals, "PATIENCE", 100)
    stopped = RewardTrainer(config=load_recipe("recipe.yaml", RewardConfig, output_dir="broken"))
    stopped.draw = interrupted
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    assert Path("broken/checkpoint-2").is_dir() and not Path("broken/final").exists()
    for folder in ("broken", "whole"):
        main([*recipe, "--output_dir", folder, "--resume"])
    torch.testing.assert_close(outcome("broken"), outcome("whole"), atol=0, rtol=0)


def test_two_processes_make_the_updates_of_one(recipe):
    command = [*recipe, "--optimizer", "sgd", "--output_dir"]
    main([*command, "one"])
    with ranks(2, main, [*command, "two"]) as jobs:
        for job in jobs:
            job.result()
    torch.testing.assert_close(outcome("two"), outcome("one"), atol=1e-5, rtol=1e-4)
