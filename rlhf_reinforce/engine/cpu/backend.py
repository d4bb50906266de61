"""The products and sizes that suit a CPU."""

from functools import partial

import torch
from torch.nn import functional as F

from ..attention.packed import PackedAttention
from ..backend import Backend
from ..model.fused import plain_prepack
from ..model.memory import device_memory
from ..model.precision import has_bfloat16
from . import products

_CPU = torch.device("cpu")


def cpu_backend(dtype: torch.dtype, model_bytes: int) -> Backend:
    capability = torch.backends.cpu.get_cpu_capability()
    native = dtype == torch.float32 or has_bfloat16(_CPU)
    onednn = capability in ("AVX2", "AVX512") and native and products.works(dtype)
    # By the total memory and not by what is free, so that a resumed run decides alike, and rounds alike.
    copies = 4 * model_bytes <= device_memory(_CPU).total
    return Backend(
        attention=partial(PackedAttention, block_size=128),
        product=products.product if onednn and dtype == torch.float32 and capability == "AVX512" else F.linear,
        prepack=(products.prepack if onednn else plain_prepack) if copies else None,
        pass_tokens=896,
        token_multiple=64,  # at other counts oneDNN loses a third of its speed
        chunk_logits=15 * 2**21 // dtype.itemsize,  # glibc takes blocks of 32 MiB fresh from the system each time
        max_cache_bytes=max(2**30, 2 * model_bytes),  # a larger cache would take longer to read than the weights do
    )
