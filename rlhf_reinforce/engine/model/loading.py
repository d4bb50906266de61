"""Loads and saves a model, and makes some of its weights trainable, always in float32."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from ...config import Settings
from ...errors import UserError, refuse_if_gated
from .embeddings import fit_embeddings
from .precision import is_plain, main_dtype, pick_dtype, widen

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)


def load_model(
    model: Any,
    settings: Settings,
    device: torch.device,
    auto: Any = AutoModelForCausalLM,
    learns: bool = True,
    **options: Any,
) -> tuple[Any, torch.dtype]:
    """A model from a name or a folder, or the loaded one given, on `device`; and the dtype to compute in."""
    if isinstance(model, str):
        dtype = pick_dtype(settings.dtype, device, model_config(model).dtype)
        with _explaining(model):
            model = auto.from_pretrained(model, dtype=dtype if settings.lora_r else torch.float32, **options)
    else:
        keeps = settings.dtype == "auto" and main_dtype(model) in (torch.float32, torch.bfloat16)
        dtype = main_dtype(model) if keeps else pick_dtype(settings.dtype, device, None)
    if learns:
        _require_plain_weights(model)
    if settings.lora_r and dtype == torch.bfloat16 and main_dtype(model) == torch.float16:
        logger.warning(
            "The model is in float16, which bfloat16 cannot hold exactly, so its weights are widened to float32. "
            "Load it in bfloat16 to halve their memory."
        )
    # Weights are never rounded. Those that are wider than `dtype` are cast each time they are used.
    widen(model, keep=dtype if settings.lora_r else torch.float32)
    return model.to(device).eval(), dtype


def _require_plain_weights(model: Any) -> None:
    name = next((name for name, weight in model.named_parameters() if not is_plain(weight)), None)
    if name or getattr(model, "is_quantized", False):
        example = f" (`{name}` holds {model.get_parameter(name).dtype})" if name else ""
        raise UserError(
            f"A model whose weights are quantised, or not plain 16- or 32-bit numbers, cannot be trained{example}: "
            "its gradient would be wrong. Load it in bfloat16 or float32, without quantisation."
        )


def model_config(model: Any) -> Any:
    """The transformers config of a name, a folder or a loaded model."""
    if not isinstance(model, str):
        return model.config
    if Path(model, "adapter_config.json").exists():
        raise UserError(f"`model` is {model}, which holds an adapter. Give it as `adapter`, and its base as `model`.")
    with _explaining(model):
        return AutoConfig.from_pretrained(model)


@contextmanager
def _explaining(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        refuse_if_gated(error, model)
        raise UserError(f"Cannot load `model` {model!r}: {str(error).splitlines()[0]}") from None


def make_trainable(model: Any, settings: Settings, adapter: str | None = None, task: str = "CAUSAL_LM") -> Any:
    """Adds LoRA layers to `model` in place, or at `lora_r: 0` unfreezes all of it."""
    if isinstance(model, PeftModel):
        if adapter or not settings.lora_r:
            raise UserError("The model already has an adapter, so neither `adapter` nor `lora_r: 0` can apply.")
        require_live_adapter(model, {})
        model.set_requires_grad(model.active_adapter)
    elif not settings.lora_r:
        model.requires_grad_(True)
    elif hasattr(model, "peft_config"):
        raise UserError("This model already has LoRA layers. Pass the `PeftModel` (`trainer.model`), or load it anew.")
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            model = load_adapter(model, adapter, is_trainable=True) if adapter else _new_adapter(model, settings, task)
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise UserError("Prompt-learning adapters cannot be trained here. Use a LoRA adapter.")
    halved = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype != torch.float32]
    for weight in halved:
        weight.data = weight.data.float()
    if adapter and halved:  # peft rounded the adapter's biases and whole modules to the model's dtype
        model.load_adapter(adapter, model.active_adapter, is_trainable=True)
    return model.eval()


def as_loaded(settings: S, model: Any, is_new: bool) -> S:
    """The settings with the shape of the model's adapter. A new one's layers stay as the settings name them."""
    lora: Any = model.active_peft_config if settings.lora_r else None
    if is_new or not hasattr(lora, "lora_alpha"):
        return settings
    targets = lora.target_modules if isinstance(lora.target_modules, str) else sorted(lora.target_modules)
    return settings.replace(lora_r=lora.r, lora_alpha=lora.lora_alpha, lora_target_modules=targets)


def require_live_adapter(model: Any, trained: Mapping[str, torch.Tensor]) -> None:
    """An adapter that peft has merged, disabled or set aside is not in the forward pass, and would get no gradient."""
    for layer in (module for module in model.modules() if isinstance(module, BaseTunerLayer)):
        if layer.merged:
            raise UserError(
                "The adapter is merged into the weights, so it cannot learn. Call `unmerge_adapter()` first."
            )
        if layer.disable_adapters:
            raise UserError("The adapter is disabled, so it cannot learn. Train outside `disable_adapter()`.")
    if frozen := next((name for name, weight in trained.items() if not weight.requires_grad), None):
        raise UserError(
            f"`{frozen}` has been frozen since this trainer was made, perhaps by `set_adapter`. Undo that, or make a "
            "new trainer."
        )


def load_adapter(model: Any, adapter: str, **options: Any) -> Any:
    """With the embeddings that it brings, whatever their size."""
    try:
        fit_embeddings(model, adapter)
        adapted = PeftModel.from_pretrained(model, adapter, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        refuse_if_gated(error, adapter)
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise UserError(f"Cannot load `adapter` {adapter!r} onto this model: {cause}") from None
    if model.name_or_path:  # the base may have moved since the adapter was saved
        adapted.active_peft_config.base_model_name_or_path = model.name_or_path
    return adapted


def _new_adapter(model: Any, settings: Settings, task: str) -> Any:
    lora = LoraConfig(
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        target_modules=settings.lora_target_modules,
        exclude_modules=list(_unadaptable(model)) or None if settings.lora_target_modules == "all-linear" else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type=task,
    )
    try:
        return get_peft_model(model, lora)
    except ValueError as error:
        raise UserError(f"`lora_target_modules` does not suit this model: {error}") from None


@torch.no_grad()
def _unadaptable(model: Any) -> Iterator[str]:
    """Layers that peft counts as linear, but then refuses (a Mamba mixer's output) or breaks (some expert routers)."""
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Mixer") and hasattr(module, "out_proj"):
            yield f"{name}.out_proj"
        elif isinstance(module, torch.nn.Linear) and type(module).__module__.startswith("transformers.models."):
            try:
                plain = module(module.weight.new_zeros(1, module.in_features)).shape == (1, module.out_features)
            except (AttributeError, RuntimeError, TypeError):
                plain = False
            if not plain:
                yield name
