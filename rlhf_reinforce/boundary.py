"""The one way into the user's code: rewards and callbacks, and the files that hold them.

That code runs in our process and on the calling thread, where it can use `signal.alarm`, the GPU and its own clients.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads a setting of the whole process, and sets it

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_IMMUTABLE = {str, int, float, bool, bytes, type(None)}


class Boundary:
    """One for each source of code. What that code sets for the whole process holds only while that code runs."""

    def __init__(self) -> None:
        self._own_settings: dict[str, Any] = {}

    @contextmanager
    def running(self, who: str) -> Iterator[None]:
        """Runs the user's code in the block. `who` opens a sentence, as in "Reward `judge`"."""
        switches, process = _switches(), os.getpid()
        ours = {name: read() for name, (read, _) in switches.items()}
        try:
            for name, value in self._own_settings.items():
                switches[name][1](value)
            with main_thread.in_user_code():
                yield
        except SystemExit as error:
            if error is main_thread.stop:
                raise
            if os.getpid() != process:  # a child of `os.fork`, which must not go on to save the run
                os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
            raise _exited(who, error) from error
        finally:
            self._own_settings = {name: now for name, (read, _) in switches.items() if (now := read()) != ours[name]}
            for name in self._own_settings:
                switches[name][1](ours[name])


class MainThread:
    """What the thread that watches for signals needs to know of the main one."""

    def __init__(self) -> None:
        self.in_users_hands = False
        self.wait: object | None = None  # stands for the present wait, if there is one
        self.hold = threading.RLock()  # whoever has it keeps the main thread from ending that wait
        self.stop: BaseException | None = None  # what a signal has raised

    def interrupt(self, stop: BaseException) -> NoReturn:
        """Raises `stop`. If the user's code catches it, it is raised again when that code ends."""
        self.stop = stop
        raise stop

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a block that may never end, and that leaves the weights alone."""
        if threading.current_thread() is not threading.main_thread() or self.wait:
            yield
            return
        try:
            self.wait = object()
            yield
        finally:
            with self.hold:
                self.wait = None

    @contextmanager
    def in_user_code(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        outer, handlers = self.in_users_hands, {number: signal.getsignal(number) for number in STOP_SIGNALS}
        with self.waiting():
            try:
                self.in_users_hands = True
                yield
            finally:
                self.in_users_hands = outer
                for number, handler in handlers.items():
                    if handler is not None and signal.getsignal(number) != handler:
                        signal.signal(number, handler)
                if self.stop:
                    raise self.stop


main_thread = MainThread()


def copied(value: T) -> T:
    """A deep copy. It is quick on the lists and mappings that data is made of, and shares what cannot be copied."""
    data: Any = value
    if type(data) is list:
        data = data.copy() if _IMMUTABLE.issuperset(map(type, data)) else [copied(item) for item in data]
    elif type(data) is dict:
        data = {key: copied(item) for key, item in data.items()}
    elif type(data) not in _IMMUTABLE:
        with suppress(TypeError, RuntimeError):  # a lock or a connection, or a tensor in a graph
            data = deepcopy(data)
    return data


def awaited(calls: Mapping[str, Awaitable[T]]) -> list[T]:
    """Awaits the user's calls side by side. Each key says whose call it is, as `who` does."""

    async def guarded(who: str, call: Awaitable[T]) -> T:
        try:
            return await call
        except SystemExit as error:
            raise _exited(who, error) from error
        except asyncio.CancelledError as error:
            raise RuntimeError(f"{who} was cancelled before it gave a result.") from error

    async def gather() -> list[T]:
        tasks = [asyncio.ensure_future(guarded(who, call)) for who, call in calls.items()]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    future = asyncio.run_coroutine_threadsafe(gather(), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for good, as clients bind to theirs, and on its own thread, as a notebook already runs one."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # A task that raises one of these stops the loop too, before whoever awaits the task has heard of it.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="user's async code", daemon=True).start()
    return loop


def _exited(who: str, error: SystemExit) -> RuntimeError:
    return RuntimeError(f"{who} called `sys.exit({'' if error.code is None else repr(error.code)})`.")


def _switches() -> dict[str, Switch]:
    switches: dict[str, Switch] = {
        "working folder": (_working_folder, _enter_folder),
        "stdout": (lambda: sys.stdout, partial(setattr, sys, "stdout")),
        "stderr": (lambda: sys.stderr, partial(setattr, sys, "stderr")),
        "logging": (lambda: logging.root.manager.disable, logging.disable),
    }
    if torch := sys.modules.get("torch"):
        switches |= {
            "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
            "dtype": (torch.get_default_dtype, torch.set_default_dtype),
            "threads": (torch.get_num_threads, torch.set_num_threads),
            # Naming even the CPU as the default would send every torch call through Python.
            "device": (torch.get_default_device, lambda to: torch.set_default_device(None if to.type == "cpu" else to)),
        }
        if torch.cuda.is_initialized():  # a judge may sit on another card
            switches["card"] = (torch.cuda.current_device, torch.cuda.set_device)
    return switches


def _working_folder() -> str:
    with suppress(FileNotFoundError):  # such as a temporary folder that was deleted from inside
        return os.getcwd()
    return ""


def _enter_folder(path: str) -> None:
    with suppress(FileNotFoundError):
        os.chdir(path)
