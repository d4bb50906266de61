"""A run's metrics as curves of a bounded number of points."""

from array import array
from math import ceil, floor, fsum, isfinite, log10
from typing import Any, NamedTuple

from ..logs import Line, is_evaluation, unscored

MAX_POINTS = 1000


class _Series(NamedTuple):
    steps: list[int]  # all of training's, or all of the evaluations'
    places: "array[int]"  # those among them at which it was measured
    values: "array[float]"


class Curves:
    def __init__(self) -> None:
        self.last_step = 0
        self._trained: list[int] = []
        self._evaluated: list[int] = []
        self._series: dict[str, _Series] = {}

    def add(self, line: Line) -> None:
        prefix, steps = ("eval_", self._evaluated) if is_evaluation(line) else ("", self._trained)
        if share := unscored(line):
            line = line | {f"{prefix}unscored_ratio": share}
        place = len(steps)
        for name, value in line.items():
            if name != "step" and isinstance(value, (int, float)) and isfinite(value):
                if (series := self._series.get(name)) is None:
                    series = self._series[name] = _Series(steps, array("l"), array("d"))
                if series.steps is steps:
                    series.places.append(place)
                    series.values.append(value)
        steps.append(line["step"])
        self.last_step = line["step"]

    def __contains__(self, name: str) -> bool:
        return name in self._series

    @property
    def names(self) -> list[str]:
        return list(self._series)

    def is_zero(self, name: str) -> bool:
        return name not in self or not any(self._series[name].values)

    def points(self, name: str) -> dict[str, Any]:
        """`y` is None where nothing was measured.

        In a long run the first step stands alone, and each later point is the mean of the steps since the one before.
        """
        steps, places, values = self._series[name]
        width = max(ceil((len(steps) - 1) / (MAX_POINTS - 1)), 1)
        bins: list[list[float]] = [[] for _ in range(ceil((len(steps) - 1) / width) + 1)]
        for place, value in zip(places, values, strict=True):
            bins[ceil(place / width)].append(value)
        return {
            "x": [steps[min(index * width, len(steps) - 1)] for index in range(len(bins))],
            "y": _rounded([fsum(part) / len(part) if part else None for part in bins]),
            "averaged": width > 1,
        }


def _rounded(values: list[float | None]) -> list[float | None]:
    """Keeps six digits of how the values differ, which is more than six where all are far from 0."""
    known = [value for value in values if value is not None]
    size, spread = max(map(abs, known)), max(known) - min(known)
    digits = 6 + (max(floor(log10(size / spread)), 0) if spread else 3)
    return [None if value is None else float(f"{value:.{digits}g}") for value in values]
