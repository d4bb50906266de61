"""Lays sequences out end to end with no padding, so that what they share is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor


class TokenGroup(NamedTuple):
    """A prompt and some of its completions, as token ids."""

    prompt: list[int]
    completions: list[list[int]]


def prompt_only(prompt: list[int]) -> TokenGroup:
    """A group whose one predictor is the prompt's last token. Its completion is never run, so any will do."""
    return TokenGroup(prompt, [[0]])


def micro_batches(groups: Iterable[TokenGroup], budget: int) -> list[list[TokenGroup]]:
    """Splits groups, in order, into batches of at most `budget` tokens, or of one completion if that is longer."""
    batches: list[list[TokenGroup]] = []
    previous: list[int] = []
    room = 0
    for prompt, completions in groups:
        for index, completion in enumerate(completions):
            sequence = prompt + completion[:-1]
            cost = len(sequence) - shared_length(previous, sequence)  # a pack may share still more
            needed = cost
            if index == 0:
                # A group that is split pays for its prompt twice. So it begins in this batch only if all of it fits,
                # or enough of it to outweigh the prompt eight times.
                prompt_cost, siblings_cost = cost - len(completion), sum(len(other) - 1 for other in completions[1:])
                needed += max(0, min(8 * prompt_cost, siblings_cost))
            if not batches or needed > room:
                batches.append([])
                room, cost = budget, len(sequence)
            if index == 0 or not batches[-1]:
                batches[-1].append(TokenGroup(prompt, []))
            batches[-1][-1].completions.append(completion)
            room, previous = room - cost, sequence
    return batches


def padded_batches(groups: Iterable[TokenGroup], budget: int) -> list[list[TokenGroup]]:
    """The same, for a model that needs each completion in a padded row of its own, after its prompt."""
    batches: list[list[TokenGroup]] = []
    width = 0
    for prompt, completions in groups:
        for completion in completions:
            width = max(width, len(prompt) + len(completion))
            if not batches or width * (len(batches[-1]) + 1) > budget:
                batches.append([])
                width = len(prompt) + len(completion)
            batches[-1].append(TokenGroup(prompt, [completion]))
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
    cached: int  # this many first tokens are not run, since their keys and values are at hand

    def visible(self, start: int, end: int) -> Tensor:
        """The tokens that any of start..end-1 attends to."""
        return (self.reach[:end] > start).nonzero()[:, 0]


def pack(groups: Sequence[TokenGroup], multiple: int = 1, cached: int = 0) -> Pack:
    """A completion's last token predicts nothing, so it is left out.

    Filler tokens, which attend only to themselves, round the count that is run up to a `multiple`. In a small pack
    they round it to a lower power of 2, so that they add less than a quarter.
    """
    pairs = [(prompt, completion) for prompt, completions in groups for completion in completions]
    sequences = [prompt + completion[:-1] for prompt, completion in pairs]
    tokens: list[int] = []
    positions: list[int] = []
    reach: list[int] = []
    previous: list[int] = []
    path: list[int] = []  # where the previous sequence's tokens are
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
    filler = (cached - len(tokens)) % min(multiple, 2 ** max(0, (len(tokens) - cached).bit_length() - 3))
    reach += range(len(tokens) + 1, len(tokens) + filler + 1)
    tokens, positions = tokens + [0] * filler, positions + [0] * filler
    predictors = [token for index, (prompt, _) in enumerate(pairs) for token in paths[index][len(prompt) - 1 :]]
    firsts = accumulate((len(group.completions) for group in groups), initial=0)
    prompts = [paths[first][: len(group.prompt)] for group, first in zip(groups, firsts, strict=False)]
    return Pack(
        torch.tensor(tokens), torch.tensor(positions), torch.tensor(reach), torch.tensor(predictors), prompts, cached
    )


def shared_length(a: list[int], b: list[int]) -> int:
    return len(commonprefix([a, b]))
