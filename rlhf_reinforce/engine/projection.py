"""Linear layers in training, together with the cheap step that makes their input, such as a norm.

The backward pass does that step again. Keeping what it made would take most of a layer's memory.
"""

from collections.abc import Callable, Sequence
from itertools import chain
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
        downs, ranks = _downs(siblings)
        lows = product(rows, downs).split(ranks, 1) if any(ranks) else [None] * len(ranks)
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
        of_weights, of_lows = [], []  # type: list[list[Tensor | None]], list[Tensor]
        for linear, grad, low in zip(ctx.siblings, grads, saved[count:], strict=True):
            grad, of_up = grad.flatten(0, -2), None
            if x.requires_grad:
                own = product(grad, linear.weight.to(grad.dtype).T)
                of_rows = own if of_rows is None else of_rows.add_(own)
            if linear.up is not None:
                of_lows.append(product(grad, linear.up.to(grad.dtype).T).mul_(linear.scale))
                of_up = product(grad.T, low.T).mul_(linear.scale)
            of_weight = product(grad.T, rows.T) if linear.base.weight.requires_grad else None
            of_bias = grad.sum(0) if needs[count + 4 * len(of_weights) + 1] else None
            of_weights.append([of_weight, of_bias, None, of_up])
        if of_lows:
            (downs, ranks), of_low = _downs(ctx.siblings), torch.cat(of_lows, 1)
            for entry, of_down in zip(of_weights, product(of_low.T, rows.T).split(ranks), strict=True):
                entry[2] = of_down if len(of_down) else None
            if of_rows is not None:
                of_rows.addmm_(of_low, downs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        of_wanted = iter(() if of_rows is None else torch.autograd.grad(x, wanted, of_rows.view_as(x)))
        return None, None, *(next(of_wanted) if needed else None for needed in needs[:count]), *chain(*of_weights)


def _downs(siblings: Sequence[Linear]) -> tuple[Tensor, list[int]]:
    """The adapters' first factors as one, since a thin product mostly waits for its input. With each one's rank."""
    downs = [(x.weight[:0] if x.down is None else x.down).to(x.dtype) for x in siblings]
    return torch.cat(downs), list(map(len, downs))
