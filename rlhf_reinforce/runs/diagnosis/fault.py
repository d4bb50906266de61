"""What every fault has to say for itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

from .history import History


class Fault(ABC):
    """One instance follows one run. It ends on a looser test than it begins on, so noise does not make it flicker."""

    name: ClassVar[str]
    past: ClassVar[str]  # what is said of it once it is over
    in_evaluation: ClassVar[bool] = False  # whether evaluations show it, or training steps
    explained_by: ClassVar[tuple[str, ...]] = ()  # faults that cause it, and are named in its place

    @abstractmethod
    def find(self, run: History) -> str | None:
        """What was measured and what to change, if the fault holds now."""

    @abstractmethod
    def is_over(self, run: History) -> bool:
        """Asked only after it was found."""
