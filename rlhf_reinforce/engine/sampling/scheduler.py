"""The fast sampler. It admits prompts as room comes free, and takes cache pages only as tokens need them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...rollouts import Completion
from ..attention.cache import Cache, CacheLayout
from ..layout import attention_shapes
from ..model.memory import device_memory
from ..policy import Policy
from .decoder import Decoder
from .interface import Limits, Request
from .rows import PartialCompletion, Row

_PLANNED_LENGTH = 256  # what a completion is expected to reach, until it has grown to half of that


class Scheduler:
    """Runs one call's rows to their ends. If the cache fills up, the newest rows wait, and are computed again."""

    def __init__(self, decoder: Decoder, limits: Limits, max_pages: int) -> None:
        self.decoder, self.cache, self.limits, self.max_pages = decoder, decoder.cache, limits, max_pages
        self.max_rows = decoder.policy.backend.max_rows
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []

    def run(self, requests: Sequence[Request]) -> list[Completion]:
        groups = [[PartialCompletion(seed, self.limits) for seed in request.seeds] for request in requests]
        for request, group in zip(requests, groups, strict=True):
            for start in range(0, len(group), self.max_rows):
                self.waiting.append(Row(request.prompt, group[start : start + self.max_rows]))
        while self.waiting or self.running:
            if admitted := self._admit():
                self.decoder.prefill(admitted, self.limits.temperature)
                self.running += self._regroup(admitted)
            else:
                self._reserve_pages()
                self.decoder.advance(self.running, self.limits.temperature)
                self.running = self._regroup(self.running)
        return [member.completion() for group in groups for member in group]

    def _admit(self) -> list[Row]:
        """Takes the waiting rows that are likely to fit until they end. If nothing runs, the first one always does."""
        if not self.waiting:
            return []
        running = sum(len(row.members) for row in self.running)
        pages = self.cache.used + sum(map(self._planned_pages, self.running))
        count = members = 0
        for row in self.waiting:
            pages += self._planned_pages(row)
            if (running + members + len(row.members) > self.max_rows or pages > self.max_pages) and running + count:
                break
            count, members = count + 1, members + len(row.members)
        if count < len(self.waiting) and members < running // 8:  # a pass for so few would waste the processor
            return []
        # Sorted, so that rows with a common start meet in one pass.
        admitted = sorted((self.waiting.popleft() for _ in range(count)), key=lambda row: row.prompt)
        self._grow_cache(sum(self.cache.layout.pages_for(row.position + 1) for row in admitted), admitted)
        return admitted

    def _planned_pages(self, row: Row) -> int:
        return self._pages_to_reach(row, min(self.limits.length, max(_PLANNED_LENGTH, 2 * len(row.ids))))

    def _pages_to_reach(self, row: Row, length: int) -> int:
        """How many more pages a row takes if its members part now, and each grows to `length` tokens."""
        layout = self.cache.layout
        shared = max(row.position, 0) // layout.page_size
        own = layout.pages_for(len(row.prompt) + length) - shared
        return shared + own * len(row.members) - len(row.pages)

    def _reserve_pages(self) -> None:
        """Gives each running row the pages that the decoder will write next. The oldest row never has to wait."""
        while True:
            writes = [(x.pages, x.position, x.position + min(self.decoder.steps, x.tokens_left)) for x in self.running]
            needed = sum(self.cache.shortfall(*write) for write in writes)
            if self.cache.used + needed <= self.max_pages or len(self.running) == 1:
                break
            newest = self.running.pop()
            self.cache.release(newest.pages)
            self.waiting.appendleft(Row(newest.prompt, newest.members))
        self._grow_cache(needed)
        self.cache.reserve(writes)

    def _grow_cache(self, needed: int, admitted: Sequence[Row] = ()) -> None:
        """Makes `needed` pages free. The cache grows by half at a time, but not beyond what the rows could fill."""
        cache = self.cache
        if cache.used + needed > cache.size:
            most = cache.used + sum(self._pages_to_reach(row, self.limits.length) for row in (*self.running, *admitted))
            cache.grow(max(cache.used + needed, min((cache.used + needed) * 3 // 2, most, self.max_pages)))

    def _regroup(self, rows: Sequence[Row]) -> list[Row]:
        """Drops the members that are done, and parts those that drew different tokens."""
        regrouped = []
        for row in rows:
            branches: dict[int, list[PartialCompletion]] = defaultdict(list)
            for index, member in enumerate(row.members):
                if not member.done:
                    # Over several steps at once, members would part unseen. So there each has its own row.
                    branches[member.ids[-1] if self.decoder.steps == 1 else index].append(member)
            if not branches:
                self.cache.release(row.pages)
            for number, members in enumerate(branches.values()):
                regrouped.append(Row(row.prompt, members, self.cache.share(row.pages) if number else row.pages))
        return regrouped


@dataclass
class PagedSampler:
    """Samples in plain torch. Its cache lasts for one call."""

    policy: Policy

    def __post_init__(self) -> None:
        policy = self.policy
        # Scores come out in the keys' dtype, and have to be float32.
        self.layout = CacheLayout(attention_shapes(policy), policy.backend.page_size, torch.float32, policy.dtype)

    def __call__(self, requests: Sequence[Request], limits: Limits) -> list[Completion]:
        with self.policy.sampling():
            cache = Cache(self.layout, self.policy.device)
            return Scheduler(Decoder(self.policy, cache), limits, pages_that_fit(self.policy, cache)).run(requests)


def pages_that_fit(policy: Policy, cache: Cache) -> int:
    """The cache may take half of the memory that would be free without it."""
    page_bytes = cache.layout.page_bytes
    half = (device_memory(policy.device).free + cache.size * page_bytes) // 2
    return min(half, policy.backend.max_cache_bytes or half) // page_bytes
