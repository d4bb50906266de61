"""Replaces a model's attention, and nothing else, through transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from .packing import Pack

IMPLEMENTATION = "rlhf_reinforce"
_BLOCK = 128  # queries per product: small enough to skip most of what the mask hides
_RECOMPUTE_ABOVE = 2048  # keys; beyond this, the attention weights are not kept for the backward pass


class Unsupported(Exception):
    """The model does something that the fast path does not."""


class Rule(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None
    cap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else self.cap * (scores / self.cap).tanh()

    def hides(self, distance: Tensor) -> Tensor:
        """Whether a key that lies `distance` positions before its query is out of sight."""
        return distance < 0 if self.window is None else (distance < 0) | (distance >= self.window)


# Called with the layer, q [batch, heads, tokens, size], k, v and the rule; returns [batch, tokens, heads, size].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Rule], Tensor]


@dataclass(frozen=True)
class _Window:
    """Stands in for the mask. Not every model tells attention its window, but all tell the mask's builder."""

    size: int | None

    def __getitem__(self, _: Any) -> "_Window":  # Gemma 4 slices its masks
        return self


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window | None:
    if use_vmap:
        raise Unsupported("it adds to the causal mask")
    return None if local_size is None else _Window(local_size)


def attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    *,
    attend: Attend | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise Unsupported("it passes no arguments on to its attention")
    if isinstance(attention_mask, Tensor) or more.get("s_aux") is not None or more.get("position_bias") is not None:
        raise Unsupported("its attention has biases or sinks")
    window = attention_mask and attention_mask.size
    rule = Rule(more.get("scaling") or q.shape[-1] ** -0.5, window, more.get("softcap"))
    if q.dtype != v.dtype or k.dtype != v.dtype:  # under autocast, rotary embeddings leave q and k in float32
        q, k = q.to(v.dtype), k.to(v.dtype)
    return attend(module, q, k, v, rule), None


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


class PackedAttention:
    """Attention over a pack, a block of queries at a time, each against only the keys that it can see."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.pack, self.device = pack, device
        self.plans: dict[int | None, tuple[Tensor, list[Tensor]]] = {}  # by window

    def __call__(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.window not in self.plans:
            self.plans[rule.window] = self._plan(rule, q.dtype)
        keys, masks = self.plans[rule.window]
        # [tokens, heads, size] is how they lie in memory, and whole rows gather fastest.
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        sizes = [mask.shape[-1] for mask in masks]
        if max(sizes) > _RECOMPUTE_ABOVE and torch.is_grad_enabled():
            return checkpoint(_attend_blocks, q, k, v, keys, masks, rule, use_reentrant=False)[None]
        return _attend_blocks(q, k, v, keys, masks, rule)[None]

    def _plan(self, rule: Rule, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        positions, reach, keys, masks = self.pack.positions, self.pack.reach, [], []
        for queries in torch.arange(len(reach)).split(_BLOCK):
            seen = self.pack.visible(int(queries[0]), int(queries[-1]) + 1)
            i = queries[:, None]
            hidden = (seen > i) | (reach[seen] <= i) | rule.hides(positions[i] - positions[seen])
            needed = ~hidden.all(0)
            spare = (0, -int(needed.sum()) % 32)  # few distinct shapes, since oneDNN builds a kernel for each
            keys.append(nn.functional.pad(seen[needed], spare))
            hidden = nn.functional.pad(hidden[:, needed], spare, value=True)
            masks.append(torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf).to(self.device))
        return torch.cat(keys).to(self.device), masks


def _attend_blocks(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, masks: list[Tensor], rule: Rule) -> Tensor:
    sizes = [mask.shape[-1] for mask in masks]
    heads, outs = k.shape[1], []
    seen = (x.index_select(0, keys).split(sizes) for x in (k, v))
    for query, key, value, mask in zip((q * rule.scale).split(_BLOCK), *seen, masks, strict=True):
        # Query heads that share a key head are stacked, so keys are not repeated: [key heads, repeats × block, size]
        query = query.transpose(0, 1).reshape(heads, -1, q.shape[-1])
        scores = rule.capped(torch.bmm(query, key.transpose(0, 1).contiguous().mT))
        weights = (scores.view(-1, *mask.shape) + mask).softmax(-1).view(scores.shape)
        out = torch.bmm(weights, value.transpose(0, 1).contiguous())
        outs.append(out.view(-1, len(mask), v.shape[-1]).transpose(0, 1))
    return torch.cat(outs)
