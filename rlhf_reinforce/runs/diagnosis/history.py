"""What the diagnosis remembers of a run. A missing metric is NaN, which fails every comparison."""

from collections import defaultdict, deque
from collections.abc import Mapping
from math import isfinite, isnan, nan
from typing import Any

from ..logs import MUCH_UNSCORED, Line, is_evaluation, unscored
from .levels import Level, Levels, has_gained, rise

OPENING, RECENT, WINDOW, LONG = 5, 10, 20, 40  # steps
_WATCHED = ("frac_reward_zero_std", "completions/clipped_ratio", "entropy", "kl", "skipped_updates")


class History:
    """The steps and evaluations since the rewards last changed."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self.lines: deque[Line] = deque(maxlen=WINDOW)  # the last training steps, scored or not
        self.opening: list[Line] = []
        self.rewards = Levels()  # of the steps that were scored
        self.peaks: dict[int, Level] = {}  # the highest stretch so far, by its length
        self._columns: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self.forget_evaluations()

    def forget_evaluations(self) -> None:
        self.first_evaluation: Line = {}
        self.evaluation: Line = {}  # the latest
        self.best: Line = {}
        self.at_best: Level | None = None  # training reward at the time of the best evaluation

    def add(self, line: Line) -> None:
        if is_evaluation(line):
            self._add_evaluation(line)
        else:
            self._add_step(line)

    def _add_evaluation(self, line: Line) -> None:
        self.evaluation = line
        if isnan(reward := value(line, "eval_reward")) or unscored(line) >= MUCH_UNSCORED:
            return  # it is no yardstick for later ones
        self.first_evaluation = self.first_evaluation or line
        if not self.best or reward > self.best["eval_reward"]:
            self.best, self.at_best = line, self.lately if len(self.rewards) > 1 else None

    def _add_step(self, line: Line) -> None:
        self.lines.append(line)
        if len(self.opening) < OPENING:
            self.opening.append(line)
        for name in _WATCHED:
            self._columns[name].append(value(line, name))
        self._columns["unscored_ratio"].append(unscored(line))
        if isfinite(value(line, "reward")):
            self.rewards.add(line["step"], line["reward"], line.get("reward_std") or 0.0)
            for length in (RECENT, LONG):
                if len(self.rewards) >= length:
                    level = self.rewards.last(length)
                    self.peaks[length] = max(self.peaks.get(length, level), level, key=lambda each: each.mean)

    def setting(self, name: str, default: Any = None) -> Any:
        return self._settings.get(name, default)

    def values(self, name: str, steps: int, ago: int = 0) -> list[float]:
        """A metric in the last `steps` steps, or in those that ended `ago` steps back."""
        return [each for each in list(self._columns[name])[-steps - ago : -ago or None] if not isnan(each)]

    def mean(self, name: str, steps: int, ago: int = 0) -> float:
        return _mean(self.values(name, steps, ago))

    def at_start(self, name: str, steps: int = OPENING) -> float:
        return _mean([line[name] for line in self.opening[:steps] if line.get(name) is not None])

    def span(self, steps: int) -> str:
        """Names the last steps, for a message."""
        return f"steps {list(self.lines)[-steps:][0]['step']} to {self.lines[-1]['step']}"

    @property
    def lately(self) -> Level:
        return self.rewards.last(RECENT)

    def has_ended(self) -> bool:
        return self.lines[-1]["step"] == self.setting("max_steps")

    def is_improving(self) -> bool:
        half = min(len(self.rewards), WINDOW) // 2
        return rise(self.rewards.last(half, ago=half), self.rewards.last(half)) > 2

    def has_learned(self) -> bool:
        """Such a run ends on a plateau, with low entropy and groups that are all right."""
        start = self.rewards.first(OPENING)
        return any(has_gained(start, self.rewards.last(length)) for length in (RECENT, LONG))


def value(line: Line, name: str) -> float:
    return nan if line.get(name) is None else line[name]


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else nan
