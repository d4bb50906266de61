"""Which dtype each part of a model is stored and computed in. A stored weight is only ever widened."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from .patching import patched

_ORDINARY = (torch.float32, torch.bfloat16, torch.float16)


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # torch has no public test for the instructions in every version that we support.
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and has_instructions()


def pick_dtype(setting: str, device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    if setting != "auto":
        return getattr(torch, setting)
    # On CPU, weights stored in float32 stay so: such models (GPT-2) can have logits too large for bfloat16.
    halved = device.type != "cpu" or stored in (torch.bfloat16, torch.float16)
    return torch.bfloat16 if halved and has_bfloat16(device) else torch.float32


def is_plain(weight: Tensor) -> bool:
    """Whether it holds ordinary numbers. Quantisation packs them into bytes, or wraps them in a subclass."""
    ordinary = weight.dtype in _ORDINARY or weight.dtype in (torch.int32, torch.int64)  # such as a table of experts
    return ordinary and type(weight) is nn.Parameter


def main_dtype(model: nn.Module) -> torch.dtype:
    """The floating-point dtype, of 16 bits or more, that holds most of the model's numbers."""
    counts = Counter[torch.dtype]()
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.dtype.itemsize > 1 and "lora_" not in name:
            counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0]


def widen(model: nn.Module, keep: torch.dtype) -> None:
    """Stores 16-bit weights in float32, which holds every value exactly, unless their dtype is `keep`."""
    for weight in model.parameters():
        if is_plain(weight) and weight.dtype in (torch.bfloat16, torch.float16) and weight.dtype != keep:
            weight.data = weight.data.float()


@dataclass(frozen=True)
class Precision:
    """How a model computes in `dtype`, although some or all of its weights may be stored in float32."""

    dtype: torch.dtype
    device_type: str
    autocast: bool
    float32_modules: frozenset[nn.Module]  # such as experts' routers

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, in_float32: frozenset[nn.Module] = frozenset()) -> Self:
        """`in_float32` adds to the modules that transformers, or the model's owner, keeps in float32."""
        patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

        def is_declared(name: str) -> bool:
            return any(pattern in name.replace(".base_layer", "") for pattern in patterns)

        modules, is_narrow = set(in_float32), main_dtype(model) == dtype
        for path, module in _leaves(model):
            names = [f"{path}.{name}" for name, _ in module.named_parameters()]
            base = getattr(module, "base_layer", module)
            is_wide = type(base) is nn.Linear and base.weight.dtype == torch.float32 and not base.weight.requires_grad
            if any(map(is_declared, names)) or (is_narrow and is_wide):
                modules.add(module)
        # LoRA layers cast their own factors, and a model that declares a float32 weight has the casts for it.
        others = (w for name, w in model.named_parameters() if "lora_" not in name and not is_declared(name))
        autocast = dtype != torch.float32 and any(weight.dtype == torch.float32 for weight in others)
        return cls(dtype, model.device.type, autocast, frozenset(modules if dtype != torch.float32 else ()))

    def dtype_of(self, module: nn.Module) -> torch.dtype:
        return torch.float32 if module in self.float32_modules else self.dtype

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The context that any forward pass needs. It also shuts a caller's own autocast out."""
        wide = (x for x in self.float32_modules if any(weight.dtype == torch.float32 for weight in x.parameters()))
        exempt = wide if self.autocast else ()
        forwards = {module: partial(_without_autocast, self.device_type, module.forward) for module in exempt}
        with torch.autocast(self.device_type, self.dtype, self.autocast, cache_enabled=False), patched(forwards):
            yield


def _leaves(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A layer with its adapter counts as one leaf."""
    children = [] if isinstance(module, BaseTunerLayer) else list(module.named_children())
    if not children:
        yield path, module
    for name, child in children:
        yield from _leaves(child, f"{path}.{name}")


def _without_autocast(device_type: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    widened = [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
    with torch.autocast(device_type, enabled=False):
        return forward(*widened, **kwargs)
