"""Rewards and callbacks cannot end, hang, silence or corrupt a run."""

import asyncio
import io
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch

from rlhf_reinforce.boundary import Boundary
from rlhf_reinforce.training import metrics
from tests.support.launching import Job
from tests.support.toy_run import HELD_OUT, ROWS, at_step, lines, logged_steps, saved_steps, state, toy, vowels


def test_a_reward_that_edits_a_column_changes_neither_the_data_nor_another_completions_copy(model_dir):
    rows = [row | {"tests": [3, 1, 2], "meta": {"seen": []}, "array": np.zeros(2)} for row in ROWS]
    before = repr(rows)

    def vandal(completions, tests, meta, array):
        for own, more, numbers in zip(tests, meta, array, strict=True):
            assert (own, more, sum(numbers)) == ([3, 1, 2], {"seen": []}, 0)
            own.sort(), more["seen"].append(1)
            numbers[0] += 1
        return vowels(completions)

    toy(model_dir, [vandal, vandal], rows, output_dir="run").train()
    assert repr(rows) == before
    toy(model_dir, [vandal, vandal], deepcopy(rows), output_dir="run", max_steps=5).train(resume=True)
    assert logged_steps("run") == [1, 2, 3, 4, 5]


def exit_in_a_coroutine(nested):
    async def leave():
        sys.exit()

    async def judge(completions, trainer_state):
        if trainer_state.global_step == 2:
            await (asyncio.gather(leave(), asyncio.sleep(0)) if nested else leave())
        return vowels(completions)

    return judge


def exit_in_a_generator(completions, trainer_state):
    if trainer_state.global_step == 2:
        sys.exit()
    yield from vowels(completions)


def tired(trainer, _):
    if trainer.steps == 2:
        sys.exit(0)


@pytest.mark.parametrize(
    "given, who",
    [
        ({"rewards": at_step(3, sys.exit)}, "Reward `vowels_`"),
        ({"rewards": exit_in_a_coroutine(nested=False)}, "Reward `judge`"),
        ({"rewards": exit_in_a_coroutine(nested=True)}, "Reward `judge`"),
        ({"rewards": exit_in_a_generator}, "Reward `exit_in_a_generator`"),
        ({"callbacks": [tired]}, "Callback `tired`"),
    ],
    ids=["plain", "async", "in a task", "generator", "callback"],
)
def test_sys_exit_is_a_failure_that_names_its_source_and_loses_no_step(model_dir, given, who):
    with pytest.raises(RuntimeError, match=f"{who} called `sys.exit"):
        toy(model_dir, output_dir="run", **given).train()
    assert saved_steps("run") == [2] and not Path("run/final").exists()


@pytest.mark.parametrize("source", ["exit(0)", "class judge:\n def __init__(self): exit(0)"], ids=["file", "class"])
def test_sys_exit_while_a_reward_loads_is_a_failure(model_dir, source):
    Path("rw.py").write_text(f"from sys import exit\n{source}")
    with pytest.raises(RuntimeError, match="rw.py.* called `sys.exit"):
        toy(model_dir, "rw.py:judge")


def test_an_async_reward_that_is_cancelled_is_named(model_dir):
    async def judge(completions):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="Reward `judge` was cancelled"):
        toy(model_dir, judge).step()


def process_settings():
    tensor = torch.ones(1, requires_grad=True) * 1
    torchs = (tensor.requires_grad, tensor.dtype, tensor.device, torch.get_num_threads())
    return *torchs, os.getcwd(), sys.stdout, sys.stderr, logging.root.manager.disable, signal.getsignal(signal.SIGTERM)


def meddle(*_):
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_num_threads(3)
    logging.disable()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdout = sys.stderr = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)


@pytest.mark.parametrize("where", ["reward", "import", "callback"])
def test_what_user_code_sets_for_the_whole_process_never_reaches_the_run(model_dir, where):
    Path("rw.py").write_text(f"from {__name__} import meddle, vowels\nmeddle()")
    given = {"reward": {"rewards": at_step(1, meddle)}, "import": {"rewards": "rw.py:vowels"}}
    before, plain = process_settings(), toy(model_dir, max_steps=2)
    meddled = toy(model_dir, output_dir="run", max_steps=2, **given.get(where, {"callbacks": [meddle]}))
    meddled.train(), plain.train()
    assert process_settings() == before
    assert torch.equal(state(meddled), state(plain)) and logged_steps("run") == [1, 2]


