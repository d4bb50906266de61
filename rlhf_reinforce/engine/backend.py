"""How the engine runs a model. One `Backend` is chosen at start-up, and nothing else decides a route."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from .attention.interface import Attend
from .attention.packed import PackedAttention
from .attention.packing import Pack
from .model.fused import Prepack
from .model.head import Compile
from .model.linear import Product
from .model.patching import Forwards
from .sampling.interface import Sample


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@dataclass(frozen=True)
class Backend:
    """The defaults are plain torch, which runs on any device."""

    # Attention. Without it, the model takes the general path: padded batches through its own attention.
    attention: Callable[[Pack, torch.device], Attend] | None = PackedAttention
    shares_prefixes: bool = True  # whether a prompt that spans several passes is computed once
    pads: bool = True  # whether `generate`, or an unpacked classifier, may batch sequences of different lengths

    # A decoder layer runs its own modules, unless one of these two is set.
    lean_layers: bool = False
    compiled_layers: Callable[[list[nn.Module]], Forwards] | None = None

    # Linear layers and the head.
    product: Product = F.linear
    prepack: Prepack | None = None  # with it, the sampler works on a copy of the weights
    compile_head: Compile = _uncompiled

    # Decoding: makes the sampler for a policy. A classifier has none.
    sampler: Callable[[Any], Sample] | None = None

    # Sizes that suit the device.
    pass_tokens: int = 2048  # a larger pass takes much more memory for a little more speed
    token_multiple: int = 1  # a pass's tokens are rounded up to this
    chunk_logits: int = 2**24  # how many logits the head holds at once
    page_size: int = 32  # in tokens
    max_rows: int = 256  # completions that are decoded together
    max_cache_bytes: int | None = None  # beside the limit that free memory sets

    description: str = "fast"  # in words, for the user
