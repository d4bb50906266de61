"""Ends a run cleanly on Ctrl-C, SIGTERM or SIGHUP, whatever the user's code is doing."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Self

from ..boundary import STOP_SIGNALS, main_thread
from ..errors import UserError

logger = logging.getLogger(__name__)

# In seconds. Together they leave time to save before `accelerate launch` kills a single process, after 5.
PATIENCE = 1.0  # for the step to end
GRACE = 1.5  # for code that was interrupted to give way


class StopSignals:
    """Holds a signal back until the step has ended.

    Launchers and clusters kill within seconds, so a step that takes longer is given up by an exception. If even that
    does not bring the main thread back, a second thread saves the run and ends the process.
    """

    _active: "StopSignals | None" = None

    def __init__(self, whole: Callable[[], bool], working: Callable[[], bool]) -> None:
        """`whole` says that the weights are a whole step's, and `working` that an exception reaches every process."""
        self.received = 0
        self.rescue: Callable[[], None] = lambda: None  # saves the last whole step
        self.close: Callable[[], None] = lambda: None  # what the main thread would have done on its way out
        self._whole, self._working = whole, working
        self._handlers: dict[int, Any] = {}
        self._noted, self._over = False, threading.Event()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread() or StopSignals._active:
            return self
        StopSignals._active = self
        # Python runs handlers only between bytecodes, but writes to this socket at once, even during a call into C.
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
                self._handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL
        self._watcher = threading.Thread(target=self._watch, name="stop signals", daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._over.set()
        if StopSignals._active is self:
            self._wake(0)
            self._watcher.join()
            self._release()
        # The signal may also have ended a reward's workers, the terminal or another process, which is no crash.
        if self.received and isinstance(error, Exception) and not isinstance(error, UserError):
            raise _exception(self.received) from error

    def stop(self, number: int) -> NoReturn:
        if StopSignals._active is self:
            main_thread.interrupt(_exception(number))
        raise _exception(number)

    def _release(self) -> None:
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._reader.close()
        self._writer.close()
        StopSignals._active = main_thread.stop = None

    def _note(self, number: int, _: Any) -> None:
        if not self._noted:
            self._noted, self.received = True, self.received or number
            self._wake(number)  # the user's code may have taken the socket's place, as asyncio does
        # Our own code is interrupted only once, so that it can clean up and save.
        elif self._whole() and (main_thread.in_users_hands or (self._working() and not main_thread.stop)):
            self.stop(self.received)

    def _wake(self, number: int) -> None:
        with suppress(BlockingIOError):
            self._writer.send(bytes([number]))

    def _watch(self) -> None:
        while (number := self._reader.recv(1)[0]) not in self._handlers:
            if not number:
                return
        self.received = self.received or number
        logger.info("Saving and stopping.")  # not in the handler, which may have interrupted a print
        pause, wait, since = PATIENCE, None, 0.0
        while not self._over.wait(pause):
            with main_thread.hold:
                if main_thread.wait is not wait:
                    wait, since = main_thread.wait, time.monotonic()
                elif wait and time.monotonic() - since >= GRACE and self._whole():
                    self._abandon()
                    since = float("inf")
            pause = PATIENCE / 2
            if hasattr(signal, "pthread_kill"):  # this also ends a sleep or a wait
                signal.pthread_kill(threading.main_thread().ident or 0, self.received)
            else:
                signal.raise_signal(self.received)

    def _abandon(self) -> None:
        logger.warning("A reward, a callback or another process does not stop.")
        try:
            self.rescue()
        except Exception as error:
            logger.error(f"The last step could not be saved. {error}")
        if self.received != signal.SIGINT or not hasattr(sys, "ps1"):  # Ctrl-C must not end a notebook's session
            closing = threading.Thread(target=self.close, daemon=True)
            closing.start()
            closing.join(GRACE)  # a tracker may wait for its server
            exit_now(128 + self.received)


def _exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def exit_now(status: int) -> NoReturn:
    """Ends the process without waiting for its threads."""
    for child in multiprocessing.active_children():
        child.terminate()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


_fork = threading.local()


def _before_fork() -> None:
    """A child that is signalled before it has the old handlers back would go on living, and stop the run instead."""
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if StopSignals._active else None


def _after_fork() -> None:
    if _fork.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _in_child() -> None:
    if StopSignals._active:
        StopSignals._active._release()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
