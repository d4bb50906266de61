"""Faster forward functions for a model's linear layers: lean LoRA for training, merged and fused for sampling.

The model keeps its own modules. These functions stand in for theirs only while `patched` is open.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .products import packed_product, product

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def patched(forwards: Forwards) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward")
            if own is not None:
                vars(module)["forward"] = own


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer's parameters, with those of its LoRA adapter if it has one."""

    module: nn.Module
    base: Any
    dtype: torch.dtype
    down: Tensor | None = None  # [rank, in]
    up: Tensor | None = None  # [out, rank]
    scale: float = 1.0

    @property
    def weight(self) -> Tensor:
        return self.base.weight.T if isinstance(self.base, Conv1D) else self.base.weight  # [out, in]

    @property
    def bias(self) -> Tensor | None:
        return None if self.base.bias is None else self.base.bias.to(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        # Unlike peft's own forward, this keeps no float32 copy of x and makes no extra pass over the output.
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype)
        out = self.output(rows, None if self.down is None else product(rows, self.down.to(self.dtype)))
        return out.view(*x.shape[:-1], out.shape[-1])

    def output(self, rows: Tensor, low: Tensor | None) -> Tensor:
        """`low` [rows, rank] is the first of the adapter's two products."""
        out = product(rows, self.weight.to(self.dtype), self.bias)
        if low is not None and self.up is not None:
            out.addmm_(low, self.up.to(self.dtype).T, alpha=self.scale)
        return out

    def merged(self) -> Tensor:
        """The weight with the adapter added, out of place: repeated merging in place would wear the frozen one."""
        weight = self.weight.detach().to(self.dtype)
        if self.down is None or self.up is None:
            return weight
        return torch.addmm(weight, self.up.to(self.dtype), self.down.to(self.dtype), alpha=self.scale)


def find_linears(module: Any, dtype: torch.dtype) -> Iterator[Linear]:
    """The plain and plain-LoRA linear layers. Others (DoRA, subclasses, quantised ones) keep their own forward."""
    plain = (nn.Linear, Conv1D)
    if type(module) in plain:
        yield Linear(module, module, dtype)
    elif type(module) is lora.Linear and type(module.base_layer) in plain:
        name, *others = module.active_adapters
        if name in module.lora_A and not (others or module.lora_variant or module.lora_bias[name] or module.merged):
            down, up = module.lora_A[name].weight, module.lora_B[name].weight
            yield Linear(module, module.base_layer, dtype, down, up, module.scaling[name])
    elif not isinstance(module, BaseTunerLayer):
        for child in module.children():
            yield from find_linears(child, dtype)


def find_siblings(linears: Iterable[Linear], run: Callable[[], Any]) -> tuple[list[list[Linear]], Any]:
    """Groups the layers that `run` calls one after another on the same input, as q, k and v. Also gives its result."""
    calls: list[tuple[Linear, Tensor]] = []
    with ExitStack() as hooks:
        for linear in linears:
            note = lambda _, args, linear=linear: calls.append((linear, args[0]))  # noqa: E731
            hooks.enter_context(linear.module.register_forward_pre_hook(note))
        result = run()
    groups: list[list[Linear]] = []
    seen, previous = set(), None
    for linear, x in calls:
        if linear in seen:
            continue
        if x is previous and (linear.bias is None) == (groups[-1][0].bias is None):
            groups[-1].append(linear)
        else:
            groups.append([linear])
        seen.add(linear)
        previous = x
    return groups, result


@torch.no_grad()
def merge(siblings: list[Linear], kept: dict[Any, Tensor] | None = None) -> Callable[[Tensor], Tensor]:
    """One product for all the siblings, adapters included, which gives their outputs side by side.

    With `kept`, the merged tensors stay there and are overwritten next time, since a CUDA graph holds their addresses.
    """
    weights = [linear.merged() for linear in siblings]
    biases = [bias for linear in siblings if (bias := linear.bias) is not None]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias, dtype = torch.cat(biases) if biases else None, siblings[0].dtype
    if kept is not None and weight.data_ptr() != siblings[0].weight.data_ptr():  # never the model's own weight
        weight = kept.setdefault((siblings[0], "weight"), weight).copy_(weight)
    if kept is not None and bias is not None:
        bias = kept.setdefault((siblings[0], "bias"), bias).copy_(bias)
    packed = packed_product(weight, bias)
    return lambda x: packed(x if x.dtype == dtype else x.to(dtype))


def fuse(siblings: list[Linear], kept: dict[Any, Tensor] | None = None) -> Forwards:
    """The first of the siblings to be called computes their merged product, and the rest take their part."""
    merged, sizes = merge(siblings, kept), [len(linear.weight) for linear in siblings]
    if len(siblings) == 1:
        return {siblings[0].module: merged}
    held: list[Any] = [None, None]  # the last input, and its outputs

    def part(index: int) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            if index == 0 or held[0] is not x:
                held[:] = x, merged(x).split_with_sizes(sizes, -1)
            out = held[1][index]
            if index == len(sizes) - 1:
                held[:] = None, None
            return out

        return forward

    return {linear.module: part(index) for index, linear in enumerate(siblings)}
