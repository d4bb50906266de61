"""The language model being trained: its states over completions, their log-probs, and its set-up for sampling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .attention.packing import TokenGroup
from .model.fused import Siblings, Store, find_siblings, fuse, sibling_forwards
from .model.head import Head, find_head, score, score_frozen
from .model.linear import find_linears
from .model.llama import lean_forwards, sampling_projection
from .model.patching import patched
from .network import Network
from .sampling.interface import Sample
from .shared_prefix import SharedPrefix, common_prefixes


@dataclass(frozen=True, eq=False, kw_only=True)
class Policy(Network):
    head: Head = Head(nn.Identity(), 0)
    siblings: Sequence[Siblings] = ()  # linear layers, grouped by the input that they share

    def traced(self) -> Self:
        """A copy with `head` and `siblings`, which are found by running the model on three tokens."""
        probe = torch.zeros(1, 3, dtype=torch.long, device=self.device)
        run = partial(self.base, input_ids=probe, attention_mask=probe + 1, use_cache=False)
        with torch.no_grad(), self.running({}, packed=False):
            siblings, output = find_siblings(self.linears().values(), run)
            head = find_head(self.base.get_output_embeddings(), lambda: run().logits, output.logits)
        return replace(self, head=head, siblings=siblings)

    def width(self) -> int:
        """Of the states that `hidden` returns."""
        with torch.no_grad(), self.running({}, packed=False):
            return self.states(torch.zeros(1, 2, dtype=torch.long, device=self.device)).shape[-1]

    def new_sampler(self) -> Sample:
        assert self.backend.sampler is not None
        return self.backend.sampler(self)

    @contextmanager
    def sampling(self, store: Store | None = None) -> Iterator[None]:
        """The context for a sampler. It sees the weights as they are on entry."""
        linears, fused = self.linears(), {}
        forwards: dict[nn.Module, Any] = {module: linear.__call__ for module, linear in linears.items()}
        with self.precision.applied():
            for modules in self.siblings:
                if all(module in linears for module in modules):
                    siblings = [linears[module] for module in modules]
                    fused[modules] = fuse(siblings, self.backend.prepack, store or (lambda _, tensor: tensor))
                    forwards |= sibling_forwards(siblings, fused[modules])
        if lean := self.is_lean(linears):
            forwards |= lean_forwards(self.base, linears, partial(sampling_projection, fused))
        # Inference mode is quicker, but its tensors cannot serve later calls, and other models' code may keep some.
        with torch.inference_mode() if lean and not store else torch.no_grad(), self.running(forwards, self.packs):
            yield

    def each_hidden(self, batches: Sequence[Sequence[TokenGroup]]) -> Iterator[Tensor]:
        """`hidden` of each batch. Take each one's backward pass before asking for the next, and read to the end."""
        for prefix, run in common_prefixes(batches):
            if prefix and self.packs and self.backend.shares_prefixes:
                shared = SharedPrefix(self, prefix)
                yield from map(shared.states, run)
                shared.backward()
            else:
                yield from map(self.hidden, run)

    def hidden(self, groups: Sequence[TokenGroup]) -> Tensor:
        """[completion tokens, width]: the state from which the head predicts each, having seen only those before it."""
        if self.packs:
            return self.packed_states(self.pack(groups))
        ids, attended, predicting = (x.to(self.device) for x in padded(groups))
        return self.states(ids, attention_mask=attended)[predicting]

    def score(self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool = False) -> Tensor:
        """[tokens, 1] log-probs in float32, or [tokens, 2] with the entropy beside each. Use it inside `training()`."""
        head, backend = self.head, self.backend
        options = (temperature, entropy, self.chunk_tokens, backend.compile_head)
        linear = next(find_linears(head.layer, self.precision.dtype_of, backend.product), None)
        if linear and linear.module is head.layer and linear.frozen:
            return score_frozen(head, linear, hidden, tokens, *options)
        return score(head, hidden, tokens, *options)

    @property
    def chunk_tokens(self) -> int:
        """How many tokens' logits may exist at once."""
        return max(16, self.backend.chunk_logits // self.head.vocab)

    @property
    def head_bytes(self) -> int:
        """On its way through the head, a logit exists in up to four float32 tensors."""
        return 16 * min(self.chunk_tokens, self.backend.pass_tokens) * self.head.vocab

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

    def forward_pass(self, sequences: Sequence[list[int]]) -> Tensor:
        return self.hidden([TokenGroup(ids[:1], [ids[1:] + ids[:1]]) for ids in sequences])


def padded(groups: Sequence[TokenGroup]) -> tuple[Tensor, Tensor, Tensor]:
    """A row for each completion: its ids after its prompt's, the attention mask, and where a state predicts its tokens.

    Padding on the right is harmless in any causal model, whatever state it keeps.
    """
    pairs = [(prompt, completion) for prompt, completions in groups for completion in completions]
    ids = pad_sequence([torch.tensor(prompt + completion[:-1]) for prompt, completion in pairs], batch_first=True)
    starts, ends = torch.tensor([(len(p) - 1, len(p) + len(c) - 1) for p, c in pairs]).T[:, :, None]
    columns = torch.arange(ids.shape[1])
    return ids, (columns < ends).long(), (columns >= starts) & (columns < ends)
