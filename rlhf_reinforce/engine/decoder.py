"""The completions being written, a row each, and the step that adds a token to all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rollouts import Completion
from .cache import Cache, PagedAttention
from .draw import Limits, Request, draw, random_numbers
from .policy import Policy


class Rows(NamedTuple):
    """Preallocated. The live rows come first, so a step works on a slice."""

    table: Tensor  # [rows, pages]: the cache pages that hold its tokens
    start: Tensor  # [rows]: the prompt's length
    length: Tensor  # [rows]: tokens drawn so far
    done: Tensor  # [rows]
    past: Tensor  # [rows]: a label, shared by rows that agree in all but their last token; after a step, its row run
    numbers: Tensor  # [rows, limit, 2]
    tokens: Tensor  # [rows, limit]
    logprobs: Tensor  # [rows, limit]
    entropy: Tensor  # [rows], summed over the tokens

    def part(self, start: int, end: int) -> "Rows":
        return Rows(*(field[start:end] for field in self))


class Decoder:
    def __init__(self, policy: Policy, cache: Cache, rows: int, pages: int, limits: Limits, any_greedy: bool) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(rows, *shape, dtype=dtype, device=policy.device)

        self.policy, self.cache, self.limits, self.any_greedy = policy, cache, limits, any_greedy
        self.stop_ids = torch.tensor(limits.stop_ids, dtype=torch.long, device=policy.device)
        self.rows = Rows(
            table=zeros(pages),
            start=zeros(),
            length=zeros(),
            done=zeros(dtype=torch.bool),
            past=zeros(),
            numbers=zeros(limits.length, 2, dtype=torch.float32),
            tokens=zeros(limits.length),
            logprobs=zeros(limits.length, dtype=torch.float32),
            entropy=zeros(dtype=torch.float32),
        )
        self.live = 0
        self._unused_label = rows  # a step numbers its rows' labels from 0

    def add(self, requests: Sequence[Request], tables: list[list[int]], hidden: Tensor) -> None:
        """Begins a row for each seed, and draws its first token from its prompt's last `hidden` state."""
        seeds = [seed for request in requests for seed in request.seeds]
        owners = [index for index, request in enumerate(requests) for _ in request.seeds]
        rows, states = self.rows.part(self.live, self.live + len(seeds)), torch.tensor(owners, device=hidden.device)
        for field in rows:
            field.zero_()
        rows.table.copy_(torch.tensor([table + [0] * (rows.table.shape[1] - len(table)) for table in tables]))
        rows.start.copy_(torch.tensor([len(requests[owner].prompt) for owner in owners]))
        rows.past.copy_(self._unused_label + states)
        rows.numbers.copy_(random_numbers(seeds, self.limits.length))
        self._draw(rows, hidden, states)
        self.live += len(seeds)
        self._unused_label += len(requests)

    def advance(self) -> None:
        """Adds a token to each live row."""
        self._step(self.rows.part(0, self.live))

    def retire(self) -> list[tuple[int, int | None, Completion]]:
        """Takes the finished rows out: each one's place, the row that moved there if any, and its completion."""
        done = self.rows.done[: self.live].nonzero()[:, 0].tolist()
        if not done:
            return []
        rows, self.live = self.rows, self.live - len(done)
        lengths, entropies = rows.length[done].tolist(), rows.entropy[done].tolist()
        tokens, logprobs = (field[done, : max(lengths)].tolist() for field in (rows.tokens, rows.logprobs))
        completions = [
            Completion(ids[:n], scores[:n], entropy / n, finished=ids[n - 1] in self.limits.stop_ids)
            for n, ids, scores, entropy in zip(lengths, tokens, logprobs, entropies, strict=True)
        ]
        movers = sorted(set(range(self.live, self.live + len(done))) - set(done))
        for field in rows:
            field[done[: len(movers)]] = field[movers]
        return list(zip(done, [*movers, *[None] * (len(done) - len(movers))], completions, strict=True))

    def _step(self, rows: Rows) -> None:
        """Rows that have written the same so far run through the model as one. A trained policy has many."""
        last = rows.length[:, None] - 1
        tokens, positions = rows.tokens.gather(1, last), rows.start[:, None] + last
        leaders, states = _distinct(rows.past * self.policy.head.vocab + tokens[:, 0])
        rows.past.copy_(states)
        attend = PagedAttention(self.cache, rows.table, positions[:, 0], leaders, states)
        hidden = self.policy.fast_states(tokens[leaders], positions[leaders], attend)
        self._draw(rows, hidden[:, 0], states)

    def _draw(self, rows: Rows, hidden: Tensor, states: Tensor) -> None:
        """Row i draws from hidden[states[i]]."""
        head = self.policy.head
        for start in range(0, len(states), size := head.chunk_tokens(hidden.device)):
            leaders, own = _distinct(states[start : start + size])
            logits = head.logits(hidden[states[start + leaders]], self.limits.temperature)
            self._emit(rows.part(start, start + size), logits if len(leaders) == len(own) else logits[own])

    def _emit(self, rows: Rows, logits: Tensor) -> None:
        at = rows.length[:, None]
        token, logprob, entropy = draw(
            logits, rows.numbers.gather(1, at[:, None].expand(-1, 1, 2))[:, 0], self.any_greedy
        )
        rows.tokens.scatter_(1, at, token[:, None])
        rows.logprobs.scatter_(1, at, logprob[:, None])
        rows.entropy.add_(entropy)
        rows.length.add_(1)
        rows.done.copy_((token[:, None] == self.stop_ids).any(1) | (rows.length == self.limits.length))


def _distinct(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Where each label first appears, in order, and for each place which of those has its label."""
    firsts = (labels[:, None] == labels).byte().argmax(1)
    return firsts.unique(return_inverse=True)
