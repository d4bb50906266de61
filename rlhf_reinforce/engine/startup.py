"""Chooses the fastest backend that passes the self-check on the model in hand, and sizes its passes."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from ..errors import Unsupported, UserError, describe_failure
from .backend import Backend
from .classifier import Classifier, output_layers
from .cpu.backend import cpu_backend
from .cuda.backend import cuda_backend
from .footprint import measure_footprint
from .layout import attention_shapes
from .model.llama import is_stock_llama
from .model.memory import device_memory
from .model.precision import Precision, main_dtype
from .network import Network, unwrapped
from .policy import Policy
from .sampling.generate import GenerateSampler
from .sampling.interface import Sample
from .sampling.scheduler import PagedSampler
from .selfcheck import check_classifier, check_policy

logger = logging.getLogger(__name__)
N = TypeVar("N", bound=Network)


def start_policy(
    model: Any, dtype: torch.dtype, checkpointing: bool = False, pass_tokens: int | None = None
) -> tuple[Policy, Sample]:
    policy = Policy(
        model=model,
        weights=_trained_weights(model),
        precision=Precision.of(unwrapped(model), dtype),
        backend=replace(device_backend(model, dtype), sampler=PagedSampler),
        checkpointing=checkpointing,
        pass_tokens=pass_tokens,
    ).traced()
    try:
        policy = _first_right(policy, _fast_backends(policy), check_policy)
    except Unsupported as reason:
        policy = _on_general_path(policy, str(reason))
    else:
        if policy.device.type == "cuda":
            from .cuda.speed_ups import speed_up  # slow to import

            policy = speed_up(policy)
        elif policy.device.type != "cpu":
            logger.warning(
                "On %s, plain torch runs the model: the GPU kernels and compiling need CUDA.", policy.device.type
            )
    policy = _sized(policy)
    return policy, policy.new_sampler()


def start_classifier(
    model: Any, dtype: torch.dtype, learns: bool, checkpointing: bool = False, pass_tokens: int | None = None
) -> Classifier:
    base = unwrapped(model)
    classifier = Classifier(
        model=model,
        weights=_trained_weights(model) if learns else {},
        precision=Precision.of(base, dtype, output_layers(base)),
        backend=device_backend(model, dtype),
        checkpointing=checkpointing,
        pass_tokens=pass_tokens,
    )

    def check(candidate: Classifier) -> None:
        if candidate.packs:
            attention_shapes(candidate)
        check_classifier(candidate)

    backends = _fast_backends(classifier) if hasattr(base, "score") else []
    # An encoder-decoder refuses a batch whose rows differ in their number of EOS tokens.
    for pads in [False] if base.config.is_encoder_decoder else [True, False]:
        backends.append(replace(classifier.backend, attention=None, pads=pads))
    try:
        return _sized(_first_right(classifier, backends, check))
    except Unsupported as reason:
        raise UserError(f"This model cannot be used as a sequence classifier: {reason}.") from reason


def device_backend(model: Any, dtype: torch.dtype) -> Backend:
    """Plain torch, with the products and sizes that suit the model's device."""
    device, size = unwrapped(model).device, sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
    if device.type == "cpu":
        return cpu_backend(dtype, size)
    return cuda_backend(device, size, main_dtype(model) != dtype) if device.type == "cuda" else Backend()


def _trained_weights(model: Any) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _fast_backends(network: Network) -> list[Backend]:
    lean = is_stock_llama(network.base, network.linears(), network.dtype)
    return [replace(network.backend, lean_layers=True), network.backend] if lean else [network.backend]


def _on_general_path(policy: Policy, reason: str) -> Policy:
    general = replace(policy.backend, attention=None, description=f"general, since {reason}")
    # Llama 4 scales its queries by their place in the padded row, which shows only after thousands of tokens.
    may_pad = not getattr(policy.base.config.get_text_config(), "attn_temperature_tuning", False)
    backends = [
        replace(general, pads=pads, sampler=partial(GenerateSampler, caches=caches))
        for pads, caches in [(may_pad, True), (False, True), (False, False)]
    ]
    try:
        policy = _first_right(policy, backends, check_policy)
    except Unsupported as failure:
        raise UserError(f"This model cannot be trained as a causal language model: {failure}.") from failure
    logger.warning("This model takes the general path, which is right but slower: %s.", reason)
    return policy


def _first_right(network: N, backends: Iterable[Backend], check: Callable[[N], None]) -> N:
    """The network on the first backend that passes. If none does, this raises the last one's failure."""
    for backend in backends:
        try:
            check(candidate := replace(network, backend=backend))
            return candidate
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code can fail in any way on inputs that it was not written for
            failure = error
    raise Unsupported(describe_failure(failure)) from failure


def _sized(network: N) -> N:
    """A pass may take two thirds of the memory that is free now."""
    footprint = measure_footprint(network)
    fitting = footprint.tokens_within(device_memory(network.device).free) * 2 // 3
    return replace(network, footprint=footprint, fitting_tokens=max(256, fitting))
