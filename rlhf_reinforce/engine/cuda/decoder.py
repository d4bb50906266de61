"""Decoding with the Triton kernel: at a few fixed batch sizes, and for several steps between looks at the result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic

from ..attention.cache import Cache
from ..model.head import Head
from ..model.patching import Forwards, patched
from ..policy import Policy
from ..sampling.decoder import Decoder
from ..sampling.draw import draw
from ..sampling.rows import Row, page_table
from .compiling import Compiler, run_layer
from .graphs import capture
from .kernel import KernelAttention


def batch_size(rows: int) -> int:
    """8, 16, 32, and then multiples of 64."""
    return max(8, 1 << (rows - 1).bit_length()) if rows < 64 else -(-rows // 64) * 64


class _Buffers(NamedTuple):
    """All that a step reads and writes, at fixed addresses. Rows of zeros are fillers, which use the scratch page."""

    table: Tensor  # [rows, pages]
    inputs: Tensor  # [rows, 3]: the token to run, its position, and the last position that the row has a page for
    numbers: Tensor  # [rows, steps, 2]
    drawn: Tensor  # [rows, steps, 3]: token, log-prob and entropy


class KernelDecoder(Decoder):
    """A step has fixed shapes and addresses, and never waits for the device, so it can be a CUDA graph.

    A row that has stopped goes on until the host next looks, and what it draws meanwhile is dropped. So a graph
    depends on neither the stop tokens nor the length limit.
    """

    steps = 16

    def __init__(self, policy: Policy, cache: Cache, graphs: bool, compiler: Compiler | None) -> None:
        super().__init__(policy, cache)
        self.captures, self.compiler = graphs, compiler
        self.choose = compiler(_choose, axis=0) if compiler else _choose
        self.step_number = torch.zeros(1, dtype=torch.long, device=policy.device)
        self.temperature = torch.ones((), device=policy.device)
        self._allocate(width=64)

    def _allocate(self, width: int) -> None:
        """Also drops the graphs, which hold the addresses of the buffers and of the cache."""
        zeros = partial(torch.zeros, batch_size(self.policy.backend.max_rows), device=self.policy.device)
        integers = zeros(width, dtype=torch.long), zeros(3, dtype=torch.long)
        self.buffers = _Buffers(*integers, *(zeros(self.steps, size, dtype=torch.float32) for size in (2, 3)))
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by batch size
        self._cache_size = self.cache.size

    def advance(self, rows: Sequence[Row], temperature: float) -> None:
        """Each row must have one member."""
        size, width = batch_size(len(rows)), max(len(row.pages) for row in rows)
        if width > self.buffers.table.shape[1] or self.cache.size != self._cache_size:
            self._allocate(max(2 * width, 64))
        buffers = _Buffers(*(buffer[:size] for buffer in self.buffers))
        step = self._step_of(buffers)
        inputs, numbers = np.zeros((size, 3), np.int64), np.zeros((size, self.steps, 2), np.float32)
        for index, row in enumerate(rows):
            inputs[index] = row.ids[-1], row.position, row.position + min(self.steps, row.tokens_left) - 1
            numbers[index] = row.members[0].next_numbers(self.steps)
        buffers.table[:, :width].copy_(torch.from_numpy(page_table(rows, size, width)))
        buffers.inputs.copy_(torch.from_numpy(inputs))
        buffers.numbers.copy_(torch.from_numpy(numbers))
        self.temperature.fill_(temperature)
        self.step_number.zero_()
        for _ in range(steps := min(self.steps, max(row.tokens_left for row in rows))):
            step()
        for row, drawn in zip(rows, buffers.drawn[: len(rows), :steps].tolist(), strict=True):
            row.members[0].extend(drawn)

    def _step_of(self, buffers: _Buffers) -> Callable[[], None]:
        size = len(buffers.table)
        if size not in self.graphs:
            step = partial(self._step, buffers, self._layer_forwards())
            if not self.captures:
                return step
            for tensor in (*buffers, self.step_number):  # capturing runs the step, which must touch no row's pages
                tensor.zero_()
            self.graphs[size] = capture(step, next(iter(self.graphs.values()), None))
        return self.graphs[size].replay

    def _layer_forwards(self) -> Forwards:
        """Each layer is handed its own part of the cache, so that one compiled layer can serve all."""
        compiled = self.compiler and self.compiler(run_layer, axis=0)
        owners = {module: layer for layer in self.policy.layers() for module in layer.modules()}
        return {
            (layer := owners[module]): partial(
                _decode_layer, partial(compiled, layer) if compiled else layer.forward, pools
            )
            for module, pools in self.cache.layers.items()
        }

    def _step(self, buffers: _Buffers, layers: Forwards) -> None:
        # Copies, since the compiler would also guard on the size of what a tensor is a view of.
        tokens, positions, last = (column.clone() for column in buffers.inputs.unbind(1))
        where: Any = (buffers.table.clone(), positions)  # `_decode_layer` makes the attention from this
        maybe_mark_dynamic(where[0], [0, 1])
        maybe_mark_dynamic(positions, 0)
        with patched(layers):
            hidden = self.policy.states_at(tokens[:, None].clone(), positions[:, None].clone(), where)
        numbers, head = buffers.numbers.index_select(1, self.step_number)[:, 0].clone(), self.policy.head
        drawn = self.choose(head, head.layer(hidden[:, 0]), numbers, self.temperature)
        buffers.drawn.index_copy_(1, self.step_number, drawn[:, None])
        buffers.inputs[:, 0] = drawn[:, 0]
        buffers.inputs[:, 1] = torch.minimum(positions + 1, last)
        self.step_number.add_(1)


def _decode_layer(forward: Any, pools: tuple[Tensor, Tensor], /, *args: Any, attend: Any, **more: Any) -> Any:
    for pool in pools:
        maybe_mark_dynamic(pool, 0)
    return forward(*args, attend=KernelAttention(*pools, *attend).__call__, **more)


def _choose(head: Head, raw: Tensor, numbers: Tensor, temperature: Tensor) -> Tensor:
    return draw(head.logits(raw, temperature), numbers, any_greedy=True).stacked()
