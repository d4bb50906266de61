"""The sampler that decodes with the Triton kernel."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...rollouts import Completion
from ..attention.cache import Cache, CacheLayout
from ..layout import attention_shapes
from ..model.linear import adapter_state
from ..model.memory import device_memory
from ..policy import Policy
from ..sampling.interface import Limits, Request
from ..sampling.scheduler import Scheduler, pages_that_fit
from .compiling import Compiler
from .decoder import KernelDecoder


class KernelSampler:
    """Keeps its decoder, with the cache and the graphs, from call to call while the update fits beside them."""

    def __init__(self, policy: Policy, graphs: bool = False, compiler: Compiler | None = None) -> None:
        self.policy, self.graphs, self.compiler = policy, graphs, compiler
        self.layout = CacheLayout(attention_shapes(policy), policy.backend.page_size, policy.dtype, policy.dtype)
        self.decoder: KernelDecoder | None = None
        self.stored: dict[Any, Tensor] = {}  # the fused layers' tensors, whose addresses the graphs hold
        self._model_state: list[Any] = []
        self._pages = 0  # the cache's last size, at which a new one starts, since growing drops the graphs

    def __call__(self, requests: Sequence[Request], limits: Limits) -> list[Completion]:
        model = self.policy.model
        state = [adapter_state(model), [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]]
        if state != self._model_state:  # a graph would go on reading the old weights, or skipping the adapter
            self.release()
            self._model_state = state
        try:
            completions = self._sample(requests, limits)
        except BaseException:  # pages are left half used
            self.release()
            raise
        prompts = (request.prompt for request in requests for _ in request.seeds)
        if not self._update_fits(max(len(p) + len(c.ids) for p, c in zip(prompts, completions, strict=True))):
            self.release()
        return completions

    def release(self) -> None:
        self.decoder = None
        self.stored.clear()

    def _sample(self, requests: Sequence[Request], limits: Limits) -> list[Completion]:
        # A tensor made in a caller's inference mode could not be written to by a later call outside it.
        with torch.inference_mode(False), self.policy.sampling(self._store):
            if self.decoder is None:
                cache = Cache(self.layout, self.policy.device)
                cache.grow(min(self._pages, pages_that_fit(self.policy, cache)))
                self.decoder = KernelDecoder(self.policy, cache, self.graphs, self.compiler)
            cache = self.decoder.cache
            completions = Scheduler(self.decoder, limits, pages_that_fit(self.policy, cache)).run(requests)
        self._pages = cache.size
        return completions

    def _store(self, name: Any, tensor: Tensor) -> Tensor:
        return self.stored.setdefault(name, tensor).copy_(tensor)

    def _update_fits(self, longest: int) -> bool:
        tokens = max(longest * 3 // 2, self.policy.token_budget(longest))
        return self.policy.footprint.tokens_within(device_memory(self.policy.device).free) > tokens * 9 // 8
