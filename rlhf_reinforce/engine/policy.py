"""The language model being trained: its output head, its weights for sampling, and its states over completions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .head import find_head
from .linear import find_siblings, fuse, patched
from .llama import is_llama, lean_forwards, sampling_stage
from .network import Network
from .packing import Family


class Policy(Network):
    def __init__(
        self, model: Any, dtype: torch.dtype, checkpointing: bool = False, batch_tokens: int | None = None
    ) -> None:
        super().__init__(model, dtype, checkpointing, batch_tokens)
        probe = torch.zeros(1, 3, dtype=torch.long, device=self.device)
        with torch.no_grad(), self.precision():
            run = partial(self.base, input_ids=probe, attention_mask=probe + 1, use_cache=False)
            self._siblings, output = find_siblings(self.linears, run)
            self.head = find_head(self.base.get_output_embeddings(), lambda: run().logits, output.logits)

    def width(self) -> int:
        """Of the states that `hidden` returns."""
        with torch.no_grad(), self.precision():
            return self.states(torch.zeros(1, 2, dtype=torch.long, device=self.device)).shape[-1]

    def training(self) -> Any:
        self.head.refresh()
        return super().training()

    @contextmanager
    def sampling(self, kept: dict[Any, Tensor] | None = None) -> Iterator[None]:
        """The context for a sampler. Adapters are merged into a second copy of the weights, if there is room."""
        self.head.refresh()
        forwards, linears = self._unmerged(), {linear.module: linear for linear in self.linears}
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

    def hidden(self, families: Sequence[Family]) -> Tensor:
        """[completion tokens, width]: the state from which the head predicts each, having seen only those before it."""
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
