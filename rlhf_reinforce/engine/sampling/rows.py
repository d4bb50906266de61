"""The completions being written. They live on the host, so any can leave a batch and join it again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...rollouts import Completion
from .draw import draw, random_numbers
from .interface import Limits, Seed


class PartialCompletion:
    def __init__(self, seed: Seed, limits: Limits) -> None:
        self.seed, self.limits = seed, limits
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.entropy_sum = 0.0
        self.done = False
        self._numbers = np.zeros((0, 2), np.float32)

    @property
    def tokens_left(self) -> int:
        return self.limits.length - len(self.ids)

    def next_numbers(self, count: int) -> np.ndarray:
        """[count, 2]: the random numbers of its next tokens."""
        end = len(self.ids) + count
        if end > len(self._numbers):
            self._numbers = random_numbers(self.seed, max(64, 2 * end))
        return self._numbers[len(self.ids) : end]

    def extend(self, drawn: Iterable[Sequence[float]]) -> None:
        """Takes (token, log-prob, entropy) triples until it is done, and ignores the rest."""
        for token, logprob, entropy in drawn:
            if self.done:
                return
            self.ids.append(int(token))
            self.logprobs.append(logprob)
            self.entropy_sum += entropy
            self.done = self.ids[-1] in self.limits.stop_ids or not self.tokens_left

    def completion(self) -> Completion:
        finished = self.ids[-1] in self.limits.stop_ids
        return Completion(self.ids, self.logprobs, self.entropy_sum / len(self.ids), finished)


@dataclass
class Row:
    """Completions of one prompt whose tokens agree so far, and which therefore run through the model as one.

    That saves most late in training, when a policy often repeats itself within a group.
    """

    prompt: list[int]
    members: list[PartialCompletion]
    pages: list[int] = field(default_factory=list)  # hold all its tokens but the last; empty while it waits

    @property
    def ids(self) -> list[int]:
        return self.members[0].ids

    @property
    def tokens_left(self) -> int:
        return self.members[0].tokens_left

    @property
    def position(self) -> int:
        """Of its last token, which the next step runs."""
        return len(self.prompt) + len(self.ids) - 1


def draw_next(rows: Sequence[Row], logits: Tensor) -> Tensor:
    """Adds a token to each member, drawn from its row's logits with its own random numbers. Returns the tokens."""
    members = [member for row in rows for member in row.members]
    owners = torch.tensor([index for index, row in enumerate(rows) for _ in row.members], device=logits.device)
    numbers = torch.from_numpy(np.concatenate([member.next_numbers(1) for member in members])).to(logits.device)
    drawn = draw(logits, numbers, any(member.seed is None for member in members), owners)
    for member, triple in zip(members, drawn.stacked().tolist(), strict=True):
        member.extend([triple])
    return drawn.token


def page_table(rows: Sequence[Row], height: int, width: int) -> np.ndarray:
    """[height, width]: each row's pages. All other entries name the scratch page."""
    table = np.zeros((height, width), np.int64)
    for line, row in zip(table, rows, strict=False):
        line[: len(row.pages)] = row.pages
    return table
