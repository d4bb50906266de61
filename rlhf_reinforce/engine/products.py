"""Matrix products, each through whichever of torch's libraries is fastest for its shape on this processor."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import quantized
from torch.nn import functional as F

from .device import ONEDNN, has_bfloat16

Product = Callable[[Tensor], Tensor]
_View = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides

# On AMD processors MKL stops at AVX2. Up to there it is as fast as oneDNN, and on large or transposed matrices faster.
_AVX512 = ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ops: Any = torch.ops.mkldnn
_PLAIN: Any = ("none", [], "")  # no operation fused after the product
_POINTWISE = ([0, 0], [1, 1], [1, 1], 1)  # a convolution's padding, stride, dilation and groups


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that beats the BLAS that torch would call."""
    if _AVX512 and weight.is_cpu and weight.dtype == torch.float32 and x.numel():
        return _Product.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def packed_product(weight: Tensor, bias: Tensor | None) -> Product:
    """`F.linear` without gradients. On CPU it holds a copy of the weight, laid out for a few dozen rows."""
    small = weight.numel() <= 2**24  # `_layout` makes a filter of this size for each count of rows
    if small and is_avx2_float32(weight):
        return partial(_convolve, _as_filter(weight, 1, 32), bias)
    return _packed_linear(weight, bias)


def frozen_product(weight: Tensor, bias: Tensor | None) -> Product:
    """The same, for a large weight that never changes.

    Most checkpoints hold 16 bits a weight. In float32 those can be read at half the size and give the same products.
    """
    halvable = weight.dtype == torch.float32 and _uses_onednn(weight) and quantized.engine in ("x86", "fbgemm")
    if halvable and all(torch.dist(part, part.half()) <= 2**-25 * part.norm() for part in weight.split(1024)):
        halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x.float(), halved)
    packed = _packed_linear(weight, bias)
    return lambda x: packed(x.to(weight.dtype))


def is_avx2_float32(weight: Tensor) -> bool:
    return _uses_onednn(weight) and weight.dtype == torch.float32 and not _AVX512


def softmax_mean(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """softmax(x weightᵀ) weight, and each row's log-sum-exp. That is attention, whose kernel stays in the cache."""
    threads, attend = torch.get_num_threads(), torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    if len(x) > (most := max(192, 4096 // threads)):  # each thread makes a whole result
        means, totals = zip(*(softmax_mean(part, weight) for part in x.split(most)), strict=True)
        return torch.cat(means), torch.cat(totals)
    even, rest = weight.contiguous().tensor_split([len(weight) // threads * threads])  # a head for each thread
    shares = [share[None] for share in (even.unflatten(0, (threads, -1)), rest[None]) if share.numel()]
    found = [attend(x.contiguous().expand(*share.shape[:2], -1, -1), share, share, scale=1.0) for share in shares]
    mean, total = (torch.cat(parts, 1)[0] for parts in zip(*found, strict=True))  # [shares, rows, ...]
    return mean.mul_(total.softmax(0)[..., None]).sum(0), total.logsumexp(0)


def best_rows_step(device: torch.device, dtype: torch.dtype) -> int:
    """What a count of rows should be a multiple of. At other counts oneDNN loses a third of its speed."""
    return 1 if device.type != "cpu" else 64 if _AVX512 or dtype != torch.float32 else 16


def _uses_onednn(weight: Tensor) -> bool:
    suits = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16(weight.device))
    return ONEDNN and weight.is_cpu and suits


def _packed_linear(weight: Tensor, bias: Tensor | None) -> Product:
    if not _uses_onednn(weight):
        return lambda x: F.linear(x, weight, bias)
    packed = _ops._reorder_linear_weight(weight.contiguous(), 32)
    return lambda x: _ops._linear_pointwise.default(x, packed, bias, *_PLAIN)


def _convolve(filter_: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """Takes the rows as pixels. oneDNN's 1×1 convolution has tiles that fit AVX2's registers, and its product not."""
    if not x.numel():  # an expert that no token chose
        return x.new_empty(*x.shape[:-1], len(filter_))
    padded, as_images, as_rows = _images(filter_.size(0), x.shape, torch.get_num_threads())
    pixels = x.contiguous() if padded is None else x.reshape(-1, x.shape[-1]).index_select(0, padded)
    out = _ops._convolution_pointwise.default(pixels.as_strided(*as_images), filter_, bias, *_POINTWISE, *_PLAIN)
    return out.contiguous(memory_format=torch.channels_last).as_strided(*as_rows)


@lru_cache(maxsize=4096)
def _images(outputs: int, shape: torch.Size, threads: int) -> tuple[Tensor | None, _View, _View]:
    """Each pixel's row, if the rows do not fill the images; the pixels as images; and the result as rows.

    For some heights oneDNN wants another layout of the filter, and would convert it at every call.
    """
    rows, width, result = shape[:-1].numel(), shape[-1], torch.empty(*shape[:-1], outputs, device="meta")
    wanted = _layout(outputs, width, 1, 32, threads)
    heights = [rows, rows + -rows % 4, rows + -rows % 16] if rows <= 256 else [64]
    height = next((h for h in heights if _layout(outputs, width, -(-rows // h), h, threads) == wanted), 32)
    count = -(-rows // height)
    padded = torch.arange(count * height, device="cpu") % rows if rows % height else None
    return padded, ((count, width, height, 1), (height * width, 1, width, width)), (result.shape, result.stride())


@cache
def _layout(outputs: int, width: int, count: int, height: int, threads: int) -> list[int]:
    return _ops._get_mkldnn_serialized_md(
        _as_filter(torch.empty(outputs, width, dtype=torch.float32), count, height)
    ).tolist()


def _as_filter(weight: Tensor, count: int, height: int) -> Tensor:
    return _ops._reorder_convolution_weight(weight[..., None, None], *_POINTWISE, [count, weight.shape[1], height, 1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _ops._linear_pointwise.default(x, weight, bias, *_PLAIN)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            product(grad, weight.T) if needs[0] else None,
            product(rows.T, x.reshape(len(rows), -1).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )
