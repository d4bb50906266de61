"""What every kind of training run is set up with, and how bad settings are reported."""

import re
from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..errors import UserError, suggest

Location = Annotated[str | None, BeforeValidator(lambda value: fspath(value) if isinstance(value, PathLike) else value)]
AsList = BeforeValidator(lambda value: [value] if isinstance(value, str | int | dict) else value)
# peft takes any text for a pattern of the whole path, which `q_proj` does not match.
AsNames = BeforeValidator(lambda v: re.findall(r"\w+", v) if isinstance(v, str) and re.fullmatch(r"[\w, ]+", v) else v)
Layers = Annotated[list[str] | str, AsNames]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    """The fields that policy training and reward-model training share."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    model: Location = setting(None, "Hub name or folder of the model.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "What to compute in, and to load frozen weights in. `auto` takes bfloat16 where the processor has it."
    )
    lora_r: int = setting(16, "LoRA rank; 0 trains all weights.", ge=0)
    lora_alpha: float = setting(32, "LoRA updates are scaled by `lora_alpha / lora_r`.", gt=0)
    lora_target_modules: Layers = setting("all-linear", "Layers that get an adapter: names, or a pattern.")

    dataset: Location = setting(None, "File, folder, pattern with `*`, hub name, or `word_problems` (built in).")
    dataset_config: str | None = setting(None, "Configuration of a hub data set, such as `main`.")
    dataset_split: str | None = setting(None, "Split to train on; `train` by default.")
    eval_dataset: Location = setting(None, "Evaluation data, in any form that `dataset` takes.")
    eval_split: str | None = setting(None, "Split to evaluate on: of `eval_dataset` if set, else of `dataset`.")
    eval_size: int | float | None = setting(None, "Rows (or, below 1, the share) to split off for evaluation.", gt=0)
    shuffle_dataset: bool = setting(True, "Shuffle the rows anew in each epoch; false keeps their given order.")
    prompt_column: str | None = setting(None, "Column, or dotted field, of prompts; by default found by its name.")
    prompt_template: str | None = setting(None, "Jinja text that builds a prompt from columns, such as `{{ task }}`.")
    chat_template: Location = setting(None, "Jinja chat template, or a file that holds one, to replace the model's.")

    max_steps: int = setting(100, "Steps to train for.", ge=1)
    learning_rate: float = setting(5e-5, "Peak learning rate; a tenth of this default at `lora_r: 0`.", ge=0)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = setting("constant", "Decay after the warm-up.")
    warmup_steps: int = setting(0, "Steps over which the learning rate rises.", ge=0)
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "`sgd` has no momentum or decay.")
    weight_decay: float = setting(0.0, "AdamW's weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, "Gradients are scaled down to this norm; 0 switches that off.", ge=0)
    micro_batch_tokens: int | None = setting(
        None, "Tokens per forward pass; by default what suits the device. Changes speed and memory only.", ge=1
    )
    gradient_checkpointing: bool = setting(False, "Recompute activations in the backward pass, to save memory.")

    output_dir: Location = setting(None, "The run folder; by default a fresh one under `runs/`.")
    seed: int = setting(0, "Seeds the data order, the adapter's start and the sampler.", ge=0, lt=2**32)
    eval_steps: int | None = setting(None, "Evaluate this often, besides before and after training.", ge=1)
    report_to: Annotated[list[Literal["tensorboard", "wandb", "trackio"]], AsList] = setting([], "Trackers to log to.")

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise UserError(_explain(error, list(type(self).model_fields))) from None
        # pydantic would count the implied values as given, and they would then outlast what implies them.
        self.model_fields_set.intersection_update(given)

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other settings."""
        full = given.get("lora_r") in (0, "0")
        return {"learning_rate": cls.model_fields["learning_rate"].default / 10} if full else {}

    def contradictions(self) -> Iterator[str]:
        """A reason for each pair of settings that cannot both hold."""
        for name in ("lora_alpha", "lora_target_modules"):
            if self.lora_r == 0 and getattr(self, name) != type(self).model_fields[name].default:
                yield f"`{name}` has no effect at `lora_r: 0`, which trains all weights. Remove one of them."
        if self.optimizer == "sgd" and self.weight_decay:
            yield "`weight_decay` needs `optimizer: adamw`."
        if self.eval_size and (self.eval_dataset or self.eval_split):
            yield "`eval_size` splits an evaluation set off, but `eval_dataset` or `eval_split` names one. Keep one."
        if self.prompt_column and self.prompt_template:
            yield "`prompt_template` names its own columns, so `prompt_column` has no effect. Remove one of them."
        if self.warmup_steps > self.max_steps:
            yield f"`warmup_steps` ({self.warmup_steps}) is more than `max_steps` ({self.max_steps})."

    @classmethod
    def overridden(cls, values: dict[str, Any], changes: dict[str, Any]) -> Self:
        """A run's recorded `values` with `changes`. Those that the others imply, such as presets, are derived anew."""
        defaults = {name: field.default for name, field in cls.model_fields.items()}

        def follows(name: str) -> bool:
            others = {other: value for other, value in values.items() if other != name}
            return name in defaults and (defaults | cls.implied(others))[name] == values[name]

        return cls(**{name: value for name, value in values.items() if not follows(name)} | changes)

    def replace(self, **changes: Any) -> Self:
        """A checked copy with other values. What was given stays; presets and other defaults are derived anew."""
        return type(self)(**self.model_dump(exclude_unset=True) | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As `replace`. pydantic's own would check nothing, and keep one algorithm's presets under another's name."""
        return self.replace(**update or {})

    def naming(self, **sources: Any) -> Self:
        """A copy that records the arguments which are names or paths, and where a loaded model came from."""
        names: dict[str, Any] = {
            key: fspath(source) for key, source in sources.items() if isinstance(source, str | PathLike)
        }
        names |= {key: None for key, source in sources.items() if source is not None and key not in names}
        if (model := sources.get("model")) is not None and names["model"] is None:
            if not hasattr(model, "name_or_path"):
                raise UserError(f"`model` must be a name, a folder or a transformers model, not {type(model)}.")
            names["model"] = model.name_or_path or None
        return self.replace(**names)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        return cls.implied(given) | given

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if reasons := list(self.contradictions()):
            raise ValueError("\n".join(reasons))
        return self


def _explain(error: ValidationError, known: list[str]) -> str:
    problems: dict[str, list[Any]] = {}
    for problem in error.errors():  # a field of several types fails once for each
        problems.setdefault(str(problem["loc"][0]) if problem["loc"] else "", []).append(problem)
    lines = []
    for name, (first, *others) in problems.items():
        if not name:
            lines.append(first["msg"].removeprefix("Value error, "))
        elif first["type"] == "extra_forbidden":
            lines.append(f"Unknown setting `{name}`.{suggest(name, known)}")
        else:
            wanted = "".join(", or " + other["msg"].removeprefix("Input should be ") for other in others)
            lines.append(f"`{name}` is {first['input']!r}. {first['msg'].replace('Input', 'It')}{wanted}.")
    return "\n".join(lines)
