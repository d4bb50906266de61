"""A fault costs no finished step, and a run that is not learning says why."""

import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from rlhf_reinforce import Config, Trainer, UserError, runs
from rlhf_reinforce.engine.policy import Policy
from rlhf_reinforce.training import signals
from tests.support.launching import Job
from tests.support.toy_run import (
    HELD_OUT,
    ROWS,
    SETTINGS,
    assert_resumes,
    at_step,
    lines,
    logged_steps,
    saved_steps,
    state,
    toy,
    vowels,
)


@pytest.mark.parametrize("number, error", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_lets_a_short_step_end_then_saves_and_stops(model_dir, monkeypatch, number, error):
    monkeypatch.setattr(signals, "PATIENCE", 100)
    handler, threads = signal.getsignal(number), threading.active_count()
    trainer = toy(model_dir, at_step(2, lambda: signal.raise_signal(number)), output_dir="run")
    with pytest.raises(error):
        trainer.train()
    assert saved_steps("run") == [2] and not Path("run/final").exists()
    assert signal.getsignal(number) is handler and threading.active_count() <= threads + 1  # tqdm keeps one
    assert_resumes(model_dir)


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM, None], ids=["twice", "passed on", "long step"])
def test_a_repeated_signal_or_a_long_step_gives_up_that_step_alone(model_dir, monkeypatch, second):
    def interrupt():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(second) if second else time.sleep(100)

    monkeypatch.setattr(signals, "PATIENCE", 0.05)
    with pytest.raises(KeyboardInterrupt):
        toy(model_dir, at_step(3, interrupt), output_dir="run").train()
    assert saved_steps("run") == [2]
    assert_resumes(model_dir)


