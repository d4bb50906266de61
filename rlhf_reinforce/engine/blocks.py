"""Attention over a pack in plain torch: a block of queries at a time, each against only the keys that it can see."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import Rule
from .packing import Pack


class _Batch(NamedTuple):
    """Blocks of one shape, which go through each product together."""

    queries: list[slice]
    keys: Tensor  # [blocks × keys]: their places in the pack
    mask: Tensor  # [blocks, 1, queries, keys]
    keep: bool  # whether its weights are kept for the backward pass


class PackedAttention:
    def __init__(self, pack: Pack, device: torch.device, keep: bool = False) -> None:
        """`keep` suits a caller whose backward pass follows each layer at once."""
        self.pack, self.device, self.keep = pack, device, keep
        self.plans: dict[int | None, list[_Batch]] = {}  # by window

    def __call__(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.window not in self.plans:
            self.plans[rule.window] = list(self._plan(rule, q.dtype))
        q, k, v = (x.squeeze(0) for x in (q, k, v))
        return _Attend.apply(q, k.contiguous(), v.contiguous(), self.plans[rule.window], rule)[None]

    def _plan(self, rule: Rule, dtype: torch.dtype) -> Iterator[_Batch]:
        # Small blocks skip more of what the mask hides. That pays the more, the slower the products are.
        size = 64 if dtype == torch.float32 else 128
        # The BLAS gives each thread whole matrices, so an odd count of key heads would leave one waiting.
        together = 2 if dtype == torch.float32 and self.device.type == "cpu" else 1
        blocks = sorted(self._blocks(rule, size), key=lambda block: block[2].shape)
        for _, members in groupby(blocks, lambda block: len(block[2])):
            while batch := list(islice(members, together)):
                queries, keys, hidden = zip(*batch, strict=True)
                count = len(keys[-1]) + -len(keys[-1]) % _step(len(keys[-1]))
                places = torch.cat([F.pad(own, (0, count - len(own))) for own in keys])
                unseen = torch.stack([F.pad(own, (0, count - own.shape[1]), value=True) for own in hidden])[:, None]
                mask = torch.zeros(unseen.shape, dtype=dtype).masked_fill_(unseen, -torch.inf)
                yield _Batch(list(queries), places.to(self.device), mask.to(self.device), self.keep and count <= 512)

    def _blocks(self, rule: Rule, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each one's queries, the keys that any of them sees, and which pairs of the two are hidden."""
        positions, reach, known = self.pack.positions, self.pack.reach, self.pack.known
        for start in range(known, len(reach), size):
            end = min(start + size, len(reach))
            seen, i = self.pack.visible(start, end), torch.arange(start, end)[:, None]
            hidden = (seen > i) | (reach[seen] <= i) | rule.hides(positions[i] - positions[seen])
            needed = ~hidden.all(0)
            yield slice(start - known, end - known), seen[needed], hidden[:, needed]


def _step(keys: int) -> int:
    """What a block's keys are rounded to. oneDNN builds a kernel for each shape, so there are few."""
    return max(32, 2 ** (keys.bit_length() - 4))


class _Attend(torch.autograd.Function):
    """From q, k and v [heads, tokens, size] to [tokens, heads, size].

    The backward pass works long rows of weights out again, so what it needs grows with the tokens, not their square.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, batches: list[_Batch], rule: Rule) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.batches, ctx.rule, ctx.kept = batches, rule, []
        out = q.new_empty(q.shape[1], len(q), v.shape[-1])
        for batch in batches:
            query, key, value = _gather(q, k, v, batch)
            weights = _weights(torch.bmm(query, key.mT), batch, rule)
            ctx.kept.append(weights if batch.keep and rule.cap is None else None)
            _unstack(torch.bmm(weights, value), out.transpose(0, 1), batch)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (q, k, v), rule = ctx.saved_tensors, ctx.rule
        of_q = torch.empty_like(q)
        of_k, of_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))  # a prompt's are sums of many batches'
        for batch, weights in zip(ctx.batches, ctx.kept, strict=True):
            query, key, value = _gather(q, k, v, batch)
            of_out = _stacked(grad.transpose(0, 1), batch, len(k))
            if weights is None:
                weights = _weights(products := torch.bmm(query, key.mT), batch, rule)
            of_weights = torch.bmm(of_out, value.mT).to(weights.dtype)  # autocast may have halved it
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            if rule.cap is not None:
                of_scores *= 1 - (products.float() * (rule.scale / rule.cap)).tanh().square()
            _unstack(torch.bmm(of_scores, key), of_q, batch)
            of_k.index_add_(1, batch.keys, torch.bmm(of_scores.mT, query).view(len(k), -1, k.shape[-1]).float())
            of_v.index_add_(1, batch.keys, torch.bmm(weights.mT, of_out).view(len(v), -1, v.shape[-1]).float())
        return of_q.mul_(rule.scale), of_k.mul_(rule.scale), of_v, None, None


def _gather(q: Tensor, k: Tensor, v: Tensor, batch: _Batch) -> list[Tensor]:
    count = len(k) * len(batch.queries)
    return [_stacked(q, batch, len(k)), *(x.index_select(1, batch.keys).view(count, -1, x.shape[-1]) for x in (k, v))]


def _stacked(x: Tensor, batch: _Batch, key_heads: int) -> Tensor:
    """[key heads × blocks, repeats × queries, size]: a key head's query heads are stacked, so no key is repeated."""
    stacked = x.new_empty(key_heads * len(batch.queries), len(x) // key_heads * batch.mask.shape[2], x.shape[-1])
    for own, part in _pairs(stacked, x, batch):
        own.copy_(part)
    return stacked


def _unstack(stacked: Tensor, x: Tensor, batch: _Batch) -> None:
    for own, part in _pairs(stacked, x, batch):
        part.copy_(own)


def _pairs(stacked: Tensor, x: Tensor, batch: _Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Each block's views [key heads, repeats, queries, size] of the stack and of x [heads, tokens, size]."""
    blocks, _, queries, _ = batch.mask.shape
    own = stacked.view(len(stacked) // blocks, blocks, -1, queries, x.shape[-1]).unbind(1)
    return ((view, x[:, part].view_as(view)) for view, part in zip(own, batch.queries, strict=True))


def _weights(products: Tensor, batch: _Batch, rule: Rule) -> Tensor:
    blocks, _, queries, keys = batch.mask.shape
    return rule.weights(products.view(len(products) // blocks, blocks, -1, queries, keys), batch.mask).view_as(products)
