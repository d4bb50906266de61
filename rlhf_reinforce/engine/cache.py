"""The KV cache: pages of tokens, which the completions of a prompt share, and attention over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention import Rule

_ALL = slice(None)


def page_size(device: torch.device) -> int:
    """In tokens. Small pages waste less at a row's end, and the GPU kernel wants large tiles."""
    return 64 if device.type == "cuda" else 32


class LayerShape(NamedTuple):
    heads: int  # of keys and values
    key_size: int
    value_size: int


class Cache:
    """Per layer, keys [pages, heads, size, page] and values [pages, heads, page, size]. Page 0 is scratch space."""

    def __init__(self, shapes: Mapping[nn.Module, LayerShape], pages: int, dtype: torch.dtype, device: torch.device):
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(pages + 1, *shape, dtype=dtype, device=device)

        self.page = page = page_size(device)
        self.layers = {
            layer: (zeros(heads, key_size, page), zeros(heads, page, value_size))
            for layer, (heads, key_size, value_size) in shapes.items()
        }
        self.free = list(range(pages, 0, -1))

    def take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]

    def write(self, layer: nn.Module, pages: Tensor, offsets: Tensor, k: Tensor, v: Tensor) -> None:
        """Stores k and v [tokens, heads, size]."""
        keys, values = self.layers[layer]
        keys[pages, :, :, offsets] = k
        values[pages, :, offsets] = v


def token_bytes(shapes: Mapping[nn.Module, LayerShape], dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(heads * (keys + values) for heads, keys, values in shapes.values())


class PagedAttention:
    """One new token per row attends to the row's pages, in plain torch.

    Both products are weighted sums of cache rows, which `embedding_bag` computes where the rows lie. Gathering the
    pages first, for a batched product, takes several times as long.
    """

    def __init__(self, cache: Cache, table: Tensor, positions: Tensor, leaders: Any = _ALL, states: Any = _ALL) -> None:
        """Only the rows in `leaders` are run. Row i stores the key and value of row leaders[states[i]]."""
        self.cache, self.positions = cache, positions[leaders]
        self.states = states if len(self.positions) < len(positions) else _ALL
        self.span = (int(positions.max()) // 16 + 1) * 16  # whole vectors, for the softmax
        self.table = table[leaders, : -(-self.span // cache.page)]  # [rows, pages]
        self.last, self.offset = table.gather(1, positions[:, None] // cache.page)[:, 0], positions % cache.page
        self.plans: dict[tuple[object, ...], tuple[Tensor, ...]] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        self.cache.write(layer, self.last, self.offset, k[self.states, :, 0], v[self.states, :, 0])
        keys, values = self.cache.layers[layer]
        (rows, heads, _, size), kind = q.shape, (q.shape, k.shape, rule.window)
        if kind not in self.plans:
            self.plans[kind] = self._plan(heads, k.shape[1], size, rule, q.dtype)
        key_rows, key_starts, value_rows, value_starts, mask = self.plans[kind]
        per_page = q.expand(-1, -1, self.table.shape[1], -1).reshape(-1)
        scores = _weighted_sums(keys.flatten(0, 2), key_rows, key_starts, per_page)
        weights = rule.weights(scores.view(rows, heads, -1)[..., : self.span], mask)
        out = _weighted_sums(values.flatten(0, 2), value_rows, value_starts, weights.view(-1))
        return out.view(rows, 1, heads, -1)

    def _plan(self, heads: int, key_heads: int, size: int, rule: Rule, dtype: torch.dtype) -> tuple[Tensor, ...]:
        def count(end: int, step: int = 1) -> Tensor:
            return torch.arange(0, end, step, dtype=torch.int32, device=self.table.device)

        span, page = self.span, self.cache.page
        hidden = rule.hides(self.positions[:, None, None] - count(self.table.shape[1] * page))  # [rows, 1, tokens]
        # What is hidden is read from the scratch page, which stays in the processor's cache.
        pages = self.table.int()[:, None].masked_fill(hidden.unflatten(-1, (-1, page)).all(-1), 0)
        # For each row, query head and page, the [size, page] or [page, size] tile that it reads.
        tiles = (pages * key_heads + (count(heads) // (heads // key_heads))[:, None])[..., None]
        key_rows, hidden = (tiles * size + count(size)).view(-1), hidden[..., :span]
        value_rows = ((tiles * page + count(page)).flatten(2)[..., :span] * ~hidden).view(-1)
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return key_rows, count(len(key_rows), size), value_rows, count(len(value_rows), span), mask


def _weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, starts, per_sample_weights=weights)[0]
