"""Lays sequences out end to end with no padding, so that what they share is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor


class Family(NamedTuple):
    """A prompt and some of its completions."""

    prompt: list[int]
    completions: list[list[int]]


def micro_batches(families: Iterable[Family], budget: int) -> list[list[Family]]:
    """Splits families, in order, into batches of at most `budget` tokens, or of one completion if that is longer."""
    batches: list[list[Family]] = []
    room, previous = 0, []  # type: int, list[int]
    for prompt, completions in families:
        for index, completion in enumerate(completions):
            sequence = prompt + completion[:-1]
            cost = len(sequence) - shared_length(previous, sequence)  # a pack may share still more
            # A family that is split pays for its prompt again, so it is not begun where only a little of it would fit.
            ahead = 0 if index else min(8 * (cost - len(completion)), sum(len(other) - 1 for other in completions[1:]))
            if not batches or cost + max(ahead, 0) > room:
                batches.append([])
                room, cost = budget, len(sequence)
            if index == 0 or not batches[-1]:
                batches[-1].append(Family(prompt, []))
            batches[-1][-1].completions.append(completion)
            room, previous = room - cost, sequence
    return batches


def padded_batches(families: Iterable[Family], budget: int) -> list[list[Family]]:
    """The same, for a model that needs each completion in a padded row of its own, after its prompt."""
    batches: list[list[Family]] = []
    width = 0
    for prompt, completions in families:
        for completion in completions:
            width = max(width, len(prompt) + len(completion))
            if not batches or width * (len(batches[-1]) + 1) > budget:
                batches.append([])
                width = len(prompt) + len(completion)
            batches[-1].append(Family(prompt, [completion]))
    return batches


@dataclass(frozen=True)
class Pack:
    """Sequences as a tree in depth-first order. A start that several have, such as a prompt, is there once.

    Token i attends to token j when j <= i < reach[j].
    """

    tokens: Tensor  # [n]
    positions: Tensor  # [n], each in its own sequence
    reach: Tensor  # [n], one past the token's last descendant
    predictors: Tensor  # for each completion token in order, the token whose output predicts it
    prompts: list[list[int]]  # where each prompt's tokens are
    known: int  # so many first tokens are not run, since their keys and values are at hand

    def visible(self, start: int, end: int) -> Tensor:
        """The tokens that any of start..end-1 attends to."""
        return (self.reach[:end] > start).nonzero()[:, 0]


def pack(families: Sequence[Family], step: int = 1, known: int = 0) -> Pack:
    """A completion's last token predicts nothing, so it is left out.

    Lone tokens bring the count to be run to a multiple of `step`, or in a small pack of a lower power of 2.
    """
    pairs = [(prompt, completion) for prompt, completions in families for completion in completions]
    sequences = [prompt + completion[:-1] for prompt, completion in pairs]
    tokens: list[int] = []
    positions: list[int] = []
    reach: list[int] = []
    path, previous = [], []  # type: list[int], list[int]
    paths = {}  # where each sequence's tokens are
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        for left in path[shared:]:
            reach[left] = len(tokens)
        path = paths[index] = [*path[:shared], *range(len(tokens), len(tokens) + len(sequence) - shared)]
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        reach += [0] * (len(sequence) - shared)
        previous = sequence
    for left in path:
        reach[left] = len(tokens)
    spare = (known - len(tokens)) % min(step, 2 ** max(0, (len(tokens) - known).bit_length() - 3))
    reach += range(len(tokens) + 1, len(tokens) + spare + 1)
    tokens, positions = tokens + [0] * spare, positions + [0] * spare
    predictors = [token for index, (prompt, _) in enumerate(pairs) for token in paths[index][len(prompt) - 1 :]]
    firsts = accumulate((len(family.completions) for family in families), initial=0)
    prompts = [paths[first][: len(family.prompt)] for family, first in zip(families, firsts, strict=False)]
    return Pack(
        torch.tensor(tokens), torch.tensor(positions), torch.tensor(reach), torch.tensor(predictors), prompts, known
    )


def shared_length(a: list[int], b: list[int]) -> int:
    return len(commonprefix([a, b]))
