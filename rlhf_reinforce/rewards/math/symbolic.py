"""Asks math-verify, in worker processes: sympy can take for ever, and only a process can be killed."""

import atexit
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

MOST_WORKERS = min(os.cpu_count() or 1, 16)
PATIENCE = 1.5  # seconds that one worker gets for a batch before others start, since each has to import sympy


class Question(NamedTuple):
    gold: str
    given: str
    wants_forms: bool = False  # also the usual ways to write the gold answer, which take longer


class Reply(NamedTuple):
    equal: bool | None  # None if the time ran out
    forms: list[str]


class _Worker:
    def __init__(self) -> None:
        # Run as a script, it imports neither this package nor `__main__`. Its own session hides our signals from it.
        command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        if not self.ask(Question("x", "x")).equal:
            raise RuntimeError("The math-verify worker did not start. Its error is printed above.")

    def ask(self, question: Question) -> Reply:
        """A worker that runs out of time ends without a reply."""
        assert self.process.stdin and self.process.stdout
        with suppress(OSError):  # a broken pipe
            self.process.stdin.write(json.dumps(question).encode() + b"\n")
            self.process.stdin.flush()
        if line := self.process.stdout.readline():
            return Reply(*json.loads(line))
        self.stop()
        return Reply(None, [])

    def stop(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


# By the id of the process that started them, so that a forked child never shares its parent's workers.
_idle: defaultdict[int, list[_Worker]] = defaultdict(list)


@atexit.register
def stop_workers() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.stop()


def replies(questions: Iterable[Question]) -> dict[Question, Reply]:
    """Asks each distinct question once. A slow batch is shared among workers that run side by side."""
    waiting = list(dict.fromkeys(questions))
    found: dict[Question, Reply] = {}

    def work() -> None:
        with suppress(IndexError):  # nothing is waiting
            while question := waiting.pop():
                found[question] = _reply(question)

    if waiting:
        with ThreadPoolExecutor(MOST_WORKERS, "math-verify") as threads:
            try:
                jobs = [threads.submit(work)]
                if wait(jobs, PATIENCE).not_done:
                    jobs += [threads.submit(work) for _ in range(MOST_WORKERS - 1)]
                for job in jobs:
                    job.result()
            finally:
                waiting.clear()  # after Ctrl-C or an error, each thread stops at its present question
    return found


@lru_cache(maxsize=2**14)
def _reply(question: Question) -> Reply:
    worker = _free_worker()
    reply = worker.ask(question)
    if reply.equal is not None:
        _idle[os.getpid()].append(worker)
    return reply


def _free_worker() -> _Worker:
    with suppress(IndexError):  # none is idle
        while (worker := _idle[os.getpid()].pop()).process.poll() is not None:
            worker.stop()  # something else ended it
        return worker
    return _Worker()