def test_signals_break_off_neither_a_step_of_several_updates_nor_the_save(model_dir, monkeypatch):
    def pestering(function, wanted):
        def wrapper(*args):
            for _ in range(3 * wanted()):
                signal.raise_signal(signal.SIGINT)
            return function(*args)

        return wrapper

    trainer, hidden = toy(model_dir, algorithm="ppo", output_dir="run"), Policy.hidden
    monkeypatch.setattr(Policy, "hidden", pestering(hidden, lambda: trainer.learner.midway))
    trainer.save_model = pestering(trainer.save_model, lambda: True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    monkeypatch.setattr(Policy, "hidden", hidden)
    assert saved_steps("run") == [1]
    assert_resumes(model_dir, algorithm="ppo")


def interrupt_with_the_reader_gone(model_dir):
    def interrupt():  # as Ctrl-C does to `train ... 2>&1 | tee log`
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        signal.raise_signal(signal.SIGINT)

    runs.display.SECONDS_BETWEEN_LINES = 0
    with pytest.raises(KeyboardInterrupt):
        toy(model_dir, at_step(3, interrupt), output_dir="run").train()
    os.dup2(1, 2)  # for the last flush


def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_output(model_dir):
    with Job(interrupt_with_the_reader_gone, model_dir) as job:
        job.result()
    assert saved_steps("run") in ([2], [3])


def test_training_works_off_the_main_thread(model_dir):
    thread = threading.Thread(target=toy(model_dir, output_dir="run").train)
    thread.start()
    thread.join()
    assert logged_steps("run") == [1, 2, 3, 4]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(model_dir, caplog, value):
    states = []
    trainer = toy(model_dir, output_dir="run", callbacks=[lambda trainer, _: states.append(state(trainer))])
    weight = list(trainer.parts.policy.weights.values())[-1]
    weight.register_hook(lambda gradient: gradient + value if trainer.steps == 1 else gradient)
    trainer.train()
    assert torch.equal(states[0], states[1]) and not torch.equal(states[1], states[2]) and states[3].isfinite().all()
    assert [line["skipped_updates"] for line in lines("run")] == [0, 1, 0, 0]
    assert "Step 2: the policy's gradient is not finite" in caplog.text


def test_a_crashing_reward_keeps_its_traceback_and_every_finished_step(model_dir):
    with pytest.raises(ZeroDivisionError) as caught:
        toy(model_dir, at_step(3, lambda: 1 / 0), output_dir="run").train()
    assert caught.traceback[-2].name == "vowels_" and saved_steps("run") == [2]
    assert_resumes(model_dir)


def test_an_evaluation_that_crashed_is_made_up_for_on_resuming(model_dir):
    with pytest.raises(ZeroDivisionError):
        toy(model_dir, at_step(5, lambda: 1 / 0), held_out=HELD_OUT, output_dir="run").train()
    assert saved_steps("run") == [4] and logged_steps("run", "eval_reward") == [0]
    assert_resumes(model_dir, held_out=HELD_OUT)


def fill_the_disk(model_dir, limit):
    def callback(trainer, _):
        if trainer.steps == 3:  # the system now refuses to grow any file beyond the limit
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    with pytest.raises(UserError, match="(?s)Cannot write to .*Free some space.*--resume"):
        toy(model_dir, output_dir="run", save_steps=2, callbacks=[callback]).train()


@pytest.mark.parametrize("limit", [3000, 25_000], ids=["in the logs", "in a checkpoint"])
def test_a_full_disk_says_so_and_leaves_the_last_checkpoint_whole(model_dir, limit):
    with Job(fill_the_disk, model_dir, limit) as job:
        job.result()
    assert saved_steps("run") == [2] and not list(Path("run").glob(".partial*"))
    assert_resumes(model_dir, save_steps=2)


@pytest.mark.parametrize("midway, saved", [(False, [2, 3]), (True, [2])], ids=["before an update", "between updates"])
def test_running_out_of_memory_says_what_to_change_and_saves_only_whole_steps(model_dir, midway, saved, monkeypatch):
    trainer = toy(model_dir, algorithm="ppo", output_dir="run", save_steps=2)
    hidden = Policy.hidden

    def greedy(policy, groups):
        if trainer.steps == 3 and trainer.learner.midway == midway:
            torch.empty(2**60, dtype=torch.uint8)
        return hidden(policy, groups)

    monkeypatch.setattr(Policy, "hidden", greedy)
    with pytest.raises(UserError, match="Out of memory. Lower `micro_batch_tokens`"):
        trainer.train()
    monkeypatch.setattr(Policy, "hidden", hidden)
    assert saved_steps("run") == saved
    assert_resumes(model_dir, algorithm="ppo")


def test_two_runs_cannot_share_a_folder(model_dir):
    def intrude(*_):
        toy(model_dir, output_dir="run").train(resume=True)

    with pytest.raises(UserError, match="Another run is using run"):
        toy(model_dir, output_dir="run", callbacks=[intrude]).train()


def constant(completions, **_):
    return [1.0] * len(completions)


def noise(completions, trainer_state, **_):
    chance = random.Random(trainer_state.global_step)
    return [chance.random() for _ in completions]


def fewer_vowels(completions, **_):
    return [-count for count in vowels(completions)]


def huge(completions, **_):
    return [1e30 * count for count in vowels(completions)]


def silent(completions, **_):
    return [None] * len(completions)


UNSTABLE = {"lora_r": 0, "learning_rate": 0.1, "algorithm": "grpo"}


@pytest.mark.parametrize(
    "finding, advice, reward, settings",
    [
        ("no_signal", "`rewards`", constant, {}),
        ("cut_off", "`max_completion_length`", noise, {"stop_tokens": [], "learning_rate": 1e-5}),
        ("entropy_collapse", "`entropy_coef`", noise, UNSTABLE),
        ("kl_runaway", "`beta`", noise, UNSTABLE | {"beta": 1e-6}),
        ("overfitting", "`rewards`", vowels, {"eval_steps": 5, "learning_rate": 0.01}),
        ("flat", "`learning_rate`", vowels, {"learning_rate": 1e-7}),
        ("skipped_updates", "`rewards`", huge, {"max_steps": 5}),
        ("unscored", "`rewards`", silent, {"max_steps": 3}),
    ],
)
def test_each_diagnosis_fires_on_a_run_with_that_fault(model_dir, caplog, finding, advice, reward, settings):
    config = Config(**SETTINGS | {"max_steps": 30} | settings)
    evaluation = {"eval_dataset": HELD_OUT, "eval_rewards": fewer_vowels} if finding == "overfitting" else {}
    folder = Trainer(model_dir, ROWS, reward, config, **evaluation).train().folder
    found = {each.name: each.message for each in runs.diagnose(lines(folder), config)}
    assert advice in found[finding] and caplog.text.count(found[finding]) == 1
    assert found[finding] in (folder / "report.html").read_text()


def test_a_run_that_learns_raises_no_diagnosis(model_dir):
    trainer = toy(model_dir, held_out=HELD_OUT, max_steps=40, eval_steps=5, learning_rate=0.01)
    result = trainer.train()
    assert result.after.metrics["eval_reward"] > result.before.metrics["eval_reward"] + 4
    assert runs.diagnose(lines(result.folder), trainer.config) == []
