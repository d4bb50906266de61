"""The Llama family's decoder layer, in fewer operations than the model's own modules take, and with less kept.

At decoding size an operation costs more to launch than to do. The self-check holds the result to the model's own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import attention
from .linear import Forwards, Linear, merge
from .projection import Prepare, project

_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}

# A stage prepares an input, and gives it to groups of linear layers. Each group's outputs come back side by side.
Stage = Callable[..., Sequence[Tensor]]
MakeStage = Callable[[Prepare, list[list[Linear]]], Stage]


def is_llama(model: Any, linears: Mapping[nn.Module, Linear]) -> bool:
    """Whether its layers are the stock ones, with nothing added that `lean_forwards` would pass over."""

    def stock(module: nn.Module) -> bool:
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        if any(hooks) or "forward" in vars(module):
            return False
        known = type(module).__module__ in _FAMILIES or type(module).__name__ in ("SiLU", "SiLUActivation")
        return module in linears or (known and all(map(stock, module.children())))

    return type(model).__module__ in _FAMILIES and all(map(stock, model.model.layers))


def lean_forwards(model: Any, linears: Mapping[nn.Module, Linear], make_stage: MakeStage) -> Forwards:
    rotary = model.model.rotary_emb
    layers = {layer: _layer(layer, linears, make_stage) for layer in model.model.layers}
    return layers | {rotary: partial(_angles, rotary.forward)}


def sampling_stage(prepare: Prepare, groups: list[list[Linear]]) -> Stage:
    merged = merge([linear for group in groups for linear in group])
    sizes = [sum(len(linear.weight) for linear in group) for group in groups]
    if len(sizes) == 1:
        return lambda *inputs: (merged(prepare(*inputs)),)
    return lambda *inputs: merged(prepare(*inputs)).split_with_sizes(sizes, -1)


def training_stage(prepare: Prepare, groups: list[list[Linear]]) -> Stage:
    def stage(*inputs: Tensor) -> list[Tensor]:
        outs = iter(project(prepare, [linear for group in groups for linear in group], *inputs))
        return [torch.cat([next(outs) for _ in group], -1) if group[1:] else next(outs) for group in groups]

    return stage


def _angles(forward: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """[batch, tokens, 1, size]. The sines take the rotation's sign here, so that no layer has to apply it."""
    cos, sin = forward(*args, **kwargs)
    sin[..., : sin.shape[-1] // 2].neg_()
    return cos[:, :, None], sin[:, :, None]


def _layer(layer: Any, linears: Mapping[nn.Module, Linear], make_stage: MakeStage) -> Callable[..., Tensor]:
    def stage(prepare: Prepare, *groups: list[nn.Module]) -> Stage:
        return make_stage(prepare, [[linears[module] for module in group] for group in groups])

    own, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim
    norm = partial(_norm, layer.input_layernorm.variance_epsilon)
    before, between = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    qkv, out = stage(norm, [own.q_proj, own.k_proj], [own.v_proj]), stage(lambda x: x, [own.o_proj])
    gate_up, down = stage(norm, [mlp.gate_proj], [mlp.up_proj]), stage(_gated, [mlp.down_proj])
    heads = own.q_proj.out_features // size, own.k_proj.out_features // size
    head_norms = [own.q_norm.weight, own.k_norm.weight] if hasattr(own, "q_norm") else []

    def forward(x: Tensor, *, position_embeddings: Any, attention_mask: Any, attend: Any, **_: Any) -> Tensor:
        cos, sin = position_embeddings
        qk, v = (part.unflatten(-1, (-1, size)) for part in qkv(x, before))
        if head_norms:
            qk = torch.cat(list(map(norm, qk.split(heads, 2), head_norms)), 2)
        q, k = qk.roll(size // 2, -1).mul_(sin).addcmul_(qk, cos).transpose(1, 2).split_with_sizes(heads, 1)
        seen, _weights = attention(own, q, k, v.transpose(1, 2), attention_mask, attend=attend, scaling=own.scaling)
        x = x + out(seen.flatten(2))[0]
        return x + down(*gate_up(x, between))[0]

    return forward


def _norm(eps: float, x: Tensor, weight: Tensor) -> Tensor:
    return torch.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
