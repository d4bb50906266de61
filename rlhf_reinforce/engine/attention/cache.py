"""The KV cache: a pool of pages that grows on demand. Sequences with a common start share its pages."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class LayerShape(NamedTuple):
    heads: int  # of keys and values
    key_size: int
    value_size: int


class CacheLayout(NamedTuple):
    shapes: Mapping[nn.Module, LayerShape]
    page_size: int  # in tokens
    key_dtype: torch.dtype
    value_dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        key, value = self.key_dtype.itemsize, self.value_dtype.itemsize
        return self.page_size * sum(x.heads * (x.key_size * key + x.value_size * value) for x in self.shapes.values())

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Cache:
    """Per layer, keys [pages, heads, size, page size] and values [pages, heads, page size, size].

    Page 0 is scratch space, for rows that only fill a batch up. A page is free once no sequence uses it.
    """

    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.layers = {
            layer: (
                torch.zeros(1, heads, key_size, layout.page_size, dtype=layout.key_dtype, device=device),
                torch.zeros(1, heads, layout.page_size, value_size, dtype=layout.value_dtype, device=device),
            )
            for layer, (heads, key_size, value_size) in layout.shapes.items()
        }
        self.size = 0  # in pages, without the scratch page
        self._users = [0]  # how many sequences use each page
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def grow(self, size: int) -> None:
        """A layer at a time, so that the old pool and the new one never both exist whole."""
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = _extended(keys, size + 1), _extended(values, size + 1)
        self._free[:0] = range(size, self.size, -1)
        self._users += [0] * (size - self.size)
        self.size = size

    def take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def share(self, pages: Sequence[int]) -> list[int]:
        """The same pages, for one more sequence."""
        for page in pages:
            self._users[page] += 1
        return list(pages)

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def shortfall(self, pages: list[int], start: int, end: int) -> int:
        """The most free pages that `reserve` takes for this sequence."""
        return self.layout.pages_for(end) - len(pages) + self._is_shared(pages, start)

    def reserve(self, writes: Sequence[tuple[list[int], int, int]]) -> None:
        """Changes each sequence's list of pages so that it can write its positions start..end-1.

        A sequence that is about to write to a shared page gets its own copy of it.
        """
        sources, copies = [], []
        for pages, start, end in writes:
            if self._is_shared(pages, start):
                at = start // self.layout.page_size
                sources.append(pages[at])
                self.release([pages[at]])
                pages[at] = self.take()
                copies.append(pages[at])
            pages += [self.take() for _ in range(self.layout.pages_for(end) - len(pages))]
        if copies:
            source, target = torch.tensor([sources, copies], device=self.device)
            for pool in (pool for pair in self.layers.values() for pool in pair):
                pool.index_copy_(0, target, pool.index_select(0, source))

    def _is_shared(self, pages: list[int], position: int) -> bool:
        at = position // self.layout.page_size
        return at < len(pages) and self._users[pages[at]] > 1

    def write(self, layer: nn.Module, pages: Tensor, offsets: Tensor, k: Tensor, v: Tensor) -> None:
        """Stores k and v [tokens, heads, size]."""
        keys, values = self.layers[layer]
        keys[pages, :, :, offsets] = k.to(keys.dtype)
        values[pages, :, offsets] = v


def _extended(pool: Tensor, pages: int) -> Tensor:
    """New pages hold zeros, since attention multiplies what it must not see by 0, and that has to be finite."""
    larger = pool.new_empty(pages, *pool.shape[1:])
    larger[: len(pool)] = pool
    larger[len(pool) :] = 0
    return larger
