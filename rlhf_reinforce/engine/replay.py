"""The update takes each layer's output from the sampler, in place of a forward pass of its own.

The backward pass then runs one layer at a time, as under checkpointing, and leaves out the product that ends each.
"""

import mmap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .linear import Forwards, Linear
from .llama import Stage, lean_forwards, training_stage
from .packing import Family, Pack
from .projection import Prepare


class Trace:
    """Each layer's output for each token that the sampler ran. A token's row in them is its slot."""

    def __init__(self, layers: Sequence[nn.Module], slots: int, width: int) -> None:
        # Only the rows that are written take memory. `torch.empty` could get freed pages, and keep them idle.
        pages = mmap.mmap(-1, 4 * len(layers) * slots * width, access=mmap.ACCESS_COPY)
        whole = torch.frombuffer(pages, dtype=torch.float32).view(len(layers), slots, width)
        self.outputs = dict(zip(layers, whole, strict=True))
        self.first, self.slots = layers[0], slots
        self.paths: dict[tuple[int, ...], list[int]] = {}  # each whole sequence's slots
        self.latest = range(0)  # those of the last forward pass

    def clear(self) -> None:
        self.paths, self.latest = {}, range(0)

    def has_room(self, tokens: int) -> bool:
        return self.latest.stop + tokens <= self.slots

    def recording(self) -> Forwards:
        def record(layer: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            out = forward(*args, **kwargs)
            if layer is self.first:
                self.latest = range(self.latest.stop, self.latest.stop + out.shape[:-1].numel())
            self.outputs[layer][self.latest.start : self.latest.stop] = out.flatten(0, -2)
            return out

        return {layer: partial(record, layer, layer.forward) for layer in self.outputs}

    def keep(self, prompt: list[int], completion: list[int], slots: list[int]) -> None:
        self.paths[_key(prompt, completion)] = slots

    def holds(self, family: Family) -> bool:
        return all(_key(family.prompt, completion) in self.paths for completion in family.completions)

    def replaying(
        self, model: Any, linears: Mapping[nn.Module, Linear], families: Sequence[Family], pack: Pack
    ) -> Forwards:
        """The layers' forward functions for one pack."""
        slots, predicting = torch.zeros_like(pack.tokens), []  # a pack's lone tokens have no gradient, so any will do
        for (prompt, completions), places in zip(families, pack.prompts, strict=True):
            paths = [self.paths[_key(prompt, completion)] for completion in completions]
            slots[places] = torch.tensor(paths[0][: len(prompt)])
            predicting += [slot for path in paths for slot in path[len(prompt) - 1 :]]
        slots[pack.predictors] = torch.tensor(predicting)
        ends = {layer.mlp.down_proj for layer in model.model.layers}
        parts = {module: _Unread(**vars(x)) if module in ends else x for module, x in linears.items()}
        lean: Mapping[nn.Module, Any] = lean_forwards(model, parts, _keeping_stage)

        def replay(layer: nn.Module, x: Tensor, **inputs: Any) -> Tensor:
            learns = torch.empty(0, requires_grad=any(weight.requires_grad for weight in layer.parameters()))
            return _Replay.apply(partial(lean[layer], **inputs), self.outputs[layer][slots][None], x, learns)

        return {layer: partial(replay, layer) for layer in self.outputs}


def _key(prompt: list[int], completion: list[int]) -> tuple[int, ...]:
    return (*prompt, *completion[:-1])  # the last token is never run


def _keeping_stage(prepare: Prepare, groups: list[list[Linear]]) -> Stage:
    """Only one layer's tensors exist at a time, so none has to be worked out twice."""
    stage = training_stage(lambda x: x, groups)
    return lambda *inputs: stage(prepare(*inputs))


class _Unread(Linear):
    """For an output that is only added to the layer's. No gradient depends on its value."""

    def output(self, rows: Tensor, low: Tensor | None) -> Tensor:
        return rows.new_zeros(()).expand(len(rows), len(self.weight))


class _Replay(torch.autograd.Function):
    """A layer whose output is known. `learns` brings autograd here for the layer's weights, even if `x` would not."""

    @staticmethod
    def forward(ctx: Any, layer: Callable[[Tensor], Tensor], known: Tensor, x: Tensor, learns: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x)
        return known.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0].detach().requires_grad_(ctx.needs_input_grad[2])
        with torch.enable_grad():
            out = ctx.layer(x)
        out.backward(grad)
        return None, None, x.grad, None
