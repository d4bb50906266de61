"""Runs rows through the model: their prompts into the cache, and then one token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..attention.cache import Cache
from ..attention.interface import Rule
from ..attention.packing import Pack, prompt_only
from ..attention.paged import PagedAttention
from ..model.head import cache_sized_rows
from ..policy import Policy
from .rows import Row, draw_next, page_table


class Decoder:
    """Decodes in plain torch."""

    steps = 1  # the most tokens that `advance` adds to a row

    def __init__(self, policy: Policy, cache: Cache) -> None:
        self.policy, self.cache = policy, cache

    def prefill(self, rows: Sequence[Row], temperature: float) -> None:
        """Gives rows their pages, computes all their tokens so far, and adds the next token to each member."""
        queue = iter(rows)
        for groups in self.policy.micro_batches([prompt_only(row.prompt + row.ids) for row in rows]):
            batch = [next(queue) for _ in groups]
            self._draw(batch, self._fill_cache(batch, self.policy.pack(groups)), temperature)

    def advance(self, rows: Sequence[Row], temperature: float) -> None:
        """Adds up to `steps` tokens to each member. The rows' pages must have room for them."""
        device, size = self.policy.device, _batch_size(len(rows))
        table = torch.from_numpy(page_table(rows, size, max(len(row.pages) for row in rows))).to(device)
        inputs = [(row.ids[-1], row.position) for row in rows] + [(0, 0)] * (size - len(rows))
        tokens, positions = torch.tensor(inputs, device=device).T.contiguous()
        hidden = self.policy.states_at(
            tokens[:, None], positions[:, None], PagedAttention(self.cache, table, positions)
        )
        self._draw(rows, hidden[:, 0], temperature)

    def _fill_cache(self, rows: Sequence[Row], packed: Pack) -> Tensor:
        """Returns each row's last hidden state. Rows share the pages of a common start, such as a system prompt."""
        page_size = self.cache.layout.page_size
        pages_by_end: dict[int, int] = {}  # the place of a page's last token in the pack tells all that it holds
        writes = []
        for row, places in zip(rows, packed.prompts, strict=True):
            for start in range(0, len(places), page_size):
                own = places[start : start + page_size]
                if own[-1] in pages_by_end:
                    row.pages += self.cache.share([pages_by_end[own[-1]]])
                else:
                    row.pages.append(pages_by_end.setdefault(own[-1], self.cache.take()))
                    writes += [(place, row.pages[-1], offset) for offset, place in enumerate(own)]
        sources, pages, offsets = torch.tensor(writes, device=self.policy.device).T.contiguous()
        attention = self.policy.attention(packed)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            self.cache.write(layer, pages, offsets, *(x[0].transpose(0, 1).index_select(0, sources) for x in (k, v)))
            return attention(layer, q, k, v, rule)

        return self.policy.packed_states(packed, attend)

    def _draw(self, rows: Sequence[Row], hidden: Tensor, temperature: float) -> None:
        """Each member draws from its row's state. `hidden` may have filler rows at its end."""
        head, size = self.policy.head, self.policy.chunk_tokens
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            raw = head.layer(hidden[start : start + size])[: len(chunk)]
            for part in cache_sized_rows(raw):
                draw_next(chunk[part], head.logits(raw[part], temperature))


def _batch_size(rows: int) -> int:
    """Filler rows keep the number of shapes small, since a kernel is built or picked for each."""
    multiple = 1 if rows < 4 else 4 if rows < 32 else 8 if rows < 128 else 16
    return rows + -rows % multiple
