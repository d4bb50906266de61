"""Mean reward over any stretch of a run, and whether two stretches differ by more than noise."""

from math import copysign, inf, isclose, sqrt
from typing import NamedTuple


class Level(NamedTuple):
    """The reward of some consecutive steps."""

    first: int
    last: int
    steps: int
    mean: float
    variance: float  # between the steps
    spread: float  # the standard deviation between the completions of a step

    @property
    def span(self) -> str:
        return f"steps {self.first} to {self.last}"


def rise(before: Level, after: Level, least_variance: float = 0.0) -> float:
    """By how many standard errors the mean has grown."""
    if isclose(before.mean, after.mean, rel_tol=1e-9, abs_tol=1e-12):
        return 0.0
    error = sqrt(sum(max(level.variance, least_variance) / level.steps for level in (before, after)))
    return (after.mean - before.mean) / error if error else copysign(inf, after.mean - before.mean)


def has_gained(before: Level, after: Level, errors: float = 2) -> bool:
    """Whether reward has grown both beyond doubt and by enough to matter."""
    return after.mean - before.mean >= before.spread / 3 and rise(before, after) > errors


class Levels:
    """Keeps running totals, so that a stretch of any length costs the same."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._totals = [(0.0, 0.0, 0.0)]  # of rewards, their squares and their spreads, before each step
        self._origin = self._previous = self._jumps = 0.0

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: int, reward: float, spread: float) -> None:
        if not self._steps:
            self._origin = reward  # the squares of rewards near 1000 would lose their differences
        reward -= self._origin
        rewards, squares, spreads = self._totals[-1]
        self._steps.append(step)
        self._totals.append((rewards + reward, squares + reward**2, spreads + spread))
        self._jumps += (reward - self._previous) ** 2
        self._previous = reward

    def first(self, count: int) -> Level:
        return self._level(0, min(count, len(self)))

    def last(self, count: int, ago: int = 0) -> Level:
        end = len(self) - ago
        return self._level(max(end - count, 0), end)

    @property
    def noise(self) -> float:
        """The variance of one step's reward. It comes from neighbouring steps, so a trend adds little to it."""
        return self._jumps / (2 * max(len(self) - 1, 1))

    def _level(self, start: int, end: int) -> Level:
        before, after, count = self._totals[start], self._totals[end], end - start
        rewards, squares, spreads = after[0] - before[0], after[1] - before[1], after[2] - before[2]
        variance = max(squares - rewards**2 / count, 0.0) / max(count - 1, 1)
        mean = self._origin + rewards / count
        return Level(self._steps[start], self._steps[end - 1], count, mean, variance, spreads / count)
