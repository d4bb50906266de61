"""What the processor is good at, and how much fits on it."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and ONEDNN and torch.cpu._is_avx512_bf16_supported()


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


def cache_memory(device: torch.device, model_bytes: int) -> int:
    """What the KV cache may take. On CPU, a larger one would take longer to read than the weights do."""
    half = free_memory(device) // 2
    return min(half, _modest(model_bytes)) if device.type == "cpu" else half


def trace_memory(model_bytes: int) -> int:
    """It decides how a step rounds, so it must not depend on what is free: a resumed run has to decide alike."""
    return min(psutil.virtual_memory().total // 16, _modest(model_bytes))


def _modest(model_bytes: int) -> int:
    return max(2**30, 2 * model_bytes)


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


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Left alone, a CPU's threads add up the gradient of a row that is indexed several times in any order."""
    deterministic: Any = torch.utils.deterministic
    with ExitStack() as undo:
        # The mode is the process's, so of calls that overlap only the one that set it takes it back.
        if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
            undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
            undo.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            deterministic.fill_uninitialized_memory = False
        yield


def best_batch_tokens(device: torch.device) -> int:
    """The size beyond which a pass takes much more memory for a little more speed."""
    return 16384 if device.type == "cuda" else 896


def gpu_chunk_logits(device: torch.device) -> int:
    """How many logits to hold at once. Each takes about 16 bytes on its way through the head."""
    return min(2**27, torch.cuda.get_device_properties(device).total_memory // 256)


def exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """On CPU, `torch.exp` goes through MKL, which on AMD processors takes four times as long as `exp2`."""
    return torch.mul(x, 1 / math.log(2), out=out).exp2_()
