"""What the processor is good at, and how much fits on it."""

import ctypes
import math
import os
import platform
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.backends import quantized
from torch.nn import functional as F

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# On AMD processors MKL stops at AVX2. Up to there it is as fast as oneDNN, and on large or transposed matrices faster.
_BEATS_BLAS = _ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
_onednn: Any = torch.ops.mkldnn._linear_pointwise.default if _ONEDNN else None


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _ONEDNN and torch.cpu._is_avx512_bf16_supported()


def pick_dtype(setting: str, device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    if setting != "auto":
        return getattr(torch, setting)
    # On CPU, weights stored in float32 stay so: such models (GPT-2) can have logits too large for bfloat16.
    halved = device.type != "cpu" or stored in (torch.bfloat16, torch.float16)
    return torch.bfloat16 if halved and has_bfloat16(device) else torch.float32


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":  # torch's allocator hands out again what it holds unused
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    memory = psutil.virtual_memory()
    # When memory is short, what `keep_freed_memory` holds may decide something.
    trimmed = _GLIBC and memory.available < memory.total // 2 and _GLIBC.malloc_trim(0)
    return (psutil.virtual_memory() if trimmed else memory).available


def keep_freed_memory() -> None:
    """Left alone, glibc hands each pass's memory back, and faulting it in again takes a fifth of an update."""
    if _GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)
        _GLIBC.mallopt(mmap_threshold, 2**25)  # the most that it would reach unaided


def keep_few_kernels() -> None:
    """oneDNN would keep 1,024, at half a megabyte each, though one is built in well under a millisecond."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's in front of it
        os.environ.setdefault(name, "64")  # read when the first is built


def best_batch_tokens(device: torch.device) -> int:
    """The size beyond which a pass takes much more memory for a little more speed."""
    return 16384 if device.type == "cuda" else 896


def gpu_chunk_logits(device: torch.device) -> int:
    """How many logits to hold at once. Each takes about 16 bytes on its way through the head."""
    return min(2**27, torch.cuda.get_device_properties(device).total_memory // 256)


def _uses_onednn(weight: Tensor) -> bool:
    suits = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16(weight.device))
    return _ONEDNN and weight.is_cpu and suits


def prepack(weight: Tensor) -> Tensor:
    """`weight` [out, in] in the layout that `product` multiplies fastest."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32) if _uses_onednn(weight) else weight


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`F.linear` with a weight that never changes, for use without gradients.

    Most checkpoints hold 16 bits a weight. In float32 those can be read at half the size and give the same products.
    """
    halvable = weight.dtype == torch.float32 and _uses_onednn(weight) and quantized.engine in ("x86", "fbgemm")
    if halvable and all(torch.dist(part, part.half()) <= 2**-25 * part.norm() for part in weight.split(1024)):
        halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x.float(), halved)
    packed = prepack(weight)
    return lambda x: product(x.to(weight.dtype), packed, bias)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that beats the BLAS that torch would call."""
    if weight.is_mkldnn:
        return _onednn(x, weight, bias, "none", [], "")
    if _BEATS_BLAS and weight.is_cpu and weight.dtype == torch.float32 and x.numel():
        return _Product.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            product(grad, weight.T) if needs[0] else None,
            product(rows.T, x.reshape(len(rows), -1).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """On CPU, `torch.exp` goes through MKL, which on AMD processors takes four times as long as `exp2`."""
    return torch.mul(x, 1 / math.log(2), out=out).exp2_()
