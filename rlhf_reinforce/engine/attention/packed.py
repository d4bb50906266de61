"""Attention over a pack in plain torch: a block of queries at a time, each against only the keys that it can see.

Nothing is kept for a pair of tokens, so memory grows with the tokens and not with their square.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .interface import Rule
from .packing import Pack


class _Block(NamedTuple):
    queries: slice
    keys: list[slice]  # those that all its queries see, then those that only some see, and then padding
    seen_by_all: int
    mask: Tensor  # [queries, keys that only some see], 0 or −∞


class PackedAttention:
    def __init__(self, pack: Pack, device: torch.device, block_size: int = 256) -> None:
        self.pack, self.device, self.block_size = pack, device, block_size
        self._blocks: dict[int | None, list[_Block]] = {}  # by window

    def __call__(self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.window not in self._blocks:
            starts = range(self.pack.cached, len(self.pack.tokens), self.block_size)
            self._blocks[rule.window] = [self._block(start, rule) for start in starts]
        return _BlockAttention.apply(q.squeeze(0), k.squeeze(0), v.squeeze(0), self._blocks[rule.window], rule)[None]

    def _block(self, start: int, rule: Rule) -> _Block:
        pack, end = self.pack, min(start + self.block_size, len(self.pack.tokens))
        keys, queries = pack.visible(start, end), torch.arange(start, end)[:, None]
        hidden = (keys > queries) | (pack.reach[keys] <= queries)
        if rule.window is not None:
            hidden |= rule.hides(pack.positions[queries] - pack.positions[keys])
        seen_by_all = ~hidden.any(0)
        seen_by_some = ~seen_by_all & ~hidden.all(0)
        # Hidden keys round the count up, because CPUs and GPUs build or pick a kernel for each shape.
        count = int(seen_by_all.sum() + seen_by_some.sum())
        padding = min(-count % max(64, 2 ** (count.bit_length() - 4)), len(pack.tokens))
        order = torch.cat([keys[seen_by_all], keys[seen_by_some], torch.arange(padding)])
        mask = torch.where(hidden[:, seen_by_some], -torch.inf, 0.0).to(self.device)
        return _Block(slice(start - pack.cached, end - pack.cached), _as_slices(order), int(seen_by_all.sum()), mask)


def _as_slices(places: Tensor) -> list[slice]:
    breaks = ((places.diff() != 1).nonzero()[:, 0] + 1).tolist()
    return [slice(int(places[start]), int(places[end - 1]) + 1) for start, end in pairwise([0, *breaks, len(places)])]


class _BlockAttention(torch.autograd.Function):
    """From q, k and v [heads, tokens, size] to [tokens, heads, size]. The backward pass computes the weights again.

    As in flash attention, scores and their softmax are float32, and the other products are in the inputs' dtype.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], rule: Rule) -> Tensor:
        k, v = k.contiguous(), v.contiguous()
        ctx.save_for_backward(q, k, v)
        ctx.blocks, ctx.rule = blocks, rule
        out, scaled_k = q.new_empty(q.shape[1], len(q), v.shape[-1]), k.float() * rule.scale
        with torch.autocast(q.device.type, enabled=False):
            for block in blocks:
                scores = _scores(_queries(q, block, len(k)), _keys(scaled_k, block), block, rule)
                found = torch.bmm(scores.softmax(-1).to(v.dtype), _keys(v, block))
                out[block.queries] = found.view(len(q), -1, v.shape[-1]).transpose(0, 1)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (q, k, v), rule = ctx.saved_tensors, ctx.rule
        grad_q, scaled_k = torch.empty_like(q), k.float() * rule.scale
        # A prompt's keys and values collect the gradients of many blocks, so those are summed in float32.
        grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        with torch.autocast(q.device.type, enabled=False):
            for block in ctx.blocks:
                query, grad_out = _queries(q, block, len(k)), _queries(grad.transpose(0, 1), block, len(k))
                scores = _scores(query, _keys(scaled_k, block), block, rule)
                weights = scores.softmax(-1)
                # Through the softmax: w · (g − Σ w · g), where g is the gradient of the weights w.
                grad_scores = torch.bmm(grad_out, _keys(v, block).mT).float().mul_(weights)
                grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
                if rule.cap is not None:  # the clamp keeps a masked score's factor finite
                    grad_scores *= 1 - (scores / rule.cap).clamp_min(-1).square()
                grad_scores = grad_scores.to(q.dtype)
                grad_q[:, block.queries] = torch.bmm(grad_scores, _keys(k, block)).view(len(q), -1, q.shape[-1])
                _add_to_keys(grad_k, torch.bmm(grad_scores.mT, query), block)
                _add_to_keys(grad_v, torch.bmm(weights.to(v.dtype).mT, grad_out), block)
        return grad_q.mul_(rule.scale), grad_k.mul_(rule.scale), grad_v, None, None


def _queries(x: Tensor, block: _Block, key_heads: int) -> Tensor:
    """[key heads, repeats × queries, size]: the query heads of a key head are stacked, so no key is repeated."""
    return x[:, block.queries].reshape(key_heads, -1, x.shape[-1])


def _keys(x: Tensor, block: _Block) -> Tensor:
    return torch.cat([x[:, part] for part in block.keys], 1)


def _add_to_keys(total: Tensor, grad: Tensor, block: _Block) -> None:
    sizes = [part.stop - part.start for part in block.keys]
    for part, own in zip(block.keys, grad.float().split(sizes, 1), strict=True):
        total[:, part].add_(own)


def _scores(query: Tensor, scaled_keys: Tensor, block: _Block, rule: Rule) -> Tensor:
    """[key heads, repeats × queries, keys] in float32, and −∞ where the key is hidden."""
    scores = rule.capped(torch.bmm(query.float(), scaled_keys.mT))
    start, end = block.seen_by_all, block.seen_by_all + block.mask.shape[1]
    scores.view(-1, len(block.mask), scores.shape[-1])[..., start:end].add_(block.mask)
    scores[..., end:].fill_(-torch.inf)
    return scores
