"""Attention over a pack in plain torch: a block of queries at a time, each against only the keys that it can see."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import Rule
from .packing import Pack


class _Block(NamedTuple):
    queries: slice
    keys: Tensor  # their places in the pack
    mask: Tensor  # [queries, keys]
    keep: bool  # whether its weights are kept for the backward pass


class PackedAttention:
    def __init__(self, pack: Pack, device: torch.device, keep: bool = False) -> None:
        """`keep` suits a caller whose backward pass follows each layer at once."""
        self.pack, self.device, self.keep = pack, device, keep
        self.plans: dict[int | None, list[_Block]] = {}  # by window

    def __call__(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.window not in self.plans:
            self.plans[rule.window] = list(self._plan(rule, q.dtype))
        q, k, v = (x.squeeze(0) for x in (q, k, v))
        return _Attend.apply(q, k.contiguous(), v.contiguous(), self.plans[rule.window], rule)[None]

    def _plan(self, rule: Rule, dtype: torch.dtype) -> Iterator[_Block]:
        positions, reach, known = self.pack.positions, self.pack.reach, self.pack.known
        # Small blocks skip more of what the mask hides. That pays the more, the slower the products are.
        size = 64 if dtype == torch.float32 else 128
        for start in range(known, len(reach), size):
            end = min(start + size, len(reach))
            seen, i = self.pack.visible(start, end), torch.arange(start, end)[:, None]
            hidden = (seen > i) | (reach[seen] <= i) | rule.hides(positions[i] - positions[seen])
            needed = ~hidden.all(0)
            spare = (0, -int(needed.sum()) % _step(int(needed.sum())))
            hidden = F.pad(hidden[:, needed], spare, value=True)
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
            keys = F.pad(seen[needed], spare).to(self.device)
            yield _Block(slice(start - known, end - known), keys, mask.to(self.device), self.keep and len(keys) <= 512)


def _step(keys: int) -> int:
    """What a block's keys are rounded to. oneDNN builds a kernel for each shape, so there are few."""
    return max(32, 2 ** (keys.bit_length() - 4))


class _Attend(torch.autograd.Function):
    """From q, k and v [heads, tokens, size] to [tokens, heads, size].

    The backward pass works long rows of weights out again, so what it needs grows with the tokens, not their square.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], rule: Rule) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.blocks, ctx.rule, ctx.kept = blocks, rule, []
        out = q.new_empty(q.shape[1], len(q), v.shape[-1])
        for block in blocks:
            query, key, value = _gather(q, k, v, block)
            weights = _weights(torch.bmm(query, key.mT), block, rule)
            ctx.kept.append(weights if block.keep and rule.cap is None else None)
            out.transpose(0, 1)[:, block.queries] = torch.bmm(weights, value).view(len(q), -1, v.shape[-1])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (q, k, v), rule = ctx.saved_tensors, ctx.rule
        of_q = torch.empty_like(q)
        of_k, of_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))  # a prompt's are sums of many blocks'
        for block, weights in zip(ctx.blocks, ctx.kept, strict=True):
            query, key, value = _gather(q, k, v, block)
            of_out = _stacked(grad.transpose(0, 1), block, len(k))
            if weights is None:
                weights = _weights(products := torch.bmm(query, key.mT), block, rule)
            of_weights = torch.bmm(of_out, value.mT).to(weights.dtype)  # autocast may have halved it
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            if rule.cap is not None:
                of_scores *= 1 - (products.float() * (rule.scale / rule.cap)).tanh().square()
            of_q[:, block.queries] = torch.bmm(of_scores, key).view(len(q), -1, q.shape[-1])
            of_k.index_add_(1, block.keys, torch.bmm(of_scores.mT, query).float())
            of_v.index_add_(1, block.keys, torch.bmm(weights.mT, of_out).float())
        return of_q.mul_(rule.scale), of_k.mul_(rule.scale), of_v, None, None


def _gather(q: Tensor, k: Tensor, v: Tensor, block: _Block) -> tuple[Tensor, Tensor, Tensor]:
    return _stacked(q, block, len(k)), k.index_select(1, block.keys), v.index_select(1, block.keys)


def _stacked(x: Tensor, block: _Block, key_heads: int) -> Tensor:
    """[key heads, repeats × queries, size]: query heads that share a key head are stacked, so keys are not repeated."""
    return x[:, block.queries].contiguous().view(key_heads, -1, x.shape[-1])


def _weights(products: Tensor, block: _Block, rule: Rule) -> Tensor:
    return rule.weights(products.view(-1, *block.mask.shape), block.mask).view(products.shape)
