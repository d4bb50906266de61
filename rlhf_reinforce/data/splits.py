"""Training and evaluation rows, checked as far as is possible without a tokenizer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..config import Config, Settings
from ..errors import UserError, suggest
from .history import PromptHistory
from .messages import prompt_text
from .rows import Rows, clean_name, listed
from .sources import PROMPT_COLUMNS, read_rows

log = logging.getLogger(__name__)


def load_data(
    config: Config, dataset: Any = None, eval_dataset: Any = None, history: PromptHistory | None = None
) -> tuple[Rows, Rows | None]:
    """Every prompt is checked, and the gold answer is in `answer`. Under `eval_size`, equal prompts stay together."""
    if config.eval_size and eval_dataset is not None:
        log.warning("`eval_size` has no effect, since an evaluation set was passed.")
    expected = [clean_name(name) for name in (config.prompt_column, config.answer_column) if name]
    train, held_out = read_splits(config, dataset, eval_dataset, expected)
    train, texts = _prepare(train, config)
    history = history or PromptHistory()
    if held_out is None:
        return history.split_off(train, texts, config.eval_size)
    return history.keep_apart(train, texts, *_prepare(held_out, config))


def prompt_column(rows: Rows, config: Config) -> str:
    usual = next((name for name in PROMPT_COLUMNS if name in rows.store), "prompt")
    return existing_column(rows, config.prompt_column or usual, "prompt_column")


def existing_column(rows: Rows, name: str, setting: str) -> str:
    if (clean := clean_name(name)) not in rows.store:
        raise UserError(
            f"There is no column `{name}` in {rows.name}, only: {', '.join(rows.columns):.300}. "
            f"Set `{setting}` to one of them.{suggest(clean, rows.columns)}"
        )
    return clean


def read_splits(
    settings: Settings, dataset: Any, eval_dataset: Any, expected: Sequence[str] = ()
) -> tuple[Rows, Rows | None]:
    """The arguments override the settings' sources. Splitting by `eval_size` is left to the caller."""
    source = settings.dataset if dataset is None else dataset
    eval_source = settings.eval_dataset if eval_dataset is None else eval_dataset
    if source is None:
        raise UserError("Set `dataset` to a file, a hub name or `word_problems`.")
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


def _prepare(rows: Rows, config: Config) -> tuple[Rows, list[str]]:
    """The rows with the columns that rewards receive, and the text of each prompt."""
    column = prompt_column(rows, config)
    store = dict(rows.store)
    store[column] = listed(store[column])
    if column == "question" and "body" in store and not config.prompt_column:  # SVAMP as published
        log.info(f"Each prompt of {rows.name} is its `body`, then its `question`. `prompt_column` overrides this.")
        store[column] = [
            f"{body.strip()} {text}".strip() if isinstance(body, str) and isinstance(text, str) and text else text
            for body, text in zip(store["body"][:], store[column], strict=True)
        ]
    # A reward that was written for the source's own spelling of a column works too.
    store |= {
        spelling: rows.store[name]
        for name, spelling in rows.spellings.items()
        if spelling != name and spelling.isidentifier()
    }
    if config.answer_column or "answer" in store:
        store["answer"] = listed(store[existing_column(rows, config.answer_column or "answer", "answer_column")])
    rows = replace(rows, store=store)
    texts: list[str] = []
    try:
        texts.extend(map(prompt_text, rows.column(column)))  # on an error, it holds those before
    except UserError as error:
        raise UserError(f"{rows.where(len(texts))}: `{column}` {error}") from None
    return rows, texts
