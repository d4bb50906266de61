"""A step's groups as tensors, [N completions, T tokens]."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ..config import Config
from ..engine.attention.packing import TokenGroup
from ..estimators import Episodes, reward_to_go
from ..rollouts import Group


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Group]
    tokens: Tensor
    real: Tensor  # False on padding
    sampled: Tensor  # the sampler's log-probs
    episodes: Episodes

    @classmethod
    def of(cls, groups: Sequence[Group], config: Config) -> "Batch":
        completions = [completion for group in groups for completion in group.completions]
        scores = [score for group in groups for score in group.scores]
        size, lengths = len(groups[0].completions), torch.tensor([len(c.ids) for c in completions])
        width = int(lengths.max())
        real = torch.arange(width) < lengths[:, None]
        kept = torch.tensor([c.finished or not config.mask_truncated_completions for c in completions])
        greedy = _padded([(g.greedy and g.greedy.tokens) or [0.0] for g in groups], np.float64)
        episodes = Episodes(
            rewards=_padded([score.tokens or [] for score in scores], np.float64, width),
            mask=real & kept[:, None],
            scored=torch.tensor([score.tokens is not None for score in scores]),
            group_size=size,
            greedy=reward_to_go(greedy, config.gamma)[:, 0].repeat_interleave(size),
        )
        tokens, sampled = _padded([c.ids for c in completions], np.int64), [c.logprobs for c in completions]
        return cls(groups, tokens, real, _padded(sampled, np.float32), episodes)

    def by_group(self, rows: Sequence[int]) -> list[list[int]]:
        return [list(members) for _, members in groupby(rows, lambda row: row // self.episodes.group_size)]

    def token_group(self, rows: Sequence[int]) -> TokenGroup:
        """`rows` are of one group."""
        size = self.episodes.group_size
        group = self.groups[rows[0] // size]
        return TokenGroup(group.prompt.ids, [group.completions[row % size].ids for row in rows])


def _padded(rows: Sequence[Sequence[float]], dtype: type, width: int | None = None) -> Tensor:
    out: np.ndarray = np.zeros((len(rows), width or max(map(len, rows))), dtype)
    for target, row in zip(out, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(out)
