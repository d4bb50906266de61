"""The Llama family's decoder layer for sampling, in a third of the operations that the model's own modules take.

At decoding size an operation costs more to launch than to do. The self-check holds the result to the model's own.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import attention
from .linear import Forwards, Linear, merge

_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


def is_llama(model: Any, linears: Mapping[nn.Module, Linear]) -> bool:
    """Whether its layers are the stock ones, with nothing added that `lean_forwards` would pass over."""

    def stock(module: nn.Module) -> bool:
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return False
        known = type(module).__module__ in _FAMILIES or type(module).__name__ in ("SiLU", "SiLUActivation")
        return module in linears or (known and all(map(stock, module.children())))

    return type(model).__module__ in _FAMILIES and all(map(stock, model.model.layers))


def lean_forwards(model: Any, linears: Mapping[nn.Module, Linear]) -> Forwards:
    rotary = model.model.rotary_emb
    return {layer: _layer(layer, linears) for layer in model.model.layers} | {rotary: partial(_angles, rotary.forward)}


def _angles(forward: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """[batch, tokens, 1, size]. The sines take the rotation's sign here, so that no layer has to apply it."""
    cos, sin = forward(*args, **kwargs)
    sin[..., : sin.shape[-1] // 2].neg_()
    return cos[:, :, None], sin[:, :, None]


def _layer(layer: Any, linears: Mapping[nn.Module, Linear]) -> Callable[..., Tensor]:
    own, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim
    groups = (own.q_proj, own.k_proj, own.v_proj), (own.o_proj,), (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)
    qkv, out, gate_up, down = (merge([linears[module] for module in group]) for group in groups)
    before, between = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
    heads = own.q_proj.out_features // size, own.k_proj.out_features // size
    head_norms = [_norm(norm) for norm in (own.q_norm, own.k_norm)] if hasattr(own, "q_norm") else []

    def forward(x: Tensor, *, position_embeddings: Any, attention_mask: Any, attend: Any, **_: Any) -> Tensor:
        cos, sin = position_embeddings
        qk, v = qkv(before(x)).view(*x.shape[:2], -1, size).split_with_sizes((sum(heads), heads[1]), 2)
        if head_norms:
            qk = torch.cat([norm(part) for norm, part in zip(head_norms, qk.split(heads, 2), strict=True)], 2)
        q, k = qk.roll(size // 2, -1).mul_(sin).addcmul_(qk, cos).transpose(1, 2).split_with_sizes(heads, 1)
        seen, _weights = attention(own, q, k, v.transpose(1, 2), attention_mask, attend=attend, scaling=own.scaling)
        x = x + out(seen.flatten(2))
        gate, up = gate_up(between(x)).chunk(2, -1)
        return x.add_(down(F.silu(gate).mul_(up)))

    return forward


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, eps = module.weight, module.variance_epsilon
    return lambda x: torch.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
