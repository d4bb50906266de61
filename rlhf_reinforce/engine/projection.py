"""Linear layers in training, together with the cheap step that makes their input, such as a norm.

The backward pass does that step again. Keeping what it made would take most of a layer's memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .linear import Linear
from .products import product

Prepare = Callable[..., Tensor]


def project(prepare: Prepare, siblings: Sequence[Linear], *inputs: Tensor) -> tuple[Tensor, ...]:
    """Each sibling's output on `prepare(*inputs)`. A weight that `prepare` uses has to be among the inputs."""
    weights = [weight for x in siblings for weight in (x.weight, x.bias, x.down, x.up)]
    return _Project.apply(prepare, siblings, *inputs, *weights)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepare: Prepare, siblings: Sequence[Linear], *tensors: Any) -> tuple[Tensor, ...]:
        ctx.prepare, ctx.siblings, ctx.count = prepare, siblings, len(tensors) - 4 * len(siblings)
        x = prepare(*tensors[: ctx.count])
        rows = x.flatten(0, -2).to(siblings[0].dtype)
        lows = [linear.low(rows) for linear in siblings]
        ctx.save_for_backward(*tensors[: ctx.count], *lows)
        return tuple(
            linear.output(rows, low).view(*x.shape[:-1], -1) for linear, low in zip(siblings, lows, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, needs = ctx.saved_tensors, ctx.count, ctx.needs_input_grad[2:]
        inputs = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(saved[:count], needs, strict=False)]
        with torch.enable_grad():
            x = ctx.prepare(*inputs)
        rows, of_rows = x.detach().flatten(0, -2).to(grads[0].dtype), None
        of_weights: list[Tensor | None] = []
        for linear, grad, low in zip(ctx.siblings, grads, saved[count:], strict=True):
            grad, of_down, of_up = grad.flatten(0, -2), None, None
            if x.requires_grad:
                own = product(grad, linear.weight.to(grad.dtype).T)
                of_rows = own if of_rows is None else of_rows.add_(own)
            if low is not None:
                of_low = product(grad, linear.up.to(grad.dtype).T).mul_(linear.scale)
                of_down, of_up = product(of_low.T, rows.T), product(grad.T, low.T).mul_(linear.scale)
                if of_rows is not None:
                    of_rows.addmm_(of_low, linear.down.to(grad.dtype))
            of_weight = product(grad.T, rows.T) if linear.base.weight.requires_grad else None
            of_bias = grad.sum(0) if needs[count + len(of_weights) + 1] else None
            of_weights += [of_weight, of_bias, of_down, of_up]
        if of_rows is not None:
            x.backward(of_rows.view_as(x))
        return None, None, *(tensor.grad for tensor in inputs), *of_weights