def test_what_a_reward_file_sets_on_import_holds_for_its_rewards(model_dir):
    Path("own").mkdir()
    Path("own/rw.py").write_text(
        "import os, torch\n"
        "torch.set_grad_enabled(False)\n"
        "os.chdir(os.path.dirname(__file__))\n"
        "def at_home(completions):\n"
        "    return [os.path.exists('rw.py') and not torch.is_grad_enabled()] * len(completions)\n"
    )
    assert [toy(model_dir, "own/rw.py:at_home").step().metrics["reward"] for _ in range(2)] == [1, 1]


def test_a_judge_keeps_its_card_and_the_run_its_own(monkeypatch):
    chosen, boundary = [0], Boundary()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    with boundary.running("A judge"):
        torch.cuda.set_device(1)
    with boundary.running("A judge"):
        pass
    assert chosen == [0, 1, 0, 1, 0]


def test_a_script_that_has_switched_gradients_off_still_trains(model_dir):
    with torch.no_grad():
        assert toy(model_dir).step().metrics["grad_norm"] > 0


def test_a_reward_cannot_log_under_a_name_of_the_runs(model_dir):
    settings = {"held_out": HELD_OUT, "algorithm": "ppo", "max_steps": 2, "eval_num_generations": 2}
    plain = toy(model_dir, **settings).train().folder
    ours = {name for line in lines(plain) for name in line} | set(toy(model_dir).step().metrics)

    def loud(completions, log_metric):
        for name in [*ours, "own", "rewards/vowels/own"]:
            log_metric(name, -7)
        return vowels(completions)

    found = lines(toy(model_dir, {"use": loud, "name": "vowels"}, **settings).train().folder)
    assert [{name: value for name, value in line.items() if value != -7} for line in found] == lines(plain)
    assert found[1]["logged/step"] == found[1]["own"] == found[1]["rewards/vowels/own"] == -7
    assert all(map(metrics._OURS.fullmatch, ours))


def test_a_reward_named_like_the_length_penalty_keeps_its_own_figures(model_dir):
    found = toy(model_dir, {"use": lambda finished: [5] * len(finished), "name": "overlong"}, overlong_buffer=4).step()
    assert found.metrics["rewards/overlong/mean"] == 5 and found.metrics["rewards/overlong_buffer/mean"] < 0


@pytest.mark.parametrize(
    "answer, steps",
    [(1, 2), (1.0, 2), ("done", 2), (np.ones(2), 2), (True, 1), (np.True_, 1), (torch.tensor(1) > 0, 1)],
)
def test_only_a_callback_that_returns_true_ends_the_run(model_dir, answer, steps):
    assert toy(model_dir, callbacks=[lambda *_: answer], max_steps=2).train().steps == steps


def test_each_callback_gets_its_own_metrics(model_dir):
    seen = []
    callbacks = [lambda _, metrics: metrics.clear(), lambda _, metrics: seen.append("reward" in metrics)]
    toy(model_dir, callbacks=callbacks, max_steps=1).train()
    assert seen == [True]


def test_log_history_holds_the_lines_so_far_across_a_resume_and_is_a_copy(model_dir):
    seen = {}

    def curriculum(completions, trainer_state):
        seen[trainer_state.global_step] = [(line["step"], "eval_reward" in line) for line in trainer_state.log_history]
        for line in trainer_state.log_history:
            line.clear()
        return vowels(completions)

    toy(model_dir, curriculum, held_out=HELD_OUT, output_dir="run", max_steps=1).train()
    toy(model_dir, curriculum, held_out=HELD_OUT, output_dir="run", max_steps=3).train(resume=True)
    assert seen[2] == [(0, True), (1, False), (1, True), (2, False)]


def terminate_children(model_dir):
    statuses = []

    def time_out():
        for wait in [0] * 10 + [0.1]:  # the signal may come before the child has run a line
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
            child.start()
            time.sleep(wait)
            child.terminate()
            child.join()
            statuses.append(child.exitcode)
        if not (child := os.fork()):
            sys.exit(7)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    multiprocessing.current_process().daemon = False
    return toy(model_dir, at_step(2, time_out), output_dir="run").train().steps, statuses


def test_a_rewards_children_end_as_usual_and_the_run_goes_on(model_dir):
    with Job(terminate_children, model_dir) as job:
        assert job.result() == (4, [-signal.SIGTERM] * 11 + [7])
    assert saved_steps("run") == [4]


POOL = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pool_neighbour import TWO

def double(number):
    return TWO * number

def pooled(completions):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(double, [21] * len(completions)))
"""


@pytest.mark.parametrize("name", ["rw.py", "json.py", "my rewards.v2.py"])
def test_the_workers_of_a_spawn_pool_can_import_a_reward_file(model_dir, name):
    Path("own").mkdir()
    Path("own/pool_neighbour.py").write_text("TWO = 2")
    Path("own", name).write_text(POOL)
    assert toy(model_dir, f"own/{name}:pooled").step().metrics["reward"] == 42
