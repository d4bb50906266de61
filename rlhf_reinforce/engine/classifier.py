"""A sequence classifier's logits: packed if it is causal, and otherwise in batches of like length."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from itertools import count, islice
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .device import best_batch_tokens
from .linear import Linear
from .network import Network
from .packing import Family, shared_length
from .selfcheck import TOLERANCE, layer_shapes

Ids = list[int]


class _Output(Linear):
    """Stays in float32, since scores in bfloat16 would often tie."""

    def __call__(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().__call__(x)


class Classifier(Network):
    """Each sequence gets the logits that the model's own forward pass gives it alone. Use it inside `training()`."""

    def __init__(
        self, model: Any, dtype: torch.dtype, checkpointing: bool = False, batch_tokens: int | None = None
    ) -> None:
        super().__init__(model, dtype, checkpointing, batch_tokens)
        base = self.base
        body = set(base.base_model.modules())
        for x in self.linears.values():
            if x.module not in body and len(x.weight) == base.config.num_labels:
                self.linears[x.module] = _Output(x.module, x.base, torch.float32, x.down, x.up, x.scale)
        self.text_config = base.config.get_text_config()
        with suppress(Exception):  # a model's own code can fail in any way on inputs that it was not written for
            self.fast = hasattr(base, "score") and self._packs_rightly()

    def logits(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences, labels] in float32."""
        order = sorted(range(len(sequences)), key=lambda i: sequences[i] if self.fast else [-len(sequences[i])])
        ordered = [sequences[i] for i in order]
        if self.fast:
            families = [self._family(ids) for ids in ordered]
            # Smaller batches free no memory while a backward pass is still to come.
            batches = [families] if torch.is_grad_enabled() else self.micro_batches(families)
            parts = [self.base.score(self.packed_states(self.pack(batch))) for batch in batches]
        else:
            parts = [self._padded(batch) for batch in self._by_length(ordered)]
        return torch.cat(parts)[torch.tensor(order).argsort()].float()

    def passes(self, pairs: Sequence[tuple[Ids, Ids]]) -> Iterator[list[tuple[Ids, Ids]]]:
        """Splits pairs, each kept whole, into what one backward pass can hold."""
        ordered = sorted(pairs) if self.fast else sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
        shapes = [Family([], [a + b[shared_length(a, b) if self.fast else 0 :]]) for a, b in ordered]
        queue = iter(ordered)
        return (list(islice(queue, len(batch))) for batch in self.micro_batches(shapes))

    def merged(self) -> Any:
        """A plain transformers model. Adapters go into a float32 copy, since bfloat16 would round them away."""
        if not isinstance(self.model, PeftModel):
            return self.model
        copies = {id(w): nn.Parameter(w.detach().to("cpu", torch.float32, copy=True)) for w in self.model.parameters()}
        return deepcopy(self.model, copies).merge_and_unload()

    def states(self, tokens: Tensor, **inputs: Any) -> Tensor:
        return self.base.base_model(input_ids=tokens, use_cache=False, **inputs).last_hidden_state

    def _family(self, ids: Ids) -> Family:
        """A causal classifier reads the last token that is not padding: the one that would predict a further token."""
        pad = self.text_config.pad_token_id
        return Family(ids[: next((end for end in range(len(ids), 0, -1) if ids[end - 1] != pad), 1)], [[0]])

    def _by_length(self, longest_first: list[Ids]) -> Iterator[list[Ids]]:
        """A batch ends once its padding would cost more than another forward pass."""
        runs: list[list[Ids]] = []
        # An encoder-decoder refuses a batch whose rows differ in their number of EOS tokens.
        waste, limit = 0, -1 if self.base.config.is_encoder_decoder else best_batch_tokens(self.device) // 16
        for ids in longest_first:
            if not runs or (waste := waste + len(runs[-1][0]) - len(ids)) > limit:
                runs.append([])
                waste = 0
            runs[-1].append(ids)
        for run in runs:
            for batch in self.micro_batches([Family([], run)]):
                yield [family.completions[0] for family in batch]

    def _padded(self, batch: list[Ids]) -> Tensor:
        config = self.text_config
        with ExitStack() as stack:
            if config.pad_token_id is None:  # the model finds each row's end by this id, so none may end with it
                stack.callback(setattr, config, "pad_token_id", None)
                config.pad_token_id = next(token for token in count() if all(ids[-1] != token for ids in batch))
            tokens = pad_sequence([torch.tensor(ids) for ids in batch], True, config.pad_token_id)
            mask = torch.arange(tokens.shape[1]) < torch.tensor([len(ids) for ids in batch])[:, None]
            inputs = {"use_cache": False} if getattr(config, "use_cache", False) else {}
            return self.base(tokens.to(self.device), attention_mask=mask.long().to(self.device), **inputs).logits

    @torch.no_grad()
    def _packs_rightly(self) -> bool:
        # Not the first ids, which are often untrained, and make rounding errors grow.
        drawn = torch.randint(min(self.text_config.vocab_size, 1000), (14,), generator=torch.Generator().manual_seed(0))
        words = [token for token in drawn.tolist() if token != self.text_config.pad_token_id]
        probes, seen = [words[:9], words[:2] + words[9:11]], []  # uneven, with a common start
        with self.training(), self.base.score.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])):
            logits = torch.cat([self._padded([ids]) for ids in probes])
        try:
            self.fast = True
            layer_shapes(self)
            with self.training():
                states, plain = self.packed_states(self.pack([*map(self._family, probes)])), torch.stack(seen)
                reads_last = torch.allclose(self.base.score(plain), logits, rtol=0.01, atol=1e-4)
            return reads_last and bool((states - plain).norm() <= TOLERANCE[self.dtype] * plain.norm())
        finally:
            self.fast = False
