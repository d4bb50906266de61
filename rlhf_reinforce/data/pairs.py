"""Preference pairs: read, checked, split by prompt and encoded."""

import logging
import re
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from ..config import RewardConfig
from ..errors import UserError
from .exchanges import Exchanges
from .history import PromptHistory
from .layouts import find_layout, for_each, holds_questions, in_standard_form, read_prompts
from .messages import Content, as_chat, content_text, prompt_text
from .rows import Rows
from .splits import read_splits

log = logging.getLogger(__name__)

_SIDES = ("chosen", "rejected")


class Pair(NamedTuple):
    chosen: Sequence[int]
    rejected: Sequence[int]
    extra_characters: int  # by which the chosen reply is the longer, before any cut


def read_pairs(
    config: RewardConfig, dataset: Any = None, eval_dataset: Any = None, history: PromptHistory | None = None
) -> tuple[Rows, Rows | None]:
    """Training and held-out rows. Under `eval_size`, pairs that share a prompt or a group stay together."""
    train, held_out = read_splits(config, dataset, eval_dataset)
    train, held_out = _prepared(train, config), held_out and _prepared(held_out, config)
    prompts, history = _prompts(train, config), history or PromptHistory()
    if held_out is not None:
        return history.keep_apart(train, prompts, held_out, _prompts(held_out, config))
    grouped = config.eval_size and config.group_column
    groups = train.required(grouped, "group_column") if grouped else []
    return history.split_off(train, prompts, config.eval_size, _joined(prompts, groups))


def encode_pairs(rows: Rows, config: RewardConfig, exchanges: Exchanges) -> list[Pair]:
    """A pair whose two sides the model cannot tell apart is dropped."""
    pairs, dropped, cut_before = [], [], exchanges.cut_replies
    for index, sides in enumerate(_sides(rows, config)):
        try:
            chosen, rejected = (array("i", exchanges.encode(*side)) for side in sides)
        except UserError as error:
            raise UserError(f"{rows.where(index)}: {error}") from None
        if chosen == rejected:
            dropped.append(index)
        else:
            lengths = [len(_text(reply)) for _, reply in sides]
            pairs.append(Pair(chosen, rejected, lengths[0] - lengths[1]))
    limit = f"`max_length` ({exchanges.max_length:,} tokens)"
    if not pairs:
        raise UserError(f"In every pair of {rows.name}, `chosen` and `rejected` are the same within {limit}.")
    if dropped:
        log.warning(
            f"Dropped {len(dropped):,} of {len(rows):,} pairs whose two sides are the same within {limit}, "
            f"such as {rows.where(dropped[0])}."
        )
    if cut := exchanges.cut_replies - cut_before:
        log.warning(f"{cut:,} of {2 * len(rows):,} replies in {rows.name} lose their end to {limit}.")
    return pairs


def text_is_chat(rows: Rows, config: RewardConfig) -> bool:
    """Whether a policy would send these prompts as a user's message."""
    layout = find_layout(rows, config)
    return layout is not None and holds_questions(layout.column, config)


def _prepared(rows: Rows, config: RewardConfig) -> Rows:
    """With the prompt and both sides checked, as text or as messages."""
    columns = {side: in_standard_form(rows, side, rows.column(side)) for side in _SIDES}
    if layout := find_layout(rows, config):
        columns[layout.column], _ = read_prompts(rows, layout, config)
    for name, values in columns.items():
        for_each(rows, name, _text, values)
    return replace(rows, store={**rows.store, **columns})


def _sides(rows: Rows, config: RewardConfig) -> list[list[tuple[Content, Content]]]:
    """For each row, the prompt and reply of the chosen side and of the rejected one."""
    layout = find_layout(rows, config)
    prompts = rows.column(layout.column) if layout else [""] * len(rows)
    pairs = zip(prompts, *map(rows.column, _SIDES), strict=True)
    return [[_side(prompt, reply) for reply in replies] for prompt, *replies in pairs]


def _side(prompt: Content, reply: Content) -> tuple[Content, Content]:
    if isinstance(reply, str):
        return prompt, reply
    # Many data sets repeat the prompt at the start of both chats.
    repeats = reply[: len(prompt)] == prompt if isinstance(prompt, list) else reply[0]["role"] != "assistant"
    return ([] if repeats else as_chat(prompt, "user")) + reply[:-1], reply[-1:]


def _text(content: Any) -> str:
    """An empty reply is a fair example of a bad one."""
    parts = [content_text(message) for message in content] if isinstance(content, list) and content else [content]
    return "" if all(isinstance(part, str) and not part.strip() for part in parts) else prompt_text(content)


def _prompts(rows: Rows, config: RewardConfig) -> list[str]:
    """Where text has no prompt of its own, the whole sentences, or else words, that both sides start with."""
    prompts, guessed = [], {}
    for (prompt, chosen), (_, rejected) in _sides(rows, config):
        if prompt:
            prompts.append(_text(prompt))
        else:
            shared = commonprefix([_text(chosen), _text(rejected)])
            stem = re.match(r"(?s).*[\n.?!:]|.*\s", shared)
            prompts.append(stem[0] if stem else _text(chosen))
            guessed[prompts[-1]] = prompts[-1]
    root = ""
    for guess in sorted(guessed):  # replies that open alike make a guess too long
        root = guessed[guess] = root if root and guess.startswith(root) else guess
    return [guessed.get(prompt, prompt) for prompt in prompts]


def _joined(prompts: list[str], groups: list[Any]) -> list[Hashable]:
    """One key for all the rows that are linked, through any chain of shared prompts and groups."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for prompt, group in zip(prompts, groups, strict=False):
        if group not in (None, ""):
            parents[root(prompt)] = root(("group", repr(group)))
    return [root(prompt) for prompt in prompts]
