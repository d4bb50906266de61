"""Finds the speed-ups that this card and this model can use. Each stays only if the self-check passes with it."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported, UserError, describe_failure
from ..attention.interface import Rule
from ..attention.packed import PackedAttention
from ..attention.packing import TokenGroup, pack
from ..backend import Backend
from ..layout import attention_shapes
from ..policy import Policy
from ..selfcheck import check_policy, expected_gradient, require_agreement
from .compiling import Compiler
from .flash import FlashAttention

logger = logging.getLogger(__name__)

SPEED_UPS = {"flash": "flash attention", "kernel": "the decode kernel", "graphs": "CUDA graphs", "compile": "compiling"}
SWITCH = "RLHF_REINFORCE_WITHOUT"


def speed_up(plain: Policy) -> Policy:
    """`plain` has passed the self-check. All speed-ups are tried at once, and only if that fails one at a time."""
    unwanted = os.environ.get(SWITCH, "").replace(",", " ").split()
    if unknown := set(unwanted) - SPEED_UPS.keys():
        raise UserError(f"{SWITCH} holds {min(unknown)!r}. It takes any of {', '.join(SPEED_UPS)}.")
    logger.info("Compiling for the GPU and checking the results, which takes longest the first time.")
    wanted = [name for name in SPEED_UPS if name not in unwanted]
    on, check = _those_that_pass(wanted, partial(_check_requirements, plain)), partial(_check_results, plain)
    if on and _failure(check, on):
        on = _those_that_pass(on, check)
    return replace(plain, backend=with_speed_ups(plain.backend, on, Compiler(trusted=True)))


def with_speed_ups(plain: Backend, on: Collection[str], compiler: Compiler) -> Backend:
    backend = replace(plain, description=f"fast, with {', '.join(SPEED_UPS[name] for name in on) or 'plain torch'}")
    if "flash" in on:
        backend = replace(backend, attention=FlashAttention, shares_prefixes=False)
    if "compile" in on:  # the compiler fuses the model's own layers further than the lean layer does
        layers = partial(compiler.training_layers, with_attention="flash" in on)
        backend = replace(backend, lean_layers=False, compiled_layers=layers, compile_head=compiler.head)
    if "kernel" in on:
        from .sampler import KernelSampler  # needs Triton

        sampler = partial(KernelSampler, graphs="graphs" in on, compiler=compiler if "compile" in on else None)
        backend = replace(backend, sampler=sampler)
    return backend


def _those_that_pass(names: list[str], check: Callable[[list[str]], None]) -> list[str]:
    """Each is checked together with those before it that passed."""
    on: list[str] = []
    for name in names:
        if reason := _failure(check, [*on, name]):
            logger.warning("Going on without %s, which is right but slower: %s.", SPEED_UPS[name], reason)
        else:
            on.append(name)
    return on


def _failure(check: Callable[[list[str]], None], on: list[str]) -> str | None:
    try:
        check(on)
    except Exception as error:  # drivers, compilers and models' own code can fail in any way
        return describe_failure(error)
    return None


def _check_requirements(plain: Policy, on: list[str]) -> None:
    """Of the last one in the list."""
    name, config = on[-1], plain.base.config.get_text_config()
    if name == "flash":
        if plain.dtype != torch.bfloat16:
            raise Unsupported("it needs bfloat16")
        if getattr(config, "attn_logit_softcapping", None):
            raise Unsupported("this model caps its attention scores")
        if any(keys != values or keys % 8 or keys > 256 for _, keys, values in attention_shapes(plain).values()):
            raise Unsupported("it does not take this model's head size")
    elif name == "graphs":
        if "kernel" not in on:
            raise Unsupported("they need the decode kernel")
    elif not find_spec("triton"):
        raise Unsupported("it needs Triton, which is not installed")
    # On a card that is too old, Triton may abort where it should raise.
    elif torch.cuda.get_device_capability(plain.device)[0] < (needed := 8 if plain.dtype == torch.bfloat16 else 7):
        raise Unsupported(f"it needs a card of compute capability {needed}.0 or above")


def _check_results(plain: Policy, on: list[str]) -> None:
    _check_requirements(plain, on)
    policy = replace(plain, backend=with_speed_ups(plain.backend, on, Compiler()))
    # The probe shares one page and crosses into another. A position beyond a model's table would leave CUDA unusable.
    context = getattr(policy.base.config.get_text_config(), "max_position_embeddings", None) or 0
    length = 2 * policy.backend.page_size + 16
    length = min(length, context) if context > 0 else length
    new = min(24, length // 2)
    check_policy(policy, length - new, new)
    if "flash" in on:
        _check_window(policy)


def _check_window(policy: Policy) -> None:
    """A model's sliding window is usually far longer than the probe, so a short one is tried on its own."""
    packed, generator = pack([TokenGroup([1] * 40, [[2] * 30, [3] * 5])]), torch.Generator().manual_seed(0)
    size = next(iter(attention_shapes(policy).values())).key_size
    drawn = (torch.randn(1, heads, len(packed.tokens), size, generator=generator) for heads in (4, 2, 2))
    q, k, v = (x.to(policy.device, policy.dtype).requires_grad_() for x in drawn)

    @torch.enable_grad()
    def results(attend: Any) -> Tensor:
        out = attend(None, q, k, v, Rule(size**-0.5, 2, None))
        return torch.cat([x.detach().flatten() for x in (out, *torch.autograd.grad(out.square().sum(), (q, k, v)))])

    name, plain = "the results under a sliding window", results(PackedAttention(packed, policy.device))
    require_agreement(
        policy, {name: results(policy.attention(packed))}, lambda: {name: expected_gradient(policy, plain)}
    )
