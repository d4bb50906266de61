"""Finds out how a model attends, and refuses the fast path to what a short numerical check could miss."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from .attention.cache import LayerShape
from .attention.interface import Rule
from .attention.packed import PackedAttention
from .attention.packing import pack, prompt_only
from .backend import Backend
from .network import Network


def attention_shapes(network: Network) -> dict[nn.Module, LayerShape]:
    """The shape of each attention module's keys and values. Raises `Unsupported` if the model cannot be packed."""
    model = network.base
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        raise Unsupported("its attention cannot be replaced")
    if others := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has layers of type {', '.join(sorted(others))}")
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise Unsupported("it has convolutions")
    if getattr(config, "attention_chunk_size", None):
        raise Unsupported("it attends in chunks")
    packed, shapes = pack([prompt_only([0, 0])]), {}
    attention = PackedAttention(packed, network.device)

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if layer in shapes:
            raise Unsupported("it attends more than once in a layer")
        shapes[layer] = LayerShape(k.shape[1], k.shape[-1], v.shape[-1])
        return attention(layer, q, k, v, rule)

    with torch.no_grad(), replace(network, backend=Backend()).training():
        network.packed_states(packed, attend)
    if len(shapes) < config.num_hidden_layers:
        raise Unsupported("some of its layers do not attend")
    return shapes
