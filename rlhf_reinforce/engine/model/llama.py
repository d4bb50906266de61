"""The lean layer: the Llama family's decoder layer, in fewer operations than its own modules take, and with less kept.

At decoding size an operation costs more to launch than to do. The self-check holds the result to the model's own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..attention.interface import delegated_attention
from .fused import Fused, Siblings
from .linear import Linear
from .patching import Forwards
from .projection import Prepare, project

_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}

# A projection prepares an input, and gives it to sibling linear layers, which are listed in parts, such as [q, k] and
# [v]. It returns one tensor for each part, with that part's outputs side by side.
Projection = Callable[..., Sequence[Tensor]]
MakeProjection = Callable[[Prepare, list[list[Linear]]], Projection]


def is_stock_llama(model: Any, linears: Mapping[nn.Module, Linear], dtype: torch.dtype) -> bool:
    """Whether its layers are the stock ones, with nothing added that `lean_forwards` would pass over."""

    def stock(module: nn.Module) -> bool:
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        if any(hooks) or "forward" in vars(module):
            return False
        if module in linears:
            return linears[module].dtype == dtype
        known = type(module).__module__ in _FAMILIES or type(module).__name__ in ("SiLU", "SiLUActivation")
        return known and all(map(stock, module.children()))

    return type(model).__module__ in _FAMILIES and all(map(stock, model.base_model.layers))


def lean_forwards(model: Any, linears: Mapping[nn.Module, Linear], make_projection: MakeProjection) -> Forwards:
    rotary = model.base_model.rotary_emb
    layers = {layer: _lean_layer(layer, linears, make_projection) for layer in model.base_model.layers}
    return layers | {rotary: partial(_signed_angles, rotary.forward)}


def sampling_projection(fused: Mapping[Siblings, Fused], prepare: Prepare, parts: list[list[Linear]]) -> Projection:
    product = fused[tuple(linear.module for part in parts for linear in part)]
    sizes = [sum(len(linear.weight) for linear in part) for part in parts]
    if len(sizes) == 1:
        return lambda *inputs: (product(prepare(*inputs)),)
    return lambda *inputs: product(prepare(*inputs)).split_with_sizes(sizes, -1)


def training_projection(prepare: Prepare, parts: list[list[Linear]]) -> Projection:
    def projection(*inputs: Tensor) -> list[Tensor]:
        outputs = iter(project(prepare, [linear for part in parts for linear in part], *inputs))
        return [torch.cat([next(outputs) for _ in part], -1) if len(part) > 1 else next(outputs) for part in parts]

    return projection


def _signed_angles(forward: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """[batch, tokens, 1, size]. The sines take the rotation's sign here, so that no layer has to apply it."""
    cos, sin = forward(*args, **kwargs)
    sin[..., : sin.shape[-1] // 2].neg_()
    return cos[:, :, None], sin[:, :, None]


def _lean_layer(layer: Any, linears: Mapping[nn.Module, Linear], make: MakeProjection) -> Callable[..., Tensor]:
    def projection(prepare: Prepare, *parts: list[nn.Module]) -> Projection:
        return make(prepare, [[linears[module] for module in part] for part in parts])

    attention, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim
    norm = partial(_norm, layer.input_layernorm.variance_epsilon)
    qkv = projection(norm, [attention.q_proj, attention.k_proj], [attention.v_proj])
    out = projection(lambda x: x, [attention.o_proj])
    gate_up, down = projection(norm, [mlp.gate_proj], [mlp.up_proj]), projection(_gated, [mlp.down_proj])
    first_norm, second_norm = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    head_norms = [attention.q_norm.weight, attention.k_norm.weight] if hasattr(attention, "q_norm") else []
    heads = attention.q_proj.out_features // size, attention.k_proj.out_features // size

    def forward(x: Tensor, *, position_embeddings: Any, attention_mask: Any, attend: Any, **_: Any) -> Tensor:
        cos, sin = position_embeddings
        qk, v = (part.unflatten(-1, (-1, size)) for part in qkv(x, first_norm))  # [batch, tokens, heads, size]
        if head_norms:
            qk = torch.cat(list(map(norm, qk.split(heads, 2), head_norms)), 2)
        rotated = qk.roll(size // 2, -1).mul_(sin).addcmul_(qk, cos)
        q, k = rotated.transpose(1, 2).split_with_sizes(heads, 1)
        attended, _weights = delegated_attention(
            attention, q, k, v.transpose(1, 2), attention_mask, attend=attend, scaling=attention.scaling
        )
        x = x + out(attended.flatten(2))[0]
        return x + down(*gate_up(x, second_norm))[0]

    return forward


def _norm(eps: float, x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
