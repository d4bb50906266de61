"""Faults of the policy. Healthy runs show these symptoms too, so one counts only if it lasts and reward is stuck."""

from abc import abstractmethod
from math import nan

from ..wording import percent
from .fault import Fault
from .history import RECENT, WINDOW, History
from .levels import has_gained


class Symptom(Fault):
    """It is over when it has gone, or when reward has grown in spite of it."""

    @abstractmethod
    def describe(self, run: History) -> str | None: ...

    @abstractmethod
    def has_gone(self, run: History) -> bool: ...

    def find(self, run: History) -> str | None:
        if len(run.rewards) < WINDOW or not (message := self.describe(run)) or run.is_improving():
            return None
        self._then = run.rewards.last(WINDOW)
        return message

    def is_over(self, run: History) -> bool:
        return self.has_gone(run) or has_gained(self._then, run.rewards.last(WINDOW), errors=4)


class CutOff(Symptom):
    name, past = "cut_off", "most completions were cut off"
    _METRIC = "completions/clipped_ratio"

    def describe(self, run: History) -> str | None:
        share = run.mean(self._METRIC, RECENT)
        if not (share > 0.5 and run.mean(self._METRIC, RECENT, ago=RECENT) > 0.5):
            return None
        if run.has_learned() and not run.at_start(self._METRIC) < 0.25:
            return None
        return (
            f"Most completions are cut off: in {run.span(RECENT)}, {percent(share)} reached the limit of "
            f"{run.setting('max_completion_length')} tokens, and reward is not improving. Raise "
            "`max_completion_length`, or ask for shorter answers in `system_prompt`. If they run on past the answer, "
            "add the token that ends it to `stop_tokens`."
        )

    def has_gone(self, run: History) -> bool:
        return run.mean(self._METRIC, RECENT) < 0.35


class EntropyCollapse(Symptom):
    name, past = "entropy_collapse", "entropy had collapsed with little gain in reward"

    def describe(self, run: History) -> str | None:
        self._start, entropy = run.at_start("entropy", 1), run.mean("entropy", RECENT)
        if not entropy < self._start / 5 or run.has_learned():
            return None
        return (
            f"Entropy has collapsed, from {self._start:.2g} to {entropy:.2g} in {run.span(RECENT)}, with little gain "
            "in reward: the model has stopped exploring. Start again with a lower `learning_rate`, or set "
            "`entropy_coef` or `beta`."
        )

    def has_gone(self, run: History) -> bool:
        return run.mean("entropy", RECENT) > self._start / 3


class KLRunaway(Symptom):
    """The estimate of the KL has spikes, which a mean would follow, so the least of the last steps counts."""

    name, past = "kl_runaway", "KL was running away"

    def describe(self, run: History) -> str | None:
        kl = min(run.values("kl", RECENT), default=nan)
        if not kl > 1 or (run.has_learned() and not kl > 2 * run.mean("kl", RECENT, ago=RECENT)):
            return None
        return (
            f"KL is running away: it was over {kl:.2g} a token from the starting policy in {run.span(RECENT)}, and "
            f"reward is not improving. Raise `beta` (now {run.setting('beta')}) or lower `learning_rate` (now "
            f"{run.setting('learning_rate')})."
        )

    def has_gone(self, run: History) -> bool:
        return min(run.values("kl", RECENT), default=nan) < 0.5
