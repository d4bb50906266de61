"""However a run is broken off, it goes on to the very same end."""

import json
import os
import random
import shutil
import signal
import sys
import threading
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.tracking import LOGGER_TYPE_TO_CLASS
from safetensors.torch import load_file

from rlhf_reinforce import Config, Trainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.recipe import load_recipe
from rlhf_reinforce.runs import trackers
from tests.support.launching import Job
from tests.support.toy_run import (
    HELD_OUT,
    ROWS,
    flat,
    lines,
    logged_steps,
    saved_state,
    saved_steps,
    snapshot,
    state,
    toy,
)

EVERYTHING = {"algorithm": "ppo", "num_iterations": 2, "beta": 0.05, "lr_scheduler_type": "cosine", "warmup_steps": 2}


def stop_at(step):
    return [lambda trainer, _: trainer.steps == step]


def assert_same_run(found, expected):
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert lines(found, name) == lines(expected, name)
    last = logged_steps(expected)[-1]
    assert torch.equal(saved_state(found, last), saved_state(expected, last))
    (weights,) = Path(expected, "final").glob("*.safetensors")
    assert Path(found, "final", weights.name).read_bytes() == weights.read_bytes()


def long_run(model_dir, folder, callbacks=()):
    settings = {"max_steps": 24, "save_steps": 2, "eval_steps": 5, "prompts_per_step": 3, "num_generations": 2}
    return toy(model_dir, held_out=HELD_OUT, callbacks=callbacks, output_dir=folder, **EVERYTHING | settings)


def live_until_killed(model_dir, seed):
    """Dies within three steps after step `seed`: at a random time or, for odd seeds, at a random point of a save."""
    chance, late_steps, operations = random.Random(seed), count(), count(1)
    fatal = chance.randint(1, 30)

    def die(how):
        with open("deaths", "a") as file:
            print(how, file=file)
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, arguments):
        in_a_save = event in ("open", "os.rename", "os.remove") and "checkpoint-" in str(arguments[0])
        if in_a_save and next(operations) == fatal:
            die("saving")

    def callback(trainer, metrics):
        if trainer.steps > seed + 3:
            die("after a step")
        elif trainer.steps > seed and next(late_steps) == 0:
            if seed % 2:
                sys.addaudithook(watch)
            else:
                threading.Timer(chance.uniform(0, 3 * metrics["time/update"]), die, ["at a random time"]).start()

    long_run(model_dir, "run", [callback]).train(resume=True)


def die_writing_the_result(model_dir):
    def watch(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith("final"):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    long_run(model_dir, "run").train(resume=True)


def test_a_run_killed_twenty_times_ends_bit_identical_with_each_step_logged_once(model_dir):
    reached = []
    for seed in range(20):
        with Job(live_until_killed, model_dir, seed) as job:
            assert job.wait() == -signal.SIGKILL, job.output
        reached.append(max(saved_steps("run"), default=0))
    assert reached == sorted(reached) and reached[-1] >= 18
    assert Path("deaths").read_text().count("saving") >= 5
    with Job(die_writing_the_result, model_dir) as job:
        assert job.wait() == -signal.SIGKILL and not Path("run/final").exists()

    long_run(model_dir, "run").train(resume=True)
    long_run(model_dir, "unbroken").train()
    assert logged_steps("run") == list(range(1, 25))
    assert_same_run("run", "unbroken")
    assert sorted(os.listdir("run")) == sorted(os.listdir("unbroken"))


@pytest.mark.parametrize(
    "settings",
    [
        EVERYTHING,
        {"algorithm": "reinforce", "baseline": "moving_average"},
        {"algorithm": "dapo", "num_generations": 2, "beta": 0.1},
        {"lora_r": 0, "beta": 0.1},
        {"dtype": "bfloat16", "optimizer": "sgd"},
    ],
    ids=["critic", "moving average", "dynamic sampling", "all weights", "bfloat16"],
)
def test_a_run_stopped_inside_the_second_epoch_goes_on_through_the_third_as_if_unbroken(model_dir, settings):
    settings = settings | {"max_steps": 8}
    toy(model_dir, output_dir="unbroken", **settings).train()
    stopped = toy(model_dir, output_dir="run", callbacks=stop_at(3), **settings)
    assert stopped.train().steps == 3 and stopped.state.epoch > 1
    toy(model_dir, output_dir="run", **settings).train(resume=True)
    assert lines("run")[-1]["epoch"] > 3
    assert_same_run("run", "unbroken")


def test_a_run_from_an_adapter_keeps_that_adapter_as_its_reference(model_dir):
    first = toy(model_dir, output_dir="first")
    first.train()
    settings = EVERYTHING | {"adapter": "first/final", "output_dir": "run"}
    stopped = toy(model_dir, callbacks=stop_at(2), **settings)
    stopped.train()
    assert lines("run")[0]["kl"] == 0 != lines("run")[1]["kl"]

    toy(model_dir, seed=1).save_model("first/final")  # the starting point is gone
    resumed = toy(model_dir, **settings)
    resumed.train(resume=True)
    assert torch.equal(flat(resumed.learner.reference), flat(first.parts.policy.weights))
    stopped.step(), stopped.step()
    assert torch.equal(state(resumed), state(stopped))


def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(model_dir, caplog):
    toy(model_dir, output_dir="unbroken", save_steps=1).train()
    toy(model_dir, output_dir="run", save_steps=1, callbacks=stop_at(3)).train()
    tensors = Path("run/checkpoint-3/state.safetensors")
    tensors.write_bytes(tensors.read_bytes()[:-4] + b"\1\2\3\4")
    toy(model_dir, output_dir="run", save_steps=1).train(resume=True)
    assert "checkpoint-3 is damaged" in caplog.text and "checkpoint-2 is used" in caplog.text
    assert_same_run("run", "unbroken")


def test_the_last_few_checkpoints_and_the_best_are_kept(model_dir):
    def peaks_at_three(completions, trainer_state, **_):
        return [-abs(trainer_state.global_step - 3.0)] * len(completions)

    settings = {"eval_rewards": [peaks_at_three], "eval_dataset": HELD_OUT}
    config = toy(model_dir, max_steps=8, save_steps=2, eval_steps=1).config
    assert saved_steps(Trainer(dataset=ROWS, config=config, **settings).train().folder) == [3, 6, 8]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rows": ROWS[1:]}, "training data has changed"),
        ({"seed": 1}, "`seed` was 0"),
        ({"report_to": ["tensorboard", "wandb"]}, "tracker in `report_to` did not start: no key"),
    ],
    ids=["data", "setting", "tracker"],
)
def test_a_refused_resume_changes_nothing_even_after_a_kill_and_a_move(model_dir, monkeypatch, changes, message):
    def refuse(*_, **__):
        raise RuntimeError("no key")

    monkeypatch.setattr(trackers, "find_spec", lambda name: name)
    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "wandb", lambda *_, **__: SimpleNamespace(start=refuse))
    toy(model_dir, output_dir="run", save_steps=1, callbacks=stop_at(3)).train()
    Path("run/.lock").unlink()
    Path("run/checkpoint-3/state.safetensors").write_bytes(b"damaged")
    Path("run/checkpoint-2").rename("run/.replaced-checkpoint-2")
    Path("run/final").rename("run/.partial-1-final")
    before = snapshot("run")
    with pytest.raises(UserError, match=message):
        toy(model_dir, output_dir="run", learning_rate=0.5, **changes).train(resume=True)
    assert snapshot("run") == before
    toy(model_dir, output_dir="run").train(resume=True)
    assert logged_steps("run") == [1, 2, 3, 4] and saved_steps("run") == [2, 4]


