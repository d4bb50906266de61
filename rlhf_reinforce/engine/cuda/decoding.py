"""Decoding at a few fixed batch sizes, in CUDA graphs, with several steps between looks at the result."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic

from ...rollouts import Completion
from ..cache import Cache
from ..decoder import Decoder, Rows
from ..draw import Limits, Request, draw
from ..head import Head
from ..linear import patched
from ..sampler import Sampler
from .compiling import Compiler, run_layer
from .kernel import KernelAttention

Step = Callable[[], None]
BURST = 16  # steps


def batch_size(rows: int) -> int:
    """8, 16, 32, and then multiples of 64."""
    return max(8, 1 << (rows - 1).bit_length()) if rows < 64 else -(-rows // 64) * 64


def capture(step: Step, graphs: list[Any]) -> Step:
    """Runs `step` twice, then records it. It shares its working memory with the other `graphs`, and joins them."""
    step()  # compiling and tuning must not be recorded
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        # A step that waits for the device fails here, harmlessly. A failed capture can leave CUDA unusable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=graphs[0].pool() if graphs else None, capture_error_mode="thread_local"):
        step()
    graphs.append(graph)
    return graph.replay


class StaticDecoder(Decoder):
    """A step has fixed shapes and addresses, and never waits for the device. Rows that are done sit it out."""

    def __init__(self, sampler: "StaticSampler", pages: int, rows: int, width: int, limits: Limits) -> None:
        policy, compiler = sampler.policy, sampler.compiler or (lambda function, axis: function)
        super().__init__(policy, Cache(sampler.shapes, pages, policy.dtype, policy.device), rows, width, limits, True)
        self.pages, self.capture = pages, sampler.capture
        self.temperature = torch.tensor(float(limits.temperature), device=policy.device)
        self.choose, compiled = compiler(_choose, 0), compiler(run_layer, 0)
        owners = {module: layer for layer in policy.layers for module in layer.modules()}
        self.forwards = {
            owners[module]: partial(_decode_layer, compiled, owners[module], tensors)
            for module, tensors in self.cache.layers.items()
        }
        self.graphs: list[Any] = []
        self.replays: dict[int, Step] = {}  # by batch size

    def advance(self) -> None:
        """Adds up to BURST tokens to each live row."""
        size = batch_size(self.live)
        self.rows.done[self.live : size] = True
        step: Step = partial(self._step, self.rows.part(0, size))
        steps = min(BURST, self.limits.length - int(self.rows.length[: self.live].min()))
        if self.capture and size not in self.replays:
            self.replays[size] = self.capture(step, self.graphs)
        for _ in range(steps):
            self.replays.get(size, step)()

    def _step(self, rows: Rows) -> None:
        # An idle row reads and writes position 0 of the scratch page: its own pages may be another's by now.
        busy = ~rows.done[:, None]
        at = rows.length[:, None] * busy
        last = (at - 1).clamp_min(0)
        positions, table = rows.start[:, None] * busy + last, rows.table * busy
        where: Any = (table, positions[:, 0].clone())  # each layer adds its own cache
        maybe_mark_dynamic(table, [0, 1])
        maybe_mark_dynamic(where[1], 0)
        with patched(self.forwards):
            hidden = self.policy.fast_states(rows.tokens.gather(1, last), positions, where)
        numbers = rows.numbers.gather(1, at[:, None].expand(-1, 1, 2))[:, 0].clone()
        raw = self.policy.head.layer(hidden[:, 0])
        token, logprob, entropy = (x[:, None] for x in self.choose(self.policy.head, raw, numbers, self.temperature))
        for record, new in ((rows.tokens, token), (rows.logprobs, logprob)):
            record.scatter_(1, at, new.where(busy, record[:, :1]))
        rows.entropy.add_(entropy.where(busy, 0)[:, 0])
        rows.length.add_(busy[:, 0])
        rows.done.logical_or_((token == self.stop_ids).any(1) | (rows.length == self.limits.length))


def _decode_layer(
    run: Any, layer: nn.Module, cache: tuple[Tensor, ...], /, *args: Any, attend: Any, **more: Any
) -> Any:
    for tensor in cache:
        maybe_mark_dynamic(tensor, 0)
    return run(layer, *args, attend=KernelAttention(*cache, *attend).__call__, **more)


def _choose(head: Head, raw: Tensor, numbers: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return draw(head.finish(raw) / temperature, numbers, any_greedy=True)


@dataclass
class StaticSampler(Sampler):
    """Keeps its decoder, with the graphs, the cache and the merged weights, from call to call while memory allows."""

    max_rows: int = 512
    merged: dict[Any, Tensor] = field(default_factory=dict)
    capture: Callable[[Step, list[Any]], Step] | None = None
    compiler: Compiler | None = None
    decoder: StaticDecoder | None = None
    addresses: list[int] = field(default_factory=list)  # of the weights that the graphs read

    def __call__(self, requests: Sequence[Request], limits: Limits) -> list[Completion]:
        try:
            completions = super().__call__(requests, limits)
        except BaseException:  # rows and pages are left half used
            self.release()
            raise
        lengths = iter(len(completion.ids) for completion in completions)
        longest = max(len(request.prompt) + next(lengths) for request in requests for _ in request.seeds)
        if not self.policy.has_room_to_update(longest):
            self.release()
        return completions

    def release(self) -> None:
        self.decoder = None
        self.merged.clear()

    def _trace(self, *_: Any) -> None:
        """Its steps run idle rows too, and a graph's replay would record nothing."""

    def _pages_that_fit(self) -> int:
        return super()._pages_that_fit() + (self.decoder.pages // 2 if self.decoder else 0)

    def _new_decoder(self, pages: int, rows: int, width: int, limits: Limits, any_greedy: bool) -> Decoder:
        model, rows = self.policy.model, batch_size(rows)
        addresses = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers(), self.merged.values())]
        if old := self.decoder:
            fits = pages <= old.pages and rows <= len(old.rows.table) and width <= old.rows.table.shape[1]
            if fits and old.limits == limits and addresses == self.addresses:
                return old
        # The old cache goes first. The new one has room to spare, since the next step's prompts may be longer.
        room, old, self.decoder = self.max_pages or self._pages_that_fit(), None, None
        self.decoder = StaticDecoder(self, max(pages, min(room, pages * 5 // 4)), rows, 2 * width + 2, limits)
        self.addresses = addresses
        return self.decoder
