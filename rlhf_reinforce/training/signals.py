"""Ends a run cleanly on Ctrl-C or SIGTERM."""

import logging
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

logger = logging.getLogger(__name__)

PATIENCE = 1.0  # seconds; `accelerate launch` kills a single process after 5


class StopSignals:
    """Holds Ctrl-C and SIGTERM back until the step has ended.

    Launchers and clusters kill within seconds, so a step that takes longer is given up, at a moment when that is safe.
    """

    def __init__(self, safe: Callable[[], bool]) -> None:
        self.received, self._safe = 0, safe
        self._over, self._reminder = threading.Event(), threading.Thread(target=self._remind, daemon=True)

    def __enter__(self) -> Self:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._reminder.is_alive():
            self._reminder.join()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        if not self.received:
            self.received = number
            self._reminder.start()
        elif self._safe() and not self._over.is_set():
            self.stop(self.received)

    def _remind(self) -> None:
        logger.info("Saving and stopping.")  # not in the handler, which may have interrupted a print
        while not self._over.wait(PATIENCE):
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)

    def stop(self, number: int) -> NoReturn:
        self._over.set()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
