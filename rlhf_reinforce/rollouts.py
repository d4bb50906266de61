"""The records that pass between the stages. They hold plain Python values, so processes can exchange them."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: str | list[Message]  # as rewards receive it
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of its row


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # ends with the stop token, if one was sampled
    logprobs: list[float]  # the sampler's, one per token
    entropy: float  # mean over its tokens
    finished: bool  # False when cut off by the length limit


@dataclass(frozen=True)
class Score:
    """What the rewards made of one completion."""

    text: str  # the completion as they read it
    tokens: list[float] | None  # their weighted sum at each token; None if no reward applied
    parts: dict[str, float | None] = field(default_factory=dict)  # each reward's own total, unweighted
    extra: dict[str, Any] = field(default_factory=dict)  # what they passed to `log_extra`
    filled: bool = False  # whether a reward gave nothing, and its mean over the group stands in

    @property
    def total(self) -> float | None:
        return None if self.tokens is None else sum(self.tokens)


@dataclass(frozen=True)
class Group:
    """One prompt's completions, scored."""

    prompt: Prompt
    completions: list[Completion]
    scores: list[Score]
    greedy: Score | None = None  # of the greedy completion, when that is the baseline

    @property
    def totals(self) -> list[float]:
        return [total for score in self.scores if (total := score.total) is not None]

    @property
    def varies(self) -> bool:
        """Whether its rewards prefer any completion to another."""
        return len(set(self.totals)) > 1


@dataclass(frozen=True)
class Rollouts:
    """Scored groups, with the values that rewards passed to `log_metric` while scoring them."""

    groups: list[Group] = field(default_factory=list)
    logged: dict[str, list[float]] = field(default_factory=dict)

    def __add__(self, other: "Rollouts") -> "Rollouts":
        logged = {name: self.logged.get(name, []) + other.logged.get(name, []) for name in self.logged | other.logged}
        return Rollouts(self.groups + other.groups, logged)

    @property
    def completion_tokens(self) -> int:
        return sum(len(completion.ids) for group in self.groups for completion in group.completions)

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once for each of its completions, as in TRL."""
        return sum(len(group.prompt.ids) * len(group.completions) for group in self.groups)
