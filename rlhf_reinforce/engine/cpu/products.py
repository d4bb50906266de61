"""Matrix products through oneDNN. torch offers these only as private operators, so `works` tries them first."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_onednn: Any = torch.ops.mkldnn
_NO_ACTIVATION: Any = ("none", [], "")


@cache
def works(dtype: torch.dtype) -> bool:
    """Whether this build of torch has the operators, and they give `F.linear`'s result on this processor."""
    x, weight = torch.arange(6, dtype=dtype, device="cpu").view(2, 3), torch.ones(4, 3, dtype=dtype, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False):
            return all(found.equal(F.linear(x, weight)) for found in (prepack(weight, None)(x), product(x, weight)))
    except (AttributeError, RuntimeError, TypeError):
        return False


def prepack(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`F.linear` without gradients, on a copy of the weight that is laid out for a few dozen rows."""
    packed = _onednn._reorder_linear_weight(weight.contiguous(), 32)
    return lambda x: _onednn._linear_pointwise.default(x, packed, bias, *_NO_ACTIVATION)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. For float32, torch itself would call MKL, which on AMD processors leaves AVX-512 unused."""
    # With a weight that has gaps in memory, oneDNN takes a reference kernel, which is a thousand times slower.
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    return _Product.apply(x, weight, bias) if dense and x.numel() else F.linear(x, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn._linear_pointwise.default(x, weight, bias, *_NO_ACTIVATION)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            product(grad, weight.T) if needs[0] else None,
            product(rows.T, x.reshape(len(rows), -1).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )
