"""Replaces a model's attention, and nothing else, through transformers' attention interface.

Scores and their softmax are float32. Qwen2's query and key biases make scores of a thousand and more, and bfloat16
would round those to multiples of 8. A model that does not use the interface, such as BLOOM, keeps its own attention.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from ...errors import Unsupported

# The names under which transformers knows the two implementations below.
DELEGATED, FLOAT32_EAGER = "rlhf_reinforce", "rlhf_reinforce_eager"


class Rule(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None
    cap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        """Applies the soft cap, if there is one, to scores that are already scaled."""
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


def _window_for_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window | None:
    if use_vmap:
        raise Unsupported("it adds to the causal mask")
    return None if local_size is None else _Window(local_size)


def delegated_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    *,
    attend: Attend | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """Hands the work to `attend`, which the engine passes to the model's forward pass as a keyword."""
    if attend is None:
        raise Unsupported("it passes no arguments on to its attention")
    if isinstance(attention_mask, Tensor) or more.get("s_aux") is not None or more.get("position_bias") is not None:
        raise Unsupported("its attention has biases or sinks")
    window = attention_mask and attention_mask.size
    rule = Rule(more.get("scaling") or q.shape[-1] ** -0.5, window, more.get("softcap"))
    if q.dtype != v.dtype or k.dtype != v.dtype:  # under autocast, rotary embeddings leave q and k in float32
        q, k = q.to(v.dtype), k.to(v.dtype)
    return attend(module, q, k, v, rule), None


def _float32_eager_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **more: Any
) -> tuple[Tensor, None]:
    """The model's own eager attention, given float32."""
    with torch.autocast(q.device.type, enabled=False):
        out, _ = _own_eager_attention(module)(module, q.float(), k.float(), v.float(), *args, **more)
    return out.to(v.dtype), None


def _own_eager_attention(module: nn.Module) -> Any:
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def padded_implementation(model: Any) -> str:
    """The implementation for ordinary padded batches. The model's own stays if it scores in float32, as SDPA does."""
    own = model.config._attn_implementation
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)  # SDPA would drop the cap
    if own != "eager" and not capped:
        return own
    layers = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    return FLOAT32_EAGER if layers and all(map(_own_eager_attention, layers)) else "eager"


AttentionInterface.register(DELEGATED, delegated_attention)
AttentionMaskInterface.register(DELEGATED, _window_for_mask)
AttentionInterface.register(FLOAT32_EAGER, _float32_eager_attention)
AttentionMaskInterface.register(FLOAT32_EAGER, eager_mask)
