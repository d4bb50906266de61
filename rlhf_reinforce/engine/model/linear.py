"""A model's linear layers with their LoRA adapters, as the learner computes them.

An adapter is never merged into its weight, because bfloat16 would round most of a young adapter away. For the same
reason its output joins the weight's product before that is rounded, and not after.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Product = Callable[..., Tensor]  # takes what `F.linear` takes
_PLAIN = (nn.Linear, Conv1D)


@dataclass(frozen=True, eq=False)
class Linear:
    """y = x · weightᵀ + scale · (x · downᵀ) · upᵀ + bias."""

    module: nn.Module  # what the model calls
    base: Any  # the layer that holds the weight; `module` itself if there is no adapter
    dtype: torch.dtype
    product: Product
    down: Tensor | None = None  # [rank, in]
    up: Tensor | None = None  # [out, rank]
    scale: float = 1.0

    @property
    def weight(self) -> Tensor:
        return self.base.weight.T if isinstance(self.base, Conv1D) else self.base.weight  # [out, in]

    @property
    def bias(self) -> Tensor | None:
        return None if self.base.bias is None else self.base.bias.to(self.dtype)

    @property
    def frozen(self) -> bool:
        return self.down is None and not any(weight.requires_grad for weight in self.base.parameters())

    def __call__(self, x: Tensor) -> Tensor:
        # Unlike peft's own forward, this keeps no float32 copy of x.
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype)
        out = self.output(rows, None if self.down is None else self.product(rows, self.down.to(self.dtype)))
        return out.view(*x.shape[:-1], out.shape[-1])

    def output(self, rows: Tensor, low: Tensor | None) -> Tensor:
        """`low` [rows, rank] is the first of the adapter's two products."""
        weight, bias = self.weight.to(self.dtype), self.bias
        if low is None or self.up is None:
            return self.product(rows, weight, bias)
        up = (self.up * self.scale).to(self.dtype)
        if self.dtype == torch.float32:  # the order does not matter here, and `product` may be faster than `addmm_`
            return self.product(rows, weight, bias).addmm_(low, up.T)
        out = (low @ up.T).addmm_(rows, weight.T)
        return out if bias is None else out.add_(bias)


def find_linears(module: Any, dtype_of: Callable[[nn.Module], torch.dtype], product: Product) -> Iterator[Linear]:
    """The plain and plain-LoRA linear layers, in the state that peft has them in now.

    Any other layer (DoRA, several adapters at once, a subclass) keeps its own forward function.
    """
    if type(module) in _PLAIN:
        yield Linear(module, module, dtype_of(module), product)
    elif type(module) is lora.Linear and type(module.base_layer) in _PLAIN:
        if module.disable_adapters and module.merged:
            module.unmerge()  # as peft's own forward does
        idle = module.disable_adapters or module.merged
        names = [] if idle else [name for name in module.active_adapters if name in module.lora_A]
        if not names:
            yield Linear(module, module.base_layer, dtype_of(module), product)
        elif len(names) == 1 and (name := names[0]) not in module.lora_variant and not module.lora_bias[name]:
            down, up = module.lora_A[name].weight, module.lora_B[name].weight
            yield Linear(module, module.base_layer, dtype_of(module), product, down, up, module.scaling[name])
    elif not isinstance(module, BaseTunerLayer):
        for child in module.children():
            yield from find_linears(child, dtype_of, product)


def adapter_state(model: nn.Module) -> list[tuple[Any, ...]]:
    """All that peft can switch on a model without replacing a tensor."""
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    switchable = (module for module in model.modules() if isinstance(getattr(module, "disable_adapters", None), bool))
    return [tuple(repr(getattr(module, name, None)) for name in names) for module in switchable]
