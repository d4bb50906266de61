"""Asks math-verify, in a process of its own: sympy can take for ever, and only a process can be killed."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def ask(self, *expressions: str) -> bool:
        """No, too, if the worker ran out of time and died. The next question starts another."""
        with self.lock:
            reply = b""
            try:
                if self.process is None or self.process.poll() is not None:
                    self._start()
                reply = self._exchange(expressions)
            finally:
                if not reply:  # also after Ctrl-C, or the next question would get this one's reply
                    self.stop()
            return reply == b"1\n"

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        # Run as a script, it imports neither this package nor `__main__`. Its own session hides Ctrl-C from it.
        command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        if self._exchange(("x", "x")) != b"1\n":
            raise RuntimeError("The math-verify worker did not start. Its error is printed above.")

    def _exchange(self, expressions: tuple[str, ...]) -> bytes:
        assert self.process and self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(expressions).encode() + b"\n")
            self.process.stdin.flush()
        return self.process.stdout.readline()


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)


def parses(latex: str) -> bool:
    return _worker.ask(latex)


@lru_cache(maxsize=2**14)
def equal(gold: str, given: str) -> bool:
    return _worker.ask(gold, given)
