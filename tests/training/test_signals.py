"""A signal saves the last whole step and ends the run, whatever a reward or a callback is doing."""

import ctypes
import os
import pty
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from rlhf_reinforce.training import signals
from tests.support.launching import Job, ranks
from tests.support.toy_run import assert_resumes, at_step, logged_steps, saved_steps, toy, write_recipe

FOR_EVER = 1000  # seconds; longer than a test waits


def wait_on_a_pool():
    with ThreadPoolExecutor(1) as pool:
        Path("stalled").touch()
        list(pool.map(time.sleep, [FOR_EVER] * 2))


def retry():
    while True:
        with suppress(BaseException):
            Path("stalled").touch()
            time.sleep(FOR_EVER)


def block_in_c():
    """A mutex that is locked twice never returns to Python, which therefore runs no handler."""
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_init(mutex, None)
    library.pthread_mutex_lock(mutex)
    threading.Timer(0.2, Path("stalled").touch).start()
    library.pthread_mutex_lock(mutex)


def command(*words):
    from rlhf_reinforce.cli import main

    sys.argv[1:] = words
    main()


@pytest.mark.parametrize("stall", ["wait_on_a_pool", "retry", "block_in_c"])
def test_sigterm_saves_and_ends_the_command_although_a_reward_will_not_stop(model_dir, stall):
    Path("stuck.py").write_text(f"from {__name__} import {stall}, at_step\nreward = at_step(3, {stall})")
    recipe = write_recipe(".", model_dir, rewards=["stuck.py:reward"], output_dir="run")
    with Job(command, "train", recipe) as job:
        job.signal_when("stalled", signal.SIGTERM)
        assert job.wait() == 143
    assert saved_steps("run") == [2] and "Step 2 is saved in run" in job.output


def stall_in_a_callback(model_dir):
    toy(model_dir, callbacks=[lambda trainer, _: trainer.steps == 2 and retry()], output_dir="run").train()


def test_what_is_saved_from_under_a_stuck_callback_resumes_as_an_unbroken_run(model_dir):
    with Job(stall_in_a_callback, model_dir) as job:
        job.signal_when("stalled", signal.SIGINT)
        assert job.wait() == 130
    assert saved_steps("run") == [2]
    assert_resumes(model_dir)


def stall_on_the_second_process(model_dir):
    toy(model_dir, at_step(3, retry if os.environ["RANK"] == "1" else lambda: None), output_dir="run").train()


@pytest.mark.parametrize("signalled", [0, 1])
def test_the_first_process_saves_while_another_is_stuck_whichever_gets_the_signal(model_dir, signalled):
    with ranks(2, stall_on_the_second_process, model_dir) as jobs:
        jobs[signalled].signal_when("stalled", signal.SIGTERM)
        assert jobs[signalled].wait() == 143 and jobs[0].wait() != 0
    assert saved_steps("run") == [2]


def test_a_reward_that_swallows_the_stop_and_returns_is_not_trained_on(model_dir, monkeypatch):
    def swallow():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(FOR_EVER)

    monkeypatch.setattr(signals, "PATIENCE", 0.05)
    with pytest.raises(SystemExit, match="143"):
        toy(model_dir, at_step(3, swallow), output_dir="run").train()
    assert saved_steps("run") == [2]
    assert_resumes(model_dir)


def test_ctrl_c_in_a_notebook_saves_from_under_a_stuck_reward_and_keeps_the_session(model_dir, monkeypatch):
    def retry_until_saved():
        signal.raise_signal(signal.SIGINT)
        while not saved_steps("run"):
            with suppress(KeyboardInterrupt):
                time.sleep(FOR_EVER)

    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    monkeypatch.setattr(signals, "PATIENCE", 0.05)
    monkeypatch.setattr(signals, "GRACE", 0)
    with pytest.raises(KeyboardInterrupt):
        toy(model_dir, at_step(3, retry_until_saved), output_dir="run").train()
    assert saved_steps("run") == [2]


def hang_up(model_dir, ignored):
    ours, terminal = pty.openpty()
    os.dup2(terminal, 2)
    sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else signal.SIG_DFL)

    def drop_the_line():
        os.close(ours)
        time.sleep(0.2)  # the bar is due to be drawn again
        signal.raise_signal(signal.SIGHUP)

    try:
        return toy(model_dir, at_step(2, drop_the_line), output_dir="run").train().steps
    except SystemExit as stop:
        return stop.code
    finally:
        os.dup2(1, 2)  # for the last flush


def test_sighup_saves_and_stops_although_the_terminal_is_gone(model_dir):
    with Job(hang_up, model_dir, False, TERM="xterm") as job:
        assert job.result() == 129
    assert saved_steps("run") == logged_steps("run")[-1:] and saved_steps("run") in ([1], [2])


def test_a_run_that_ignores_sighup_outlives_its_terminal(model_dir):
    with Job(hang_up, model_dir, True, TERM="xterm") as job:
        assert job.result() == 4
