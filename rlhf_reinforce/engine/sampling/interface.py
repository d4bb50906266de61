"""What a sampler is asked for. The rest of the package knows a sampler only as a `Sample`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...rollouts import Completion

Seed = tuple[int, ...] | None  # all that a completion's random numbers depend on; None makes it greedy


class Request(NamedTuple):
    prompt: list[int]
    seeds: Sequence[Seed]  # one per completion


class Limits(NamedTuple):
    length: int
    temperature: float
    stop_ids: Sequence[int]


Sample = Callable[[Sequence[Request], Limits], list[Completion]]  # gives all the requests' completions, in order
