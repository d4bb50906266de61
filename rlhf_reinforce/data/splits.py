"""Training and evaluation rows, checked as far as is possible without a tokenizer."""

import logging
from typing import Any

from ..config import Config, Settings
from ..errors import UserError
from .history import PromptHistory
from .layouts import expected_columns, prepare
from .rows import Rows
from .sources import read_rows

log = logging.getLogger(__name__)


def load_data(
    config: Config, dataset: Any = None, eval_dataset: Any = None, history: PromptHistory | None = None
) -> tuple[Rows, Rows | None]:
    """Every prompt is checked, and the gold answer is in `answer`. Under `eval_size`, equal prompts stay together."""
    if config.eval_size and eval_dataset is not None:
        log.warning("`eval_size` has no effect, since an evaluation set was passed.")
    train, held_out = read_splits(config, dataset, eval_dataset)
    train, texts = prepare(train, config)
    history = history or PromptHistory()
    if held_out is None:
        return history.split_off(train, texts, config.eval_size)
    return history.keep_apart(train, texts, *prepare(held_out, config))


def read_splits(settings: Settings, dataset: Any, eval_dataset: Any) -> tuple[Rows, Rows | None]:
    """The arguments override the settings' sources. Splitting by `eval_size` is left to the caller."""
    source = settings.dataset if dataset is None else dataset
    eval_source = settings.eval_dataset if eval_dataset is None else eval_dataset
    if source is None:
        raise UserError("Set `dataset` to a file, a hub name or `word_problems`.")
    expected = expected_columns(settings)
    train = read_rows(source, config_name=settings.dataset_config, split=settings.dataset_split, expected=expected)
    if eval_source is None and not settings.eval_split:
        if settings.eval_steps and not settings.eval_size:
            log.warning("`eval_steps` has no effect without `eval_dataset`, `eval_split` or `eval_size`.")
        return train, None
    same = eval_source is None or (isinstance(eval_source, str) and isinstance(source, str) and eval_source == source)
    held_out = read_rows(
        source if same else eval_source,
        config_name=settings.dataset_config if same else None,
        split=settings.eval_split,
        usual_splits=("test", "validation"),
        expected=expected,
        name="the data set" if same else "the evaluation set",
    )
    if eval_source is None and held_out.name == train.name:
        raise UserError(
            f"`eval_split: {settings.eval_split}` would evaluate on the training rows: {train.name} has no such "
            "separate split. Give `eval_dataset`, or set `eval_split` to null and split rows off with `eval_size`."
        )
    return train, held_out
