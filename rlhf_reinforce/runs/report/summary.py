"""The figures at the top of the page: where a run began and where it is now, each with the steps that it stands for."""

from collections import deque
from collections.abc import Iterable, Sequence
from math import ceil
from statistics import fmean
from typing import Any

from ..changes import Change, Rescaling
from ..logs import Line, is_evaluation, main_metric, unscored
from ..wording import figures, percent

LATEST_STEPS = 10


class Summary:
    """Where a resume changed what a figure measures, it starts anew."""

    def __init__(self, changes: Iterable[Change]) -> None:
        self._rescaling = Rescaling(changes)
        self._first: dict[str, Line] = {}
        self._latest: dict[str, deque[Line]] = {}
        self._steps = 0

    def add(self, line: Line) -> None:
        if (name := main_metric(line)) is None:
            return
        self._steps += not is_evaluation(line)
        if self._rescaling.begins_with(line) or name not in self._first:
            self._first[name], self._latest[name] = line, deque(maxlen=LATEST_STEPS)
        else:
            self._latest[name].append(line)

    def rows(self) -> list[dict[str, Any]]:
        names = sorted(self._first, key=lambda name: name.startswith("eval_"))
        return [{"name": name, "ends": self._ends(name)} for name in names]

    def _ends(self, name: str) -> list[dict[str, Any]]:
        """Only the first step shows the starting policy. The last few are averaged, since one alone is noisy."""
        count = 1 if name.startswith("eval_") else ceil(self._steps / 8)
        ends = [lines for lines in ([self._first[name]], list(self._latest[name])[-count:]) if lines]
        means = [_mean(lines, name) for lines in ends]
        texts = iter(figures(*(mean for mean in means if mean is not None)))
        return [
            {"value": "none" if mean is None else next(texts)} | _notes(lines, name)
            for lines, mean in zip(ends, means, strict=True)
        ]


def _mean(lines: Sequence[Line], name: str) -> float | None:
    values = [line[name] for line in lines if line.get(name) is not None]
    return fmean(values) if values else None


def _notes(lines: Sequence[Line], name: str) -> dict[str, str | None]:
    first, last = lines[0], lines[-1]
    share = fmean(unscored(line) for line in lines)
    low, high = last.get(f"{name}_low"), last.get(f"{name}_high")
    return {
        "when": f"step {last['step']}" if first is last else f"mean of steps {first['step']} to {last['step']}",
        "interval": None if low is None or high is None else "95% CI {} to {}".format(*figures(low, high)),
        "unscored": f"{percent(share)} unscored" if share else None,
    }
