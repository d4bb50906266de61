"""Messages and progress, for a terminal, a notebook or a log file."""

import logging
import re
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

from rich import progress
from rich.console import Console
from rich.table import Column

from .logs import Line, is_evaluation
from .wording import headline

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
SECONDS_BETWEEN_LINES = 5


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey. For `print` and `logging`, which read no markup."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _say(text: str) -> None:
    # Looked up each time: the progress bar swaps the stream, to keep lines above itself.
    with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run has yet to be saved
        print(printable(text), file=sys.stderr, flush=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:  # else logging has been set up since
            _say(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record))


def show_messages() -> None:
    """Prints the package's notices, unless the user has set up logging."""
    logger = logging.getLogger("rlhf_reinforce")
    if not logger.hasHandlers():
        logger.addHandler(_Messages())
        logger.setLevel(logger.level or logging.INFO)


class Progress:
    """A bar in a terminal, one line that changes in a notebook, and a line every few seconds anywhere else."""

    def __init__(self, done: int, total: int) -> None:
        self._total, self._said = total, -float("inf")
        self._times = deque([(done, time.monotonic())], maxlen=50)
        self._cell: Any = None
        self._console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._console,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task(f"step {done}/{total}", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._console.is_interactive and not self._console.is_jupyter:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            with suppress(OSError):  # the terminal may be gone, as after a dropped ssh
                self._bar.stop()

    def show(self, line: Line) -> None:
        step, now = line["step"], time.monotonic()
        if is_evaluation(line):
            if step == 0:  # its time says nothing about the steps to come
                self._times[0] = (0, now)
            return
        self._times.append((step, now))
        first, then = self._times[0]
        left = timedelta(seconds=round((now - then) / max(step - first, 1) * max(self._total - step, 0)))
        speed = f"{line['tokens_per_second']:,.0f} tokens/s" if line.get("tokens_per_second") is not None else ""
        text = "  ".join(filter(None, [f"step {step}/{self._total}", headline(line), speed, f"{left} left"]))
        pause = 0.1 if self._bar.live.is_started or self._console.is_jupyter else SECONDS_BETWEEN_LINES
        self._bar.update(self._task, completed=step, description=text)
        if now - self._said >= pause or step == self._total:
            self._said = now
            self._draw(text)

    def _draw(self, text: str) -> None:
        if self._bar.live.is_started:
            with suppress(OSError):
                self._bar.refresh()
        elif self._console.is_jupyter:  # rich's own display would need ipywidgets
            from IPython.display import display

            self._cell = self._cell or display({"text/plain": text}, raw=True, display_id=True)
            self._cell.update({"text/plain": text}, raw=True)
        else:
            _say(text)