def test_a_resume_names_changed_settings_and_applies_them(model_dir, caplog):
    toy(model_dir, output_dir="run", max_steps=2).train()
    toy(model_dir, output_dir="run", learning_rate=0.5, beta=0.1).train(resume=True)
    assert "`learning_rate` was 0.003 and is now 0.5" in caplog.text
    assert [line["learning_rate"] for line in lines("run")] == [0.003, 0.003, 0.5, 0.5]
    assert lines("run")[2]["kl"] != 0  # measured from the start of the run, not from the resume
    with pytest.raises(UserError, match="`lora_r` was 2 and is now 4"):
        toy(model_dir, output_dir="run", lora_r=4).train(resume=True)


def test_resume_starts_afresh_in_an_empty_folder_and_repeats_nothing_in_a_finished_one(model_dir):
    for _ in range(2):
        assert toy(model_dir, held_out=HELD_OUT, output_dir="run").train(resume=True).steps == 4
        assert logged_steps("run") == [1, 2, 3, 4] and logged_steps("run", "eval_reward") == [0, 4]


def test_a_second_train_overwrites_nothing_and_can_go_on(model_dir):
    toy(model_dir, output_dir="unbroken").train()
    trainer = toy(model_dir, callbacks=stop_at(2))
    folder = trainer.train().folder
    with pytest.raises(UserError, match="already holds a run"):
        trainer.train()
    assert trainer.train(resume=True).folder == folder
    assert_same_run(folder, "unbroken")


def test_steps_taken_by_hand_count_towards_the_run(model_dir):
    unbroken, trainer = toy(model_dir), toy(model_dir, held_out=HELD_OUT)
    trainer.step()
    assert not Path("runs").exists()
    result = trainer.train()
    unbroken.train()
    assert logged_steps(result.folder) == [2, 3, 4] and logged_steps(result.folder, "eval_reward") == [1, 4]
    assert torch.equal(state(trainer), state(unbroken))


def test_a_run_folder_of_format_1_resumes_from_any_location():
    """Never make this fixture anew: a new format gets a fixture of its own."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1", "moved here")
    recipe, run = "moved here/recipe.yaml", "moved here/run"
    assert json.loads(Path(run, "checkpoint-2/manifest.json").read_text())["format"] == 1
    saved, before = load_file(Path(run, "checkpoint-2/state.safetensors")), lines(run)
    assert {"policy", "critic", "reference"} <= {name.split("/")[0] for name in saved}

    trainer = Trainer(config=load_recipe(recipe, Config, output_dir=run))
    trainer.train(resume=True)
    assert torch.equal(state(trainer), flat(saved)) and (trainer.steps, trainer.position) == (2, 8)

    main(["train", recipe, "--output_dir", run, "--resume", "--max_steps", "4"])
    assert lines(run)[: len(before)] == before and logged_steps(run) == [1, 2, 3, 4]
    assert not torch.equal(saved_state(run, 4), flat(saved))
    assert load_recipe(Path(run, "config.yaml"), Config).missing_reward == "zero"  # the rule that it began with
