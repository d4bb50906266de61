"""The fast sampler's scheduler: it admits prompts as rows and cache pages come free, and decodes until none is left."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..rollouts import Completion
from .attention import Rule
from .cache import Cache, LayerShape, page_size, token_bytes
from .decoder import Decoder
from .device import cache_memory
from .draw import Limits, Request
from .linear import patched
from .packing import Family, Pack
from .policy import Policy
from .replay import Trace


@dataclass
class _Job:
    """Completions of one prompt that begin together, and share its full pages."""

    request: Request
    shared_pages: int
    own_pages: int  # for each completion: the prompt's last, partial page and the most that it may write
    tables: list[list[int]] = field(default_factory=list)
    completions: dict[int, Completion] = field(default_factory=dict)
    slots: list[list[int]] = field(default_factory=list)  # where each one's tokens are in the trace, if there is one

    @property
    def pages(self) -> int:
        return self.shared_pages + self.own_pages * len(self.request.seeds)


@dataclass
class Sampler:
    policy: Policy
    shapes: Mapping[nn.Module, LayerShape]
    max_rows: int = 256  # beyond this a CPU gains no speed
    max_pages: int | None = None  # by default, what memory allows
    merged: dict[Any, Tensor] | None = None  # where merged weights are kept between calls, if they are

    def __call__(self, requests: Sequence[Request], limits: Limits) -> list[Completion]:
        """The completions of all the requests, in order."""
        with self.policy.sampling(self.merged):
            room = self.max_pages or self._pages_that_fit()
            jobs = [job for request in requests for job in self._jobs(request, limits, room)]
            trace = self._trace(jobs, limits)
            with patched(trace.recording() if trace else {}):
                self._run(jobs, self._decoder(jobs, limits, room), trace)
        return [job.completions[member] for job in jobs for member in range(len(job.request.seeds))]

    def _pages_that_fit(self) -> int:
        tokens = cache_memory(self.policy.device, self.policy.size) // token_bytes(self.shapes, self.policy.dtype)
        return tokens // page_size(self.policy.device)

    def _trace(self, jobs: list[_Job], limits: Limits) -> Trace | None:
        """The policy's, if it has room for the most that can come. Rounding a pass up less than doubles it."""
        most = sum(2 * len(job.request.prompt) + len(job.request.seeds) * (limits.length - 1) for job in jobs)
        return trace if (trace := self.policy.trace) and trace.has_room(most) else None

    def _jobs(self, request: Request, limits: Limits, room: int) -> list[_Job]:
        """One job, or several if the group is too large to run at once."""
        shared, rest = divmod(len(request.prompt), page := page_size(self.policy.device))
        own = -(-(rest + limits.length - 1) // page)
        size = max(1, min(self.max_rows, (room - shared) // max(own, 1)))
        parts = [request.seeds[start : start + size] for start in range(0, len(request.seeds), size)]
        return [_Job(Request(request.prompt, seeds), shared, own) for seeds in parts]

    def _decoder(self, jobs: list[_Job], limits: Limits, room: int) -> Decoder:
        seeds = [seed for job in jobs for seed in job.request.seeds]
        pages = max(min(room, sum(job.pages for job in jobs)), *(job.pages for job in jobs))
        widest = max(job.shared_pages + job.own_pages for job in jobs)
        return self._new_decoder(pages, min(self.max_rows, len(seeds)), widest, limits, None in seeds)

    def _new_decoder(self, pages: int, rows: int, width: int, limits: Limits, any_greedy: bool) -> Decoder:
        cache = Cache(self.shapes, pages, self.policy.dtype, self.policy.device)
        return Decoder(self.policy, cache, rows, width, limits, any_greedy)

    def _run(self, jobs: list[_Job], decoder: Decoder, trace: Trace | None) -> None:
        waiting, cache = deque(jobs), decoder.cache
        owners: list[tuple[_Job, int]] = []  # of each live row
        while waiting or owners:
            # Prompts are admitted several at a time, since a pass for a single one wastes the processor.
            if admitted := self._admit(waiting, decoder, least=max(1, len(owners) // 8)):
                admitted.sort(key=lambda job: job.request.prompt)  # so that like starts meet in one pass
                self._prefill(admitted, decoder, trace)
                owners += [(job, member) for job in admitted for member in range(len(job.tables))]
            else:
                decoder.advance()
                if trace:
                    for (job, member), state in zip(owners, decoder.rows.past.tolist(), strict=False):
                        job.slots[member].append(trace.latest[state])
            for row, mover, completion in decoder.retire():
                job, member = owners[row]
                job.completions[member] = completion
                if trace:
                    trace.keep(job.request.prompt, completion.ids, job.slots[member])
                last = len(job.completions) == len(job.tables)
                cache.free += job.tables[member][0 if last else job.shared_pages :]
                if mover is not None:
                    owners[row] = owners[mover]
            del owners[decoder.live :]

    def _admit(self, waiting: deque[_Job], decoder: Decoder, least: int) -> list[_Job]:
        """The waiting jobs that fit, with their pages; or none, if they would fill fewer than `least` rows."""
        fitting, rows, pages = [], 0, 0
        for job in waiting:
            if decoder.live + rows + len(job.request.seeds) > self.max_rows or pages + job.pages > len(
                decoder.cache.free
            ):
                break
            fitting.append(job)
            rows, pages = rows + len(job.request.seeds), pages + job.pages
        if rows < least and len(fitting) < len(waiting):
            return []
        for job in fitting:
            waiting.popleft()
            shared = decoder.cache.take(job.shared_pages)
            job.tables = [shared + decoder.cache.take(job.own_pages) for _ in job.request.seeds]
        return fitting

    def _prefill(self, jobs: list[_Job], decoder: Decoder, trace: Trace | None) -> None:
        """Computes each prompt once, and begins its rows."""
        queue = iter(jobs)
        for families in self.policy.micro_batches([Family(job.request.prompt, [[0]]) for job in jobs]):
            batch, packed = [next(queue) for _ in families], self.policy.pack(families)
            hidden = self._cache_prompts(batch, packed, decoder.cache)
            if trace:
                for job, places in zip(batch, packed.prompts, strict=True):
                    job.slots = [[trace.latest[place] for place in places] for _ in job.tables]
            decoder.add([job.request for job in batch], [table for job in batch for table in job.tables], hidden)

    def _cache_prompts(self, jobs: list[_Job], packed: Pack, cache: Cache) -> Tensor:
        """Returns each prompt's last hidden state."""
        writes = [  # the first row writes the shared pages; each writes its own copy of the partial one
            (tokens[position], table[position // cache.page], position % cache.page)
            for job, tokens in zip(jobs, packed.prompts, strict=True)
            for member, table in enumerate(job.tables)
            for position in range(job.shared_pages * cache.page if member else 0, len(tokens))
        ]
        sources, pages, offsets = torch.tensor(writes, device=self.policy.device).T.contiguous()
        attention = self.policy.attention(packed, self.policy.device)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            cache.write(layer, pages, offsets, *(x[0].transpose(0, 1).index_select(0, sources) for x in (k, v)))
            return attention(layer, q, k, v, rule)

        return self.policy.packed_states(packed, attend)
