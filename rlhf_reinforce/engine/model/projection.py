"""Linear layers in training, together with the cheap step that makes their input, such as a norm.

The backward pass does that step again. Keeping what it made would take half of a layer's memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .linear import Linear

Prepare = Callable[..., Tensor]


def project(prepare: Prepare, siblings: Sequence[Linear], *inputs: Tensor) -> tuple[Tensor, ...]:
    """Each sibling's output on `prepare(*inputs)`. A weight that `prepare` uses has to be among the inputs."""
    weights = [weight for x in siblings for weight in (x.weight, x.base.bias, x.down, x.up)]
    return _Projection.apply(prepare, siblings, len(inputs), *inputs, *weights)


class _Projection(torch.autograd.Function):
    """The siblings' weights are among its arguments only so that autograd takes their gradients."""

    @staticmethod
    def forward(
        ctx: Any, prepare: Prepare, siblings: Sequence[Linear], count: int, *tensors: Any
    ) -> tuple[Tensor, ...]:
        inputs = tensors[:count]
        x = prepare(*inputs)
        rows = x.flatten(0, -2).to(siblings[0].dtype)
        downs, ranks = _stacked_downs(siblings)
        lows = siblings[0].product(rows, downs).split(ranks, 1) if any(ranks) else [None] * len(ranks)
        ctx.prepare, ctx.siblings, ctx.count = prepare, siblings, count
        ctx.save_for_backward(*inputs, *lows)
        outputs = [linear.output(rows, low) for linear, low in zip(siblings, lows, strict=True)]
        return tuple(out.view(*x.shape[:-1], -1) for out in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3 : 3 + ctx.count]
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in zip(saved, needed, strict=False)]
        with torch.enable_grad():
            x = ctx.prepare(*inputs)
        rows, flat_grads = x.detach().flatten(0, -2).to(grads[0].dtype), [grad.flatten(0, -2) for grad in grads]
        grad_rows, grad_weights = _gradients(ctx.siblings, rows, saved[ctx.count :], flat_grads, x.requires_grad)
        learning = [tensor for tensor in inputs if tensor.requires_grad]
        grad_inputs = iter(() if grad_rows is None else torch.autograd.grad(x, learning, grad_rows.view_as(x)))
        return None, None, None, *(next(grad_inputs) if wanted else None for wanted in needed), *grad_weights


def _gradients(
    siblings: Sequence[Linear], rows: Tensor, lows: Sequence[Tensor], grads: list[Tensor], rows_learn: bool
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradient of `rows`; and for each sibling those of its weight, its bias, and its down and up factors."""
    product, dtype = siblings[0].product, rows.dtype
    downs, ranks = _stacked_downs(siblings)
    ups = [(x.weight[:, :0] if x.up is None else x.up * x.scale).to(dtype) for x in siblings]
    grad_lows = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], 1)
    grad_downs = (grad_lows.T @ rows).split(ranks)
    grad_weights: list[Tensor | None] = []
    for linear, grad, low, grad_down in zip(siblings, grads, lows, grad_downs, strict=True):
        bias = linear.base.bias
        grad_weights += [
            product(grad.T, rows.T) if linear.base.weight.requires_grad else None,
            grad.sum(0) if bias is not None and bias.requires_grad else None,
            None if linear.down is None else grad_down,
            None if linear.up is None else (low.T @ grad).T * linear.scale,
        ]
    if not rows_learn:
        return None, grad_weights
    grad_rows = grad_lows @ downs
    for linear, grad in zip(siblings, grads, strict=True):
        grad_rows += product(grad, linear.weight.to(dtype).T)
    return grad_rows, grad_weights


def _stacked_downs(siblings: Sequence[Linear]) -> tuple[Tensor, list[int]]:
    """The adapters' down factors as one, since a thin product mostly waits for its input. With each one's rank."""
    downs = [(x.weight[:0] if x.down is None else x.down).to(x.dtype) for x in siblings]
    return torch.cat(downs), list(map(len, downs))
