"""Any sequence classifier as a reward."""

import logging
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoModelForSequenceClassification

from ..config import Settings, setting
from ..data import load_tokenizer
from ..data.clock import Clock
from ..data.exchanges import Exchanges
from ..data.messages import Content
from ..engine.model.loading import load_model, model_config
from ..engine.startup import start_classifier
from ..errors import UserError, suggest

log = logging.getLogger(__name__)


class _Options(Settings):
    output: Literal["logit", "probability", "verdict"] | None = setting(None, "What the reward is.")
    with_prompt: bool = setting(True, "Whether the model reads the prompt.")
    max_length: int | None = setting(None, "Tokens that the model reads.", ge=1)
    use_chat_template: bool | None = setting(None, "Whether text goes through the chat template.")


class RewardModel:
    """Scores text with the model's own tokenizer and chat template. `model` is a name, a folder or a loaded model.

    `output` is the `logit` (the default for one output), the `probability` of `label` (the default for several), or
    the `verdict`: 1 if the model picks `label`, else 0.
    """

    def __init__(
        self,
        model: Any,
        label: str | int | None = None,
        output: str | None = None,
        with_prompt: bool = True,
        max_length: int | None = None,
        tokenizer: Any = None,
        chat_template: str | None = None,
        use_chat_template: bool | None = None,
        dtype: str = "auto",
        micro_batch_tokens: int | None = None,
        device: Any = None,
        clock: Clock | None = None,
    ) -> None:
        model = fspath(model) if isinstance(model, PathLike) else model
        if isinstance(model, str) and Path(model, "final", "config.json").is_file():  # a `train-reward` run
            model = str(Path(model, "final"))
        source = model if isinstance(model, str) else getattr(model, "name_or_path", None)
        if source is None:
            raise UserError(f"A reward's `model` is a hub name, a folder or a loaded classifier, not {model!r:.60}.")
        named = isinstance(tokenizer, str | PathLike)
        self._options = options = _Options(
            model=tokenizer if named else source,
            output=output,
            with_prompt=with_prompt,
            max_length=max_length,
            chat_template=chat_template,
            use_chat_template=use_chat_template,
            dtype=dtype,
            micro_batch_tokens=micro_batch_tokens,
        )
        path, config = Path(source), model_config(model)
        self.name = (path.resolve().parent.name if path.name == "final" else path.name) or "model"
        if isinstance(model, str) and not any("SequenceClassification" in each for each in config.architectures or []):
            raise UserError(
                f"The reward model `{source}` is not a sequence classifier, so its scores would be random. "
                "`rlhf-reinforce train-reward` makes one from preference pairs."
            )
        self._label = _label_index(config, label, source)
        self._independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        self._output = options.output or ("logit" if config.num_labels == 1 else "probability")
        tokenizer = load_tokenizer(options, None if named else tokenizer)
        self._exchanges = Exchanges(tokenizer, config, options.max_length, options.use_chat_template, clock)
        device = torch.device(device or getattr(model, "device", "cpu"))  # by default, a loaded model stays where it is
        loaded, compute = load_model(model, options, device, AutoModelForSequenceClassification, learns=False)
        if isinstance(model, str):
            loaded.requires_grad_(False)
        self._classifier = start_classifier(loaded, compute, learns=False, pass_tokens=options.micro_batch_tokens)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Content], completions: Sequence[Content], **_: Any) -> list[float]:
        if not completions:
            return []
        exchanges, cut_before = self._exchanges, self._exchanges.cut_replies
        prompts = prompts if self._options.with_prompt else [""] * len(prompts)
        texts = [tuple(exchanges.encode(*each)) for each in zip(prompts, completions, strict=True)]
        if exchanges.cut_replies and not cut_before:
            log.warning(f"Reward `{self.name}` reads only {exchanges.max_length:,} tokens of longer completions.")
        distinct = dict.fromkeys(texts)
        with self._classifier.training():
            logits = self._classifier.logits([list(ids) for ids in distinct]).cpu().double()
        if self._output == "logit":
            values = logits
        elif self._output == "probability":
            values = logits.sigmoid() if self._independent else logits.softmax(1)
        else:
            values = (logits > 0 if self._independent else logits == logits.amax(1, keepdim=True)).double()
        scores = dict(zip(distinct, values[:, self._label].tolist(), strict=True))
        return [scores[ids] for ids in texts]


def _label_index(config: Any, label: str | int | None, source: str) -> int:
    names = {str(name): index for index, name in config.id2label.items()}
    known = {str(index): index for index in names.values()} | {name.casefold(): i for name, i in names.items()} | names
    if label is None and config.num_labels == 1:
        return 0
    for spelling in (str(label), str(label).casefold()) if label is not None else ():
        if spelling in known:
            return known[spelling]
    problem = "has several outputs" if label is None else f"has no label {label!r}"
    raise UserError(
        f"The reward model `{source}` {problem}. Set `label` to one of {', '.join(names):.300}."
        f"{suggest(str(label), names)}"
    )
