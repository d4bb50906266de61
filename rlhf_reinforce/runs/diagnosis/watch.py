"""Follows each fault through a run: when it begins, and when it is over."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...config import Settings
from ..changes import Change, Rescaling
from ..logs import Line, is_evaluation
from .fault import Fault
from .history import RECENT, WINDOW, History
from .stalls import NoSignal, SilentReward, SkippedUpdates, Unscored, UnscoredEvaluation
from .symptoms import CutOff, EntropyCollapse, KLRunaway
from .trends import Collapse, Flat, Overfitting, is_too_early_to_be_flat

EVERY_STEP_UNTIL = 300
# A cause comes before what it explains.
_FAULTS = (
    *(Unscored, UnscoredEvaluation, SilentReward, SkippedUpdates, NoSignal),
    *(CutOff, EntropyCollapse, KLRunaway, Collapse, Overfitting, Flat),
)


@dataclass(frozen=True)
class Finding:
    name: str
    step: int  # where it was found
    message: str
    over: int | None = None  # the step at which it was found to be over


def diagnose(
    history: Iterable[Line], settings: Settings | Mapping[str, Any], changes: Iterable[Change] = ()
) -> list[Finding]:
    """The findings of a run, from the lines of its metrics.jsonl. Rewards are not compared across `changes` to them."""
    watch = Watch(dict(settings), changes)
    for line in history:
        watch.see(line)
    return watch.findings


class Watch:
    """Takes a run's metrics line by line, in constant time for each."""

    def __init__(self, settings: Mapping[str, Any], changes: Iterable[Change] = ()) -> None:
        self._settings, self._rescaling = settings, Rescaling(changes)
        self._history = History(settings)
        self._faults = [fault() for fault in _FAULTS]
        self._found: dict[str, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """Of a fault that came more than once, the last time."""
        return sorted(self._found.values(), key=lambda finding: finding.step)

    def verdict(self) -> str | None:
        """What can be said of a run in which no fault holds. A reward model's training is not diagnosed."""
        run = self._history
        if not run.rewards or any(map(self._holds, self._found)):
            return None
        if len(run.rewards) < WINDOW or (is_too_early_to_be_flat(run) and not run.has_learned()):
            return "Too few steps for a full diagnosis."
        return "No fault holds now." if self._found else "No fault diagnosed."

    def see(self, line: Line) -> list[Finding]:
        """The findings that begin or end with this line."""
        step, in_evaluation, news = line["step"], is_evaluation(line), []
        if self._rescaling.begins_with(line):
            self._start_anew(step, in_evaluation)
        self._history.add(line)
        if not (in_evaluation or self._is_due(step)):
            return []
        for fault in self._faults:
            if fault.in_evaluation == in_evaluation and (finding := self._follow(fault, step)):
                news.append(finding)
        return news

    def _is_due(self, step: int) -> bool:
        """Each refresh of the report diagnoses the whole run, so a long one is not judged at every step."""
        return step <= EVERY_STEP_UNTIL or step % RECENT == 0 or self._history.has_ended()

    def _follow(self, fault: Fault, step: int) -> Finding | None:
        name, holds = fault.name, self._holds(fault.name)
        if self._found and any(map(self._holds, fault.explained_by)):
            if holds:
                del self._found[name]
        elif holds and fault.is_over(self._history):
            return self._end(fault, step, f"Over since step {step}")
        elif not holds and (message := fault.find(self._history)):
            self._found[name] = Finding(name, step, message)
            return self._found[name]
        return None

    def _start_anew(self, step: int, only_evaluation: bool) -> None:
        """What was found on the old scale cannot be followed on the new. If it lasts, it is found again."""
        for fault in self._faults:
            if self._holds(fault.name) and (fault.in_evaluation or not only_evaluation):
                self._end(fault, step, "Before a resume changed what is measured")
        if only_evaluation:
            self._history.forget_evaluations()
        else:
            self._history = History(self._settings)

    def _end(self, fault: Fault, step: int, lead: str) -> Finding:
        found = self._found[fault.name]
        ended = replace(found, message=f"{lead}: {fault.past} (found at step {found.step}).", over=step)
        self._found[fault.name] = ended
        return ended

    def _holds(self, name: str) -> bool:
        return name in self._found and self._found[name].over is None
