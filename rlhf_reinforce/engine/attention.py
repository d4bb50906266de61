"""Replaces a model's attention, and nothing else, through transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "rlhf_reinforce"


class Unsupported(Exception):
    """The model does something that the fast path does not."""


class Rule(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None
    cap: float | None

    def weights(self, products: Tensor, mask: Tensor) -> Tensor:
        """From the products of queries and keys, and a mask of 0 and −∞."""
        if self.cap is None:
            scores = torch.add(mask, products, alpha=self.scale)
        else:
            scores = self.cap * (products * (self.scale / self.cap)).tanh() + mask
        return scores.softmax(-1, scores.dtype)  # without a dtype, CUDA's autocast would give float32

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
