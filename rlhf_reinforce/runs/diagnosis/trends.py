"""Faults that show in the course of the reward: it stays flat, it falls, or it parts ways with the evaluation."""

from math import log, sqrt

from ..wording import figures
from .fault import Fault
from .history import LONG, OPENING, RECENT, History, value
from .levels import Level, rise

EARLIEST_FLAT, LATEST_FLAT = 30, 100  # steps


def is_too_early_to_be_flat(run: History) -> bool:
    """A slow rise takes time to show, so a run has half of its steps for it."""
    steps, halfway = len(run.rewards), (run.setting("max_steps") or 0) / 2
    return steps < EARLIEST_FLAT or (steps < min(halfway, LATEST_FLAT) and not run.has_ended())


class Flat(Fault):
    name, past = "flat", "reward was not rising"
    explained_by = (
        *("unscored", "skipped_updates", "no_signal"),
        *("cut_off", "entropy_collapse", "kl_runaway", "collapse"),
    )

    def find(self, run: History) -> str | None:
        if is_too_early_to_be_flat(run):
            return None
        # Until its end, a run has the benefit of the doubt.
        if self._evidence(run) > (2 if run.has_ended() else 1) or self._evaluation_rose(run):
            return None
        steps = len(run.rewards)
        before, after = run.rewards.first(steps // 2), run.rewards.last(steps // 2)
        was, now = figures(before.mean, after.mean)
        return (
            f"Reward has not risen beyond its noise: it was {was} in {before.span}, and {now} in {after.span}. Raise "
            f"`learning_rate` (now {run.setting('learning_rate')}) about threefold, or `prompts_per_step` for less "
            "noise. Read the samples to check that `rewards` prefers the better completions. If they are nearly all "
            "right already, use a harder `dataset`."
        )

    def is_over(self, run: History) -> bool:
        return self._evidence(run) > 3.5 or self._evaluation_rose(run)

    def _evidence(self, run: History) -> float:
        """In standard errors, the clearest of a steady rise, one that came early, and one that came late."""
        rewards, steps = run.rewards, len(run.rewards)
        half, quarter, noise = steps // 2, steps // 4, rewards.noise
        steady = rise(rewards.first(steps // 3), rewards.last(steps // 3), noise)
        # Each further look is another chance for noise to pass as a rise, so these count for less.
        early = [rise(rewards.first(count), rewards.last(half), noise) for count in (OPENING, min(quarter, LONG))]
        late = rise(rewards.first(half), rewards.last(min(quarter, LONG)), noise)
        return max(steady, max(*early, late) - 1)

    def _evaluation_rose(self, run: History) -> bool:
        return value(run.evaluation, "eval_reward_low") > value(run.first_evaluation, "eval_reward_high")


class Collapse(Fault):
    name, past = "collapse", "reward had fallen far below its peak"
    explained_by = ("unscored",)  # the mean is then of other completions

    def find(self, run: History) -> str | None:
        for length, peak in run.peaks.items():
            now = run.rewards.last(length)
            if peak.mean - max(now.mean, run.lately.mean) <= self._serious(run, peak):
                continue
            # The longer a run is, the further apart chance alone puts its best and worst stretches.
            if rise(now, peak, run.rewards.noise) > 3.5 + sqrt(2 * log(len(run.rewards) / length)):
                self._length = length
                high, low = figures(peak.mean, now.mean)
                return (
                    f"Reward has fallen: it was {high} in {peak.span}, and {low} in {now.span}. Go back to an earlier "
                    f"checkpoint, or start again, with a lower `learning_rate` (now {run.setting('learning_rate')}) "
                    "or a higher `beta`. If the samples look no worse than before, check that `rewards` still works."
                )
        return None

    def is_over(self, run: History) -> bool:
        peak, now = run.peaks[self._length], run.rewards.last(self._length)
        return peak.mean - now.mean < self._serious(run, peak) / 2 or rise(now, peak, run.rewards.noise) < 1.5

    def _serious(self, run: History, peak: Level) -> float:
        """The least fall that matters: half of what was gained, and a quarter of what a step's completions vary by."""
        start = run.rewards.first(OPENING)
        return max((peak.mean - start.mean) / 2, start.spread / 4, peak.spread / 4)


class Overfitting(Fault):
    name, past = "overfitting", "evaluation had fallen while training reward rose"
    in_evaluation = True
    explained_by = ("unscored_evaluation",)

    def find(self, run: History) -> str | None:
        now, best = run.evaluation, run.best
        if not value(now, "eval_reward_high") < value(best, "eval_reward_low") or len(run.rewards) < RECENT:
            return None
        if rise(run.at_best or run.rewards.first(OPENING), run.rewards.last(OPENING), run.rewards.noise) <= 3:
            return None
        high, low = figures(best["eval_reward"], now["eval_reward"])
        return (
            f"Training reward is rising while evaluation has fallen, from {high} at step {best['step']} to {low} at "
            f"step {now['step']}. The model may be exploiting `rewards` or memorising the prompts. Read the samples, "
            "then fix the reward, enlarge `dataset` or raise `beta`."
        )

    def is_over(self, run: History) -> bool:
        return value(run.evaluation, "eval_reward") >= value(run.best, "eval_reward_low")
