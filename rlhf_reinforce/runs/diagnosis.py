"""Why a run is not learning. Healthy runs show symptoms too, so one counts only if it lasts and reward is stuck."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import fsum, inf, nan, sqrt
from typing import Any

from ..config import Settings
from .logs import Line

OPENING, WINDOW = 5, 20  # steps


@dataclass(frozen=True)
class Finding:
    name: str
    step: int  # where it first held
    message: str


def diagnose(history: Iterable[Line], settings: Settings | Mapping[str, Any]) -> list[Finding]:
    """The findings of a run, from the lines of its metrics.jsonl."""
    watch = Watch(dict(settings))
    return [finding for line in history for finding in watch.see(line)]


class Watch:
    """Takes the history line by line, in constant time and memory. A missing metric is NaN, which fails every test."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._found = settings, set[str]()
        self._opening: list[Line] = []
        self._window: deque[Line] = deque(maxlen=WINDOW)
        self._best: Line = {"eval_reward": -inf}
        self._before_best: list[Line] = []

    def see(self, line: Line) -> list[Finding]:
        """The findings that are new with this line."""
        found: dict[str, str] = {}
        if line.get("reward") is not None:
            self._window.append(line)
            self._opening += [line][: OPENING - len(self._opening)]
            found.update(self._in_training())
        if line.get("eval_reward") is not None:
            found.update(self._in_evaluation(line))
        new = [Finding(name, line["step"], message) for name, message in found.items() if name not in self._found]
        self._found.update(found)
        return new

    def _in_training(self) -> Iterator[tuple[str, str]]:
        window, opening, setting = list(self._window), self._opening, self._settings.get
        before, lately = window[: len(window) // 2], window[len(window) // 2 :]
        if len(window) < WINDOW // 2 or _rose(before, lately):
            return
        reward = _mean(lately, "reward")
        # A run that has learned its task ends on a plateau, with low entropy and groups that are all right.
        learned = _rose(opening, lately) and not reward - _mean(opening, "reward") < _mean(opening, "reward_std") / 2
        equal = _mean(window, "frac_reward_zero_std")
        if setting("num_generations") == 1:
            equal = float(len({line["reward"] for line in window}) == 1)
        full = len(window) == WINDOW
        if equal >= 0.97 and not learned and (full or len(window) * setting("prompts_per_step", 1) >= 64):
            yield "no_signal", (
                f"Rewards do not vary: in {equal:.0%} of recent groups every completion scored the same (mean "
                f"{reward:.3g}), so there is nothing to learn from. Read the samples to check `rewards`. If the model "
                "always fails, use easier prompts or partial credit, or raise `num_generations` or `temperature`. "
                "If it always succeeds, use a harder `dataset`."
            )  # fmt: skip
        if not full:
            return
        was, cut_before, cut = (_mean(part, "completions/clipped_ratio") for part in (opening, before, lately))
        if cut > 0.5 and cut_before > 0.5 and (not learned or was < 0.25):
            yield "cut_off", (
                f"Most completions are cut off: {cut:.0%} reach the limit of {setting('max_completion_length')} "
                "tokens, and reward is not improving. Raise `max_completion_length`, or ask for shorter answers in "
                "`system_prompt`. If they run on past the answer, add the token that ends it to `stop_tokens`."
            )  # fmt: skip
        was, entropy = _mean(opening[:1], "entropy"), _mean(lately, "entropy")
        if entropy < was / 5 and not learned:
            yield "entropy_collapse", (
                f"Entropy has collapsed, from {was:.2g} to {entropy:.2g}, with little gain in reward: the model "
                "has stopped exploring. Start again with a lower `learning_rate`, or set `entropy_coef` or `beta`."
            )  # fmt: skip
        kl = min(_values(lately, "kl"), default=nan)  # its estimate has spikes, which a mean would follow
        if kl > 1 and (not learned or kl > 2 * _mean(before, "kl")):
            yield "kl_runaway", (
                f"KL is running away: over {kl:.2g} a token from the starting policy, and reward is not improving. "
                f"Raise `beta` (now {setting('beta')}) or lower `learning_rate` (now {setting('learning_rate')})."
            )  # fmt: skip

    def _in_evaluation(self, line: Line) -> Iterator[tuple[str, str]]:
        lately, best = list(self._window)[-WINDOW // 2 :], self._best
        fell = _mean([line], "eval_reward_high") < _mean([best], "eval_reward_low")
        if line["eval_reward"] > best["eval_reward"]:
            self._best, self._before_best = line, lately
        elif fell and _rose(self._before_best or self._opening, lately[-OPENING:]):
            yield "overfitting", (
                f"Training reward is rising while evaluation has fallen, from {best['eval_reward']:.3g} at step "
                f"{best['step']} to {line['eval_reward']:.3g}. The model may be exploiting `rewards` or memorising "
                f"the prompts. Read the samples, then fix the reward, enlarge `dataset` or raise `beta`. The best "
                f"model so far is that of step {best['step']}."
            )  # fmt: skip


def _values(lines: Sequence[Line], name: str) -> list[float]:
    return [value for line in lines if (value := line.get(name)) is not None]


def _mean(lines: Sequence[Line], name: str) -> float:
    return fsum(values) / len(values) if (values := _values(lines, name)) else nan


def _rose(before: Sequence[Line], after: Sequence[Line]) -> bool:
    """Whether mean reward grew by more than two standard errors."""
    if min(len(before), len(after)) < 2:
        return False
    means, variance = [], 0.0
    for lines in (before, after):
        means.append(mean := _mean(lines, "reward"))
        variance += sum((line["reward"] - mean) ** 2 for line in lines) / (len(lines) * (len(lines) - 1))
    return means[1] - means[0] > 2 * sqrt(variance) + 1e-9
