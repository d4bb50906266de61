"""Switches the speed-ups on one at a time, and keeps each only if the whole self-check still passes."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError
from ..attention import Rule, Unsupported
from ..blocks import PackedAttention
from ..cache import page_size
from ..packing import Family, pack
from ..sampler import Sampler
from ..selfcheck import check, describe
from .compiling import CompiledHead, Compiler, training_forwards
from .flash import FlashAttention

logger = logging.getLogger(__name__)

SPEED_UPS = {"flash": "flash attention", "kernel": "the decode kernel", "graphs": "CUDA graphs", "compile": "compiling"}
SWITCH = "RLHF_REINFORCE_WITHOUT"
# A gradient's error as a share of its norm. Rounding stays well below it, and a wrong gradient well above.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}


@dataclass
class SpeedUps:
    plain: Sampler  # has passed the self-check
    compiler: Compiler = field(default_factory=Compiler)

    def __post_init__(self) -> None:
        self.policy, self.head = self.plain.policy, self.plain.policy.head
        # Crosses a page, after sharing one. A position beyond a model's table would leave CUDA unusable.
        context = getattr(self.policy.base.config.get_text_config(), "max_position_embeddings", None) or 0
        length = 2 * page_size(self.policy.device) + 16
        self.length = min(length, context) if context > 0 else length

    def choose(self) -> tuple[Sampler, list[str]]:
        """Sets the policy up. Returns the sampler, and the speed-ups that are on."""
        unwanted, on = os.environ.get(SWITCH, "").replace(",", " ").split(), []  # type: list[str], list[str]
        if unknown := set(unwanted) - SPEED_UPS.keys():
            raise UserError(f"{SWITCH} holds {min(unknown)!r}. It takes any of {', '.join(SPEED_UPS)}.")
        # A new adapter adds exactly 0, which would hide its part in the results.
        weights = {name: _stirred(w.data) if "lora_B" in name else w.data for name, w in self.policy.weights.items()}
        with self.policy.using(weights):
            expected = self._gradient()
            for name in (name for name in SPEED_UPS if name not in unwanted):
                try:
                    self._require(name, on)
                    self._check([*on, name], expected)
                    on.append(name)
                except Exception as error:  # drivers, compilers and models' own code can fail in any way
                    logger.warning(
                        "Going on without %s, which is right but slower: %s.", SPEED_UPS[name], describe(error)
                    )
        self.compiler.trusted = True
        return self.switch(on), on

    def switch(self, on: Collection[str]) -> Sampler:
        compiler = self.compiler if "compile" in on else None
        self.policy.attention = FlashAttention if "flash" in on else PackedAttention
        self.policy.head = CompiledHead.of(self.head, compiler) if compiler else self.head
        self.policy.train_with(training_forwards(self.policy.layers, compiler, "flash" in on) if compiler else {})
        if "kernel" not in on:
            return self.plain
        from .decoding import StaticSampler, capture  # needs Triton

        return StaticSampler(
            self.policy, self.plain.shapes, capture=capture if "graphs" in on else None, compiler=compiler
        )

    def _require(self, name: str, on: list[str]) -> None:
        sizes = {shape[1:] for shape in self.plain.shapes.values()}
        if name == "flash" and self.policy.dtype != torch.bfloat16:
            raise Unsupported("it needs bfloat16")
        if name == "flash" and any(keys != values or keys % 8 or keys > 256 for keys, values in sizes):
            raise Unsupported("it does not take this model's head size")
        if name == "graphs" and "kernel" not in on:
            raise Unsupported("they need the decode kernel")
        if name in ("kernel", "compile") and not find_spec("triton"):
            raise Unsupported("it needs Triton, which is not installed")
        if (
            name in ("kernel", "compile") and self.policy.device.type == "cuda"
        ):  # Triton may abort where it should raise
            needed = 8 if self.policy.dtype == torch.bfloat16 else 7
            if torch.cuda.get_device_capability(self.policy.device)[0] < needed:
                raise Unsupported(f"it needs a card of compute capability {needed}.0 or above")

    def _check(self, on: list[str], expected: list[Tensor]) -> None:
        sampler, new = self.switch(on), min(24, self.length // 2)
        if on[-1] == "flash":
            self._check_window()
        check(self.policy, sampler, self.length - new, new)
        self._compare("gradient", self._gradient(), expected)

    def _gradient(self) -> list[Tensor]:
        policy, third = self.policy, self.length // 3
        words = [7 * place % min(policy.head.vocab, 997) for place in range(3 * third)]
        families = [Family(words[:third], [words[third:], words[:3]]), Family(words[1:4], [words[:third]])]
        tokens = torch.tensor([t for _, own in families for ids in own for t in ids], device=policy.device)
        with torch.enable_grad(), policy.training():
            loss = policy.head.score(policy.hidden(families), tokens, 1.0).mean()
            return list(torch.autograd.grad(loss, list(policy.weights.values()), materialize_grads=True))

    def _check_window(self) -> None:
        """A model's sliding window is usually far longer than the probe, so a short one is tried on its own."""
        packed, device = pack([Family([1] * 40, [[2] * 30, [3] * 5])]), self.policy.device
        size = next(iter(self.plain.shapes.values())).key_size
        like = partial(torch.zeros, dtype=self.policy.dtype, device=device)
        q, k, v = (_stirred(like(1, heads, len(packed.tokens), size), 1.0).requires_grad_() for heads in (4, 2, 2))

        def results(attention: Callable[..., Any]) -> list[Tensor]:
            with torch.enable_grad():
                out = attention(packed, device)(None, q, k, v, Rule(size**-0.5, 2, None))
                return [out.detach(), *torch.autograd.grad(out.square().sum(), (q, k, v))]

        self._compare("result under a sliding window", results(FlashAttention), results(PackedAttention))

    def _compare(self, what: str, found: list[Tensor], expected: list[Tensor]) -> None:
        norm = torch.nn.utils.get_total_norm
        error = float(norm([(a - b).float().norm() for a, b in zip(found, expected, strict=True)]))
        if not error <= _TOLERANCE[self.policy.dtype] * (size := float(norm(expected))):
            raise Unsupported(f"the {what} differs from plain torch's by {error / max(size, 1e-30):.0%}")


def _stirred(tensor: Tensor, amount: float = 0.01) -> Tensor:
    return tensor + amount * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
