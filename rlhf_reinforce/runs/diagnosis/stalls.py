"""Faults that leave a step with nothing to learn from, or no update."""

from ..logs import MUCH_UNSCORED, unscored
from ..wording import figure, percent
from .fault import Fault
from .history import OPENING, RECENT, WINDOW, History
from .levels import has_gained

LITTLE_UNSCORED = 0.1
_CHECK_REWARDS = "Read the samples, and check that the data has what the reward needs and that any judge is answering."


class Unscored(Fault):
    name, past = "unscored", "many completions got no reward"

    def find(self, run: History) -> str | None:
        for steps, limit in ((3, 0.9), (WINDOW, MUCH_UNSCORED)):
            share = run.mean("unscored_ratio", steps)
            if share >= limit and len(run.lines) >= steps and run.mean("unscored_ratio", 3) >= MUCH_UNSCORED:
                return (
                    f"Completions go unscored: in {run.span(steps)}, every one of `rewards` gave None to "
                    f"{percent(share)} of them. These teach nothing, and are left out of the mean. {_CHECK_REWARDS}"
                )
        return None

    def is_over(self, run: History) -> bool:
        return run.mean("unscored_ratio", RECENT) < LITTLE_UNSCORED


class UnscoredEvaluation(Fault):
    name, past = "unscored_evaluation", "much of an evaluation got no reward"
    in_evaluation = True

    def find(self, run: History) -> str | None:
        if (share := unscored(run.evaluation)) < MUCH_UNSCORED:
            return None
        return (
            f"The evaluation of step {run.evaluation['step']} left {percent(share)} of its completions unscored, so "
            f"it does not measure the whole set. `eval_rewards`, or else `rewards`, gave them None. {_CHECK_REWARDS}"
        )

    def is_over(self, run: History) -> bool:
        return unscored(run.evaluation) < LITTLE_UNSCORED


class SilentReward(Fault):
    """One of several rewards may be meant for a few of the prompts, so only total silence counts."""

    name, past = "silent_reward", "one reward scored nothing"
    explained_by = ("unscored",)

    def find(self, run: History) -> str | None:
        if len(run.lines) < WINDOW or not (names := self._silent(run)):
            return None
        listed = " and ".join(f"`{name.removeprefix('rewards/').removesuffix('/unscored_ratio')}`" for name in names)
        return (
            f"Of `rewards`, {listed} gave None to every completion in {run.span(WINDOW)}, so the model learns from "
            f"the others alone. {_CHECK_REWARDS}"
        )

    def is_over(self, run: History) -> bool:
        return not self._silent(run)

    def _silent(self, run: History) -> list[str]:
        names = [name for name in run.lines[-1] if name.endswith("/unscored_ratio")]
        return [name for name in names if all(line.get(name) == 1 for line in run.lines)]


class SkippedUpdates(Fault):
    name, past = "skipped_updates", "most updates were skipped"

    def find(self, run: History) -> str | None:
        share = self._share(run, RECENT)
        if not (len(run.lines) >= OPENING and share >= 0.5):
            return None
        return (
            f"Updates are being skipped: in {run.span(RECENT)}, {percent(share)} of them had a gradient that was not "
            "finite, and changed nothing. Scale `rewards` down if they are huge, lower `learning_rate` (now "
            f"{run.setting('learning_rate')}), or try `dtype: float32`."
        )

    def is_over(self, run: History) -> bool:
        return self._share(run, RECENT) <= 0.1

    def _share(self, run: History, steps: int) -> float:
        updates = run.setting("num_minibatches", 1) * run.setting("num_iterations", 1)
        return min(run.mean("skipped_updates", steps) / updates, 1.0)


class NoSignal(Fault):
    name, past = "no_signal", "rewards did not vary"
    explained_by = ("unscored",)

    def find(self, run: History) -> str | None:
        steps = min(len(run.rewards), WINDOW)
        enough = steps == WINDOW or (steps >= RECENT and steps * run.setting("prompts_per_step", 1) >= 64)
        if not (enough and (equal := self._equal(run, steps)) >= 0.97) or run.is_improving() or run.has_learned():
            return None
        self._then = run.rewards.last(steps)
        return (
            f"Rewards do not vary: in {percent(equal)} of the groups of {run.span(steps)} every completion scored the "
            f"same (mean {figure(self._then.mean)}), so there is nothing to learn from. Read the samples to check "
            "`rewards`. If the model always fails, use easier prompts or partial credit, or raise `num_generations` "
            "or `temperature`. If it always succeeds, use a harder `dataset`."
        )

    def is_over(self, run: History) -> bool:
        return self._equal(run, WINDOW) < 0.85 or has_gained(self._then, run.lately, errors=4)

    def _equal(self, run: History, steps: int) -> float:
        """The share of groups whose rewards are all equal. Groups of one are compared across steps."""
        if run.setting("num_generations") == 1:
            return float(len({line.get("reward") for line in run.lines} - {None}) == 1)
        return run.mean("frac_reward_zero_std", steps)
