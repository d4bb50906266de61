"""Which evaluation is the best. Those before and after a change of rewards are not compared."""

from bisect import bisect_right
from collections.abc import Collection, Sequence

from . import logs
from .changes import Change


class BestSteps:
    def __init__(self, changes: Sequence[Change]) -> None:
        self._scale_starts = [change.rescaled["eval_reward"] for change in changes if "eval_reward" in change.rescaled]
        self._rewards: dict[int, tuple[bool, float]] = {}

    def see(self, line: logs.Line) -> None:
        if line.get("eval_reward") is not None:
            # A mean that leaves much of the set out ranks below any that does not.
            self._rewards[line["step"]] = (logs.unscored(line) < logs.MUCH_UNSCORED, line["eval_reward"])

    def is_best(self, step: int) -> bool:
        return step in self._rewards and step in self.among(self._rewards)

    def among(self, steps: Collection[int]) -> set[int]:
        """The best of these steps on each scale. Of equals, the earliest wins."""
        worst_first = sorted(self._rewards.keys() & steps, key=lambda step: (self._rewards[step], -step))
        return set({bisect_right(self._scale_starts, step): step for step in worst_first}.values())
