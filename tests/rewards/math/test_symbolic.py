import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rlhf_reinforce.rewards import math_reward
from rlhf_reinforce.rewards.math import symbolic
from tests.support.grading import boxed

GOLD = r"2\sqrt2"


def endless(n):
    return rf"\boxed{{({n}^{{99999}})^{{99999}}}}"


def idle_workers():
    return [worker.process.pid for worker in symbolic._idle[os.getpid()]]


@pytest.fixture(autouse=True)
def forget_replies():
    symbolic._reply.cache_clear()


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_tower_of_powers_gets_no_credit_and_the_next_answer_does(in_thread):
    batch = {"completions": [r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{\sqrt{8}}"], "answer": [GOLD, GOLD]}
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(math_reward, **batch).result() if in_thread else math_reward(**batch)) == [0.0, 1.0]


@pytest.mark.parametrize(
    "answer",
    [
        r"\binom{10^{9}}{10^{8}}",
        r"\Gamma(10^{9})",
        r"\sum_{n=1}^{10^{9}} \frac{1}{n}",
        r"\prod_{n=1}^{10^{6}} (n+1)",
        r"\int_0^1 \frac{\sin x}{x^5+x+1} dx",
    ],
)
def test_huge_values_and_sums_left_undone_are_refused_without_losing_the_worker(answer):
    assert boxed(r"\sqrt8", GOLD) == 1.0
    before = idle_workers()
    assert boxed(answer, GOLD) == 0.0
    assert idle_workers() == before


def test_no_answer_to_a_plain_number_needs_a_worker_unless_it_ends_in_a_number():
    symbolic.stop_workers()
    assert math_reward([endless(n) for n in range(2, 258)], [18] * 256) == [0.0] * 256
    assert idle_workers() == []


def test_slow_answers_run_side_by_side_and_are_counted(monkeypatch, caplog):
    together, ask, busy, logged = threading.Barrier(2, timeout=60), symbolic._Worker.ask, [], {}

    def ask_together(worker, question):
        if "99999" in question.given:
            busy.append(worker.process.pid)
            together.wait()
        return ask(worker, question)

    monkeypatch.setattr(symbolic, "MOST_WORKERS", 2)
    monkeypatch.setattr(symbolic._Worker, "ask", ask_together)
    texts = [r"\boxed{\sqrt8}", endless(99998), endless(99999), endless(99999)]
    assert math_reward(texts, [GOLD] * 4, log_metric=logged.__setitem__) == [1.0, 0.0, 0.0, 0.0]
    assert logged == {"math_timeouts": 3}
    assert "ran out of time on 3 of 4" in caplog.text
    assert len(set(busy)) == 2 and not any(map(psutil.pid_exists, busy))


def test_a_worker_that_was_killed_while_idle_costs_no_answer():
    assert boxed(r"\sqrt8", GOLD) == 1.0
    for worker in symbolic._idle[os.getpid()]:
        worker.process.kill()
        worker.process.wait()
    assert boxed(r"\sqrt{12}", r"2\sqrt3") == 1.0


def test_a_forked_child_gets_workers_of_its_own(monkeypatch):
    assert boxed(r"\sqrt8", GOLD) == 1.0
    parents = idle_workers()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert boxed(r"\sqrt{12}", r"2\sqrt3") == 1.0
    assert len(idle_workers()) == 1 and idle_workers()[0] not in parents
    symbolic.stop_workers()


def test_threads_get_their_own_replies():
    with ThreadPoolExecutor(2) as pool:
        rewards = list(pool.map(lambda n: boxed(rf"\sqrt{{{2 * n * n}}}", rf"{n + n % 2}\sqrt2"), range(20, 40)))
    assert rewards == [1.0, 0.0] * 10


def test_an_unguarded_script_runs_once_and_nothing_imports_torch(tmp_path, pytestconfig):
    (tmp_path / "torch.py").write_text("print('torch was imported', file=__import__('sys').stderr)")
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "from rlhf_reinforce.rewards import math_reward\n"
        r"print(math_reward(completions=[r'\boxed{\sqrt{8}}'], answer=[r'2\sqrt2']), "
        "'sympy' in sys.modules)"
    )
    environment = {"PYTHONPATH": f"{tmp_path}:{pytestconfig.rootpath}"}
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.stderr) == ("[1.0] False\n", "")
