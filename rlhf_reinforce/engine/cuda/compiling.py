"""Compiles one layer, which then serves all of them at every length, and the output head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config, maybe_mark_dynamic
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.patching import Forwards


@dataclass(frozen=True)
class Compiler:
    backend: Any = "inductor"
    trusted: bool = False  # after the self-check, a variant that fails to compile runs uncompiled and ends no run

    def __call__(self, function: Callable[..., Any], axis: int) -> Callable[..., Any]:
        """`axis` is where the tensor arguments vary in length, all as the first does.

        torch keeps what it compiles with the function's code, so wrapping a function again compiles nothing.
        """
        compiled = torch.compile(function, backend=self.backend)

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.ndim > axis]
            length = tensors[0].shape[axis]
            if length < 2:  # the compiler would make a variant for it
                return function(*args, **kwargs)
            for tensor in tensors:
                if tensor.shape[axis] == length:
                    maybe_mark_dynamic(tensor, axis)
            with config.patch(suppress_errors=self.trusted, recompile_limit=32, specialize_float=True):
                return compiled(*args, **kwargs)

        return run

    def head(self, score_chunk: Callable[..., Any]) -> Callable[..., Any]:
        """Fuses the passes over a chunk's logits."""
        compiled = self(score_chunk, axis=0)
        # A chunk is copied, since the compiler would also guard on the size of what it is a view of.
        return lambda head, hidden, tokens, *rest: compiled(head, hidden.clone(), tokens.clone(), *rest)

    def training_layers(self, layers: list[nn.Module], with_attention: bool) -> Forwards:
        """Plain attention's blocks differ in number and shape from pack to pack, so then only the MLP is compiled."""
        compiled = self(run_layer, axis=1)

        def forward(layer: nn.Module, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            # Always as if for a backward pass. A variant without one would round differently, and then the KL to the
            # reference would not start at 0, nor the ratio to π_old at 1.
            wanted = torch.is_grad_enabled()
            hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            if with_attention:  # a method, since the compiler would make a variant for each callable object
                kwargs["attend"] = kwargs["attend"].__call__
            with torch.enable_grad():
                out = compiled(layer, hidden, *args, **kwargs)
            return out if wanted else tree_map_only(Tensor, Tensor.detach, out)

        parts = layers if with_attention else [layer.get_submodule("mlp") for layer in layers if hasattr(layer, "mlp")]
        return {part: partial(forward, part) for part in parts}


def run_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)  # `layer.forward` is what calls this
