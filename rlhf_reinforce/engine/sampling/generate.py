"""The general path's sampler, for any model that can `generate`. The model keeps its own state; the draws are ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList

from ...rollouts import Completion
from ..policy import Policy
from .interface import Limits, Request
from .rows import PartialCompletion, Row, draw_next


@dataclass
class GenerateSampler:
    policy: Policy
    caches: bool = True
    max_rows: int = 64

    def __call__(self, requests: Sequence[Request], limits: Limits) -> list[Completion]:
        rows = [Row(prompt, [PartialCompletion(seed, limits)]) for prompt, seeds in requests for seed in seeds]
        by_length = sorted(rows, key=lambda row: len(row.prompt))
        with self.policy.sampling():
            for _, members in groupby(by_length, lambda row: self.policy.backend.pads or len(row.prompt)):
                alike = list(members)
                for start in range(0, len(alike), self.max_rows):
                    self._generate(alike[start : start + self.max_rows], limits)
        return [row.members[0].completion() for row in rows]

    def _generate(self, rows: list[Row], limits: Limits) -> None:
        model, device = self.policy.base, self.policy.device
        prompts = [torch.tensor(row.prompt) for row in rows]

        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            tokens = draw_next(rows, logits.float() / limits.temperature)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        # `generate` fills unset options from the model's own, which may hold penalties and cut-offs.
        own, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                pad_sequence(prompts, batch_first=True, padding_side="left").to(device),
                attention_mask=pad_sequence([*map(torch.ones_like, prompts)], True, padding_side="left").to(device),
                logits_processor=LogitsProcessorList([force_our_draw]),
                max_new_tokens=limits.length,
                eos_token_id=list(limits.stop_ids) or None,
                pad_token_id=0,
                use_cache=self.caches,
            )
        finally:
            model.generation_config = own
