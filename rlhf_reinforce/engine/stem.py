"""A start that several passes share, such as the prompt of a group too large for one, is computed once for them all."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from os.path import commonprefix

import torch
from torch import Tensor, nn

from .attention import Rule
from .blocks import PackedAttention
from .network import Network
from .packing import Family

Batch = Sequence[Family]
_WORTH_A_PASS = 128  # tokens saved


def stems(batches: Sequence[Batch]) -> Iterator[tuple[list[int], list[Batch]]]:
    """Runs of batches, in order, each with the start that they share; or with none, if that would save too little."""
    for _, members in groupby(batches, lambda batch: batch[0].prompt if len(batch) == 1 else None):
        run = list(members)
        # A prompt's last token is left to each pass, which predicts from it.
        start = list(commonprefix([family.prompt[:-1] for batch in run for family in batch]))
        yield start if len(start) * (len(run) - 1) >= _WORTH_A_PASS else [], run


class Stem:
    """Holds each layer's keys and values. The passes' gradients gather in those, until `backward` takes them on."""

    def __init__(self, network: Network, tokens: list[int]) -> None:
        self.network, self.length = network, len(tokens)
        self.made = made = dict[nn.Module, list[Tensor]]()
        packed = network.pack([Family(tokens, [[0]])])
        attention = PackedAttention(packed, network.device)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            made.setdefault(layer, [x[:, :, : len(tokens)] for x in (k, v)])  # checkpointing runs a layer twice
            return attention(layer, q, k, v, rule)

        network.packed_states(packed, attend)
        self.held = {
            layer: [x.detach().float().requires_grad_(x.requires_grad) for x in pair] for layer, pair in made.items()
        }

    def states(self, families: Batch) -> Tensor:
        """As `packed_states` gives them, for families that all begin with the stem."""
        packed = self.network.pack(families, self.length)
        attention = PackedAttention(packed, self.network.device)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            k, v = (torch.cat([held.to(x.dtype), x], 2) for held, x in zip(self.held[layer], (k, v), strict=True))
            return attention(layer, q, k, v, rule)

        return self.network.packed_states(packed, attend)

    def backward(self) -> None:
        pairs = (pair for layer in self.made for pair in zip(self.made[layer], self.held[layer], strict=True))
        if grads := {made: held.grad.to(made.dtype) for made, held in pairs if held.grad is not None}:
            torch.autograd.backward(list(grads), list(grads.values()))
