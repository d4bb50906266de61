"""Linear layers as the sampler computes them. Those that read the same input, as q, k and v do, are one product.

Adapters stay unmerged here too. Their down factors are stacked, and their up factors laid out block-diagonally.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .linear import Linear
from .patching import Forwards

T = TypeVar("T")
Siblings = tuple[nn.Module, ...]
Fused = Callable[[Tensor], Tensor]  # gives the siblings' outputs side by side
# Takes a weight and a bias, and gives `F.linear` with those, without gradients. It may lay the weight out anew.
Prepack = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]
# Takes a name and a tensor that was just made, and gives the tensor to use in its place.
Store = Callable[[Any, Tensor], Tensor]


def plain_prepack(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    return lambda x: F.linear(x, weight, bias)


def find_siblings(linears: Iterable[Linear], run: Callable[[], T]) -> tuple[list[Siblings], T]:
    """Groups the layers that `run` calls one after another on the same input. Also gives its result."""
    calls: list[tuple[Linear, Tensor]] = []

    def note(linear: Linear, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        calls.append((linear, args[0]))

    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.module.register_forward_pre_hook(partial(note, linear)))
        result = run()
    groups: list[list[Linear]] = []
    seen, previous = set(), None
    for linear, x in calls:
        if linear in seen:
            continue
        if x is previous and linear.dtype == groups[-1][0].dtype:
            groups[-1].append(linear)
        else:
            groups.append([linear])
        seen.add(linear)
        previous = x
    return [tuple(linear.module for linear in group) for group in groups], result


@torch.no_grad()
def fuse(siblings: Sequence[Linear], prepack: Prepack | None, store: Store) -> Fused:
    """With `prepack`, the product runs on a copy of the weights, which is faster. Without, it reads the model's own."""
    first, dtype = siblings[0], siblings[0].dtype
    down, up = _stacked_factors(siblings)
    down, bias = store((first.module, "down"), down), _stacked_bias(siblings)
    if bias is not None:
        bias = store((first.module, "bias"), bias)
    if len(siblings) == 1 and not len(down) and first.weight.dtype == dtype:
        whole = (prepack or plain_prepack)(first.weight, bias)
        return lambda x: whole(x.to(dtype))
    if prepack is None:
        return _on_own_weights(siblings, down, store((first.module, "up"), up), bias)

    # [x, x · downᵀ] · [weight, up]ᵀ holds the adapters' part, and is rounded only once.
    weight = torch.cat([torch.cat([linear.weight for linear in siblings]).to(dtype), up], 1)
    whole = prepack(store((first.module, "weight"), weight), bias)
    if not len(down):
        return lambda x: whole(x.to(dtype))
    to_low_rank = prepack(down, None)

    def fused(x: Tensor) -> Tensor:
        x = x if x.dtype == dtype else x.to(dtype)
        return whole(torch.cat([x, to_low_rank(x)], -1))

    return fused


def _on_own_weights(siblings: Sequence[Linear], down: Tensor, up: Tensor, bias: Tensor | None) -> Fused:
    weights = [linear.weight for linear in siblings]
    sizes = [len(weight) for weight in weights]

    def fused(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(down.dtype)
        adapted = F.linear(F.linear(rows, down), up).split(sizes, 1)
        parts = [torch.addmm(own, rows, w.to(rows.dtype).T) for own, w in zip(adapted, weights, strict=True)]
        out = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return (out if bias is None else out + bias).view(*x.shape[:-1], len(up))

    return fused


def _stacked_factors(siblings: Sequence[Linear]) -> tuple[Tensor, Tensor]:
    """down [ranks, in] and up [outs, ranks]. Zeros round the ranks up to a multiple of 8, which tensor cores need."""
    dtype = siblings[0].dtype
    down = torch.cat([(x.weight[:0] if x.down is None else x.down).to(dtype) for x in siblings])
    up = torch.block_diag(*((x.weight[:, :0] if x.up is None else x.up * x.scale).to(dtype) for x in siblings))
    padding = -len(down) % 8
    return F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))


def _stacked_bias(siblings: Sequence[Linear]) -> Tensor | None:
    if all(x.bias is None for x in siblings):
        return None
    return torch.cat([x.weight.new_zeros(len(x.weight), dtype=x.dtype) if x.bias is None else x.bias for x in siblings])


def sibling_forwards(siblings: Sequence[Linear], fused: Fused) -> Forwards:
    """The first of the siblings to be called computes the product, and the others take their part of it."""
    if len(siblings) == 1:
        return {siblings[0].module: fused}
    sizes = [len(linear.weight) for linear in siblings]
    latest: list[Any] = [None, None]  # an input, and all the siblings' outputs for it

    def part(index: int) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            if index == 0 or latest[0] is not x:
                latest[:] = x, fused(x).split_with_sizes(sizes, -1)
            out = latest[1][index]
            if index == len(sizes) - 1:
                latest[:] = None, None
            return out

        return forward

    return {linear.module: part(index) for index, linear in enumerate(siblings)}
