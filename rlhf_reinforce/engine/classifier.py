"""A sequence classifier's logits: packed if it is causal, and otherwise in batches of like length."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .attention.packing import TokenGroup, prompt_only, shared_length
from .network import Network

Ids = list[int]


def output_layers(model: Any) -> frozenset[nn.Module]:
    """The layers that give a classifier's logits. They compute in float32, since scores in bfloat16 would often tie."""
    body, labels = set(model.base_model.modules()), model.config.num_labels
    linears = (module for module in model.modules() if isinstance(module, nn.Linear) and module not in body)
    return frozenset(module for module in linears if module.out_features == labels)


@dataclass(frozen=True, eq=False, kw_only=True)
class Classifier(Network):
    """Each sequence gets the logits that the model's own forward pass gives it alone. Use it inside `training()`."""

    def logits(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences, labels] in float32."""
        order = sorted(range(len(sequences)), key=lambda i: sequences[i] if self.packs else [-len(sequences[i])])
        ordered = [sequences[i] for i in order]
        if self.packs:
            groups = [self._group(ids) for ids in ordered]
            # Smaller batches free no memory while a backward pass is still to come.
            batches = [groups] if torch.is_grad_enabled() else self.micro_batches(groups)
            parts = [self.base.score(self.packed_states(self.pack(batch))) for batch in batches]
        else:
            parts = [self.padded_logits(batch) for batch in self._by_length(ordered)]
        return torch.cat(parts)[torch.tensor(order).argsort()].float()

    def passes(self, pairs: Sequence[tuple[Ids, Ids]]) -> Iterator[list[tuple[Ids, Ids]]]:
        """Splits pairs, each kept whole, into what one backward pass can hold."""
        ordered = sorted(pairs) if self.packs else sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
        shapes = [TokenGroup([], [a + b[shared_length(a, b) if self.packs else 0 :]]) for a, b in ordered]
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

    def forward_pass(self, sequences: Sequence[Ids]) -> Tensor:
        return self.logits(sequences)

    def _group(self, ids: Ids) -> TokenGroup:
        """A causal classifier reads the last token that is not padding: the one that would predict a further token."""
        pad, end = self.base.config.get_text_config().pad_token_id, len(ids)
        while end > 1 and ids[end - 1] == pad:
            end -= 1
        return prompt_only(ids[:end])

    def _by_length(self, longest_first: list[Ids]) -> Iterator[list[Ids]]:
        """A batch ends once its padding would cost more than another forward pass."""
        runs: list[list[Ids]] = []
        waste, limit = 0, self.backend.pass_tokens // 16 if self.backend.pads else -1
        for ids in longest_first:
            if not runs or (waste := waste + len(runs[-1][0]) - len(ids)) > limit:
                runs.append([])
                waste = 0
            runs[-1].append(ids)
        for run in runs:
            for batch in self.micro_batches([TokenGroup([], run)]):
                yield [group.completions[0] for group in batch]

    def padded_logits(self, batch: list[Ids]) -> Tensor:
        config = self.base.config.get_text_config()
        with ExitStack() as stack:
            if config.pad_token_id is None:  # the model finds each row's end by this id, so none may end with it
                stack.callback(setattr, config, "pad_token_id", None)
                config.pad_token_id = next(token for token in count() if all(ids[-1] != token for ids in batch))
            tokens = pad_sequence([torch.tensor(ids) for ids in batch], True, config.pad_token_id)
            mask = torch.arange(tokens.shape[1]) < torch.tensor([len(ids) for ids in batch])[:, None]
            inputs = {"use_cache": False} if getattr(config, "use_cache", False) else {}
            return self.base(tokens.to(self.device), attention_mask=mask.long().to(self.device), **inputs).logits
