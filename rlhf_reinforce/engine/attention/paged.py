"""Attention of one new token per row over the paged cache, in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cache import Cache
from .interface import Rule


class _Bags(NamedTuple):
    """What `embedding_bag` adds up: rows of a table, and where each sum starts among them."""

    rows: Tensor
    starts: Tensor

    def sums(self, table: Tensor, weights: Tensor) -> Tensor:
        return F.embedding_bag(self.rows, table, self.starts, mode="sum", per_sample_weights=weights.reshape(-1))


class PagedAttention:
    """Stores each row's new key and value, and attends over the row's pages. The cache's keys must be float32.

    Both products are weighted sums of cache rows, which `embedding_bag` computes where the rows lie. Gathering the
    pages first, for a batched product, takes several times as long.
    """

    def __init__(self, cache: Cache, table: Tensor, positions: Tensor) -> None:
        """`table` [rows, pages] lists each row's pages, and `positions` [rows] says where its new token goes."""
        self.cache, self.table, self.positions = cache, table, positions
        size = cache.layout.page_size
        self.pages, self.offsets = table.gather(1, positions[:, None] // size)[:, 0], positions % size
        self._plans: dict[tuple[object, ...], tuple[_Bags, _Bags, Tensor]] = {}  # layers of one shape share theirs

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        self.cache.write(layer, self.pages, self.offsets, k[:, :, 0], v[:, :, 0])
        keys, values = self.cache.layers[layer]
        (rows, heads, _, size), shape = q.shape, (q.shape, k.shape, rule.window)
        if shape not in self._plans:
            self._plans[shape] = self._plan(heads, k.shape[1], size, rule)
        key_bags, value_bags, mask = self._plans[shape]
        query_per_page = (q.float() * rule.scale).expand(-1, -1, self.table.shape[1], -1)
        scores = key_bags.sums(keys.flatten(0, 2), query_per_page).view(rows, heads, -1)
        weights = rule.capped(scores).add_(mask).softmax(-1)
        return value_bags.sums(values.flatten(0, 2), weights.to(values.dtype)).view(rows, 1, heads, -1)

    def _plan(self, heads: int, key_heads: int, size: int, rule: Rule) -> tuple[_Bags, _Bags, Tensor]:
        def count(end: int, step: int = 1) -> Tensor:
            return torch.arange(0, end, step, dtype=torch.int32, device=self.table.device)

        page_size = self.cache.layout.page_size
        span = self.table.shape[1] * page_size
        hidden = rule.hides(self.positions[:, None, None] - count(span))  # [rows, 1, span]
        # What is hidden is read from the scratch page, which stays in the processor's cache.
        pages = self.table.int()[:, None].masked_fill(hidden.unflatten(-1, (-1, page_size)).all(-1), 0)
        # For each row, query head and page, the number of the tile of keys, and of values, that it reads.
        tiles = (pages * key_heads + (count(heads) // (heads // key_heads))[:, None])[..., None]
        key_rows = (tiles * size + count(size)).view(-1)
        value_rows = ((tiles * page_size + count(page_size)).flatten(2) * ~hidden).view(-1)
        key_bags, value_bags = (
            _Bags(key_rows, count(len(key_rows), size)),
            _Bags(value_rows, count(len(value_rows), span)),
        )
        return key_bags, value_bags, torch.where(hidden, -torch.inf, 0.0)
