"""How a token is picked. Each position of each completion has random numbers of its own."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .interface import Seed

_BLOCK = 128


class Drawn(NamedTuple):
    token: Tensor
    logprob: Tensor
    entropy: Tensor

    def stacked(self) -> Tensor:
        """[draws, 3] in float32, which holds any token's id exactly, so that one copy takes all to the host."""
        return torch.stack([self.token.float(), self.logprob, self.entropy], 1)


def random_numbers(seed: Seed, length: int) -> np.ndarray:
    """[length, 2] in (0, 1], or zeros for a greedy completion. A greater length begins with the same numbers."""
    if seed is None:
        return np.zeros((length, 2), np.float32)
    return 1 - np.random.default_rng(seed).random((length, 2), np.float32)


def draw(logits: Tensor, numbers: Tensor, any_greedy: bool, rows: Tensor | None = None) -> Drawn:
    """One token for each pair of `numbers`, from the row of `logits` that `rows` names; by default from the next.

    It inverts the cumulative distribution twice, for a block of the vocabulary and then within the block. That is
    quicker than one long cumulative sum, and float32 then resolves rare tokens too.
    """
    if rows is None:
        rows = torch.arange(len(logits), device=logits.device)
    probs = logits.softmax(-1)
    padding = -probs.shape[1] % _BLOCK
    blocks = (F.pad(probs, (0, padding)) if padding else probs).view(len(probs), -1, _BLOCK)
    block = _invert(blocks.sum(-1)[rows], numbers[:, :1])
    token = block * _BLOCK + _invert(blocks[rows, block], numbers[:, 1:])
    token.clamp_(max=probs.shape[1] - 1)  # a GPU's parallel sum can rise, by rounding, even over the padding
    if any_greedy:
        block = blocks.amax(-1).argmax(-1)[rows]
        token = torch.where(numbers[:, 0] == 0, block * _BLOCK + blocks[rows, block].argmax(-1), token)
    logprob = probs[rows, token].log()
    # The entropy is the log-sum-exp less the mean logit, and any token's logit less its log-prob gives the first.
    return Drawn(token, logprob, logits[rows, token] - probs.mul_(logits).nansum(-1)[rows] - logprob)


def _invert(weights: Tensor, share: Tensor) -> Tensor:
    """The first place where the running sum reaches `share` of the whole, which never has a weight of 0."""
    running = weights.cumsum(-1)
    return (running < share * running[:, -1:]).sum(-1)
