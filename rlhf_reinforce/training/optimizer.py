"""The optimizer step, with its schedule and clipping."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..config import Settings


def schedule(settings: Settings, step: int) -> float:
    """The share of the peak learning rate at `step`, counting from 1. No step is wasted on a rate of 0."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    past = min(1, (step - 1 - settings.warmup_steps) / max(1, settings.max_steps - settings.warmup_steps))
    return {"constant": 1.0, "linear": 1 - past, "cosine": (1 + math.cos(math.pi * past)) / 2}[
        settings.lr_scheduler_type
    ]


class Optimizer:
    """Weights, gradients and state are all float32. The gradients are slices of one tensor, `gradient`."""

    def __init__(self, weights: Mapping[str, nn.Parameter], settings: Settings, learning_rate: float) -> None:
        self.weights, self.settings, self.learning_rate = dict(weights), settings, learning_rate
        tensors = list(weights.values())
        self.gradient = tensors[0].new_zeros(sum(weight.numel() for weight in tensors))
        self.inner = (
            torch.optim.SGD(tensors, learning_rate)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(tensors, learning_rate, weight_decay=settings.weight_decay, fused=True)
        )

    def zero(self) -> None:
        """Call before each backward pass that begins an update."""
        parts = self.gradient.zero_().split([weight.numel() for weight in self.weights.values()])
        for weight, part in zip(self.weights.values(), parts, strict=True):
            weight.grad = part.view_as(weight)

    def step(self, step: int) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        # On CPU, `sum` adds pairwise and `norm` does not, which costs it 1e-4 over a million entries.
        norm = math.sqrt(sum(part.square().sum() for part in self.gradient.split(2**24)))
        if math.isfinite(norm):
            if 0 < self.settings.max_grad_norm < norm:
                self.gradient *= self.settings.max_grad_norm / norm
            self.inner.param_groups[0]["lr"] = self.learning_rate * schedule(self.settings, step)
            self.inner.step()
        return norm

    def state(self) -> dict[str, Tensor]:
        """The weights and their moments, as `weight/NAME`, `exp_avg/NAME` and so on."""
        return {
            f"{kind}/{name}": tensor
            for name, weight in self.weights.items()
            for kind, tensor in {"weight": weight.data, **self.inner.state.get(weight, {})}.items()
        }

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        moments = {}
        for index, (name, weight) in enumerate(self.weights.items()):
            weight.data.copy_(tensors[f"weight/{name}"])
            if f"step/{name}" in tensors:
                moments[index] = {kind: tensors[f"{kind}/{name}"].clone() for kind in ("step", "exp_avg", "exp_avg_sq")}
        self.inner.load_state_dict({**self.inner.state_dict(), "state": moments})
