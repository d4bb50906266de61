"""A prefix that several passes share, such as the prompt of a group too large for one, is computed once for all."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from os.path import commonprefix

import torch
from torch import Tensor, nn

from .attention.interface import Rule
from .attention.packing import TokenGroup, prompt_only
from .network import Network

_LEAST_SAVED = 128  # tokens; fewer do not pay for the prefix's own pass


def common_prefixes(batches: Sequence[Sequence[TokenGroup]]) -> Iterator[tuple[list[int], list[Sequence[TokenGroup]]]]:
    """Runs of batches, in order, each with the prefix that they share; or with none, if that would save too little."""
    for _, members in groupby(batches, lambda batch: batch[0].prompt if len(batch) == 1 else None):
        run = list(members)
        # A prompt's last token is left to each pass, which predicts from it.
        prefix = list(commonprefix([group.prompt[:-1] for batch in run for group in batch]))
        yield prefix if len(prefix) * (len(run) - 1) >= _LEAST_SAVED else [], run


class SharedPrefix:
    """Holds each layer's keys and values for the prefix.

    The passes attend to detached copies, in which their gradients add up. `backward` then takes the sums through the
    prefix's own graph, once.
    """

    def __init__(self, network: Network, tokens: list[int]) -> None:
        self.network, self.length = network, len(tokens)
        computed: dict[nn.Module, list[Tensor]] = {}
        packed = network.pack([prompt_only(tokens)])
        attention = network.attention(packed)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            computed.setdefault(layer, [x[:, :, : len(tokens)] for x in (k, v)])  # checkpointing runs a layer twice
            return attention(layer, q, k, v, rule)

        network.packed_states(packed, attend)
        self.computed = computed
        self.copies = {
            layer: [x.detach().float().requires_grad_(x.requires_grad) for x in pair]
            for layer, pair in computed.items()
        }

    def states(self, groups: Sequence[TokenGroup]) -> Tensor:
        """As `packed_states` gives them, for groups that all begin with the prefix."""
        packed = self.network.pack(groups, cached=self.length)
        attention = self.network.attention(packed)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            k, v = (torch.cat([copy.to(x.dtype), x], 2) for copy, x in zip(self.copies[layer], (k, v), strict=True))
            return attention(layer, q, k, v, rule)

        return self.network.packed_states(packed, attend)

    def backward(self) -> None:
        pairs = (pair for layer in self.copies for pair in zip(self.computed[layer], self.copies[layer], strict=True))
        if grads := {x: copy.grad.to(x.dtype) for x, copy in pairs if copy.grad is not None}:
            torch.autograd.backward(list(grads), list(grads.values()))
