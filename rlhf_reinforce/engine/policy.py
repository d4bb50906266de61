"""The language model being trained: its output head, its weights for sampling, and its states over completions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .blocks import PackedAttention
from .device import trace_memory
from .head import find_head
from .linear import find_siblings, fuse, patched
from .llama import is_llama, lean_forwards, sampling_stage
from .network import Network
from .packing import Family
from .replay import Trace
from .stem import Stem, stems


class Policy(Network):
    def __init__(
        self, model: Any, dtype: torch.dtype, checkpointing: bool = False, batch_tokens: int | None = None
    ) -> None:
        super().__init__(model, dtype, checkpointing, batch_tokens)
        probe = torch.zeros(1, 3, dtype=torch.long, device=self.device)
        with torch.no_grad(), self.precision():
            run = partial(self.base, input_ids=probe, attention_mask=probe + 1, use_cache=False)
            self._siblings, output = find_siblings(self.linears.values(), run)
            self.head = find_head(self.base.get_output_embeddings(), lambda: run().logits, output.logits)
        self.trace: Trace | None = None  # while `tracing`

    def width(self) -> int:
        """Of the states that `hidden` returns."""
        with torch.no_grad(), self.precision():
            return self.states(torch.zeros(1, 2, dtype=torch.long, device=self.device)).shape[-1]

    @contextmanager
    def tracing(self, wanted: bool) -> Iterator[None]:
        """Within this, `hidden` reuses what the sampler computed. So the weights must not change between the two."""
        # In bfloat16, merging rounds an adapter's small changes away, and only the learner's own pass has them.
        exact = self.dtype == torch.float32 and self.device.type == "cpu"
        if wanted and exact and self.fast and is_llama(self.base, self.linears):
            self.trace = self._trace
            self.trace.clear()
        try:
            yield
        finally:
            self.trace = None

    @cached_property
    def _trace(self) -> Trace:
        width = self.base.config.hidden_size
        return Trace(self.layers, trace_memory(self.size) // (4 * width * len(self.layers)), width)

    def training(self) -> Any:
        self.head.refresh()
        return super().training()

    @contextmanager
    def sampling(self, kept: dict[Any, Tensor] | None = None) -> Iterator[None]:
        """The context for a sampler. Adapters are merged into a second copy of the weights, if there is room."""
        self.head.refresh()
        forwards, linears = self._unmerged(), self.linears
        merges = bool(kept) or self.has_room_for_a_copy()
        # Weights are kept for CUDA graphs, and there the compiler fuses the model's own layers.
        lean = merges and kept is None and self.fast and is_llama(self.base, linears)
        with self.precision():  # a caller's autocast would round the merged weights
            if lean:
                forwards |= lean_forwards(self.base, linears, sampling_stage)
            for siblings in self._siblings if merges else ():
                is_head = siblings[0].module is self.head.layer
                if is_head and self.head.frozen:
                    forwards[self.head.layer] = self.head.frozen
                elif is_head or not lean:
                    forwards |= fuse(siblings, kept)
        # Other models may store tensors for later calls, and training could not use those made in inference mode.
        with torch.inference_mode() if lean else torch.no_grad(), self.running(forwards):
            yield

    def passes(self, families: Sequence[Family]) -> list[list[Family]]:
        """`micro_batches` for the learner. A replayed token takes far less memory, so a family need seldom be split."""
        passes = []
        for traced, members in groupby(families, self._is_traced):
            own = list(members)
            whole = max(len(family.prompt) + sum(map(len, family.completions)) for family in own)
            passes += self.micro_batches(own, whole if traced else 0)
        return passes

    def _is_traced(self, family: Family) -> bool:
        return self.trace is not None and self.trace.holds(family)

    def each_hidden(self, batches: Sequence[Sequence[Family]]) -> Iterator[Tensor]:
        """`hidden` of each batch. Take each one's backward pass before asking for the next, and read to the end."""
        shares = self.fast and self.attention is PackedAttention and not self._layer_forwards
        for start, run in stems(batches):
            if start and shares and not any(self._is_traced(family) for batch in run for family in batch):
                stem = Stem(self, start)
                yield from map(stem.states, run)
                stem.backward()
            else:
                yield from map(self.hidden, run)

    def hidden(self, families: Sequence[Family]) -> Tensor:
        """[completion tokens, width]: the state from which the head predicts each, having seen only those before it."""
        if self.trace and all(map(self._is_traced, families)):
            packed = self.pack(families)
            with patched(self.trace.replaying(self.base, self.linears, families, packed)):
                return self.packed_states(packed, PackedAttention(packed, self.device, keep=True))
        if self.fast:
            return self.packed_states(self.pack(families))
        # Padding on the right is harmless in any causal model, whatever state it keeps.
        pairs = [(prompt, completion) for prompt, completions in families for completion in completions]
        ids = pad_sequence([torch.tensor(prompt + completion) for prompt, completion in pairs], batch_first=True)
        starts, ends = torch.tensor([(len(p), len(p) + len(c)) for p, c in pairs]).T[:, :, None]
        columns = torch.arange(ids.shape[1])
        states = self.states(ids.to(self.device), attention_mask=(columns < ends).long().to(self.device))
        return states[((columns >= starts - 1) & (columns < ends - 1)).to(self.device)]

    def states(self, tokens: Tensor, **inputs: Any) -> Tensor:
        if isinstance(self.head.layer, nn.Identity):
            return self.base(input_ids=tokens, use_cache=False, **inputs).logits
        caught = []

        def catch(hidden: Tensor) -> Tensor:
            caught.append(hidden)
            return hidden.new_zeros(len(hidden), 0, self.head.vocab)

        with patched({self.head.layer: catch}):
            self.base(input_ids=tokens, use_cache=False, **inputs)
        return caught[0]
