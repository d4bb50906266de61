"""A trainer's data, and the means to read it again: a resume may need another split or date than it began with."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from ..config import Config, RewardConfig, Settings
from ..data import Prompts, Rows, load_data
from ..data.clock import Clock
from ..data.exchanges import Exchanges
from ..data.history import PromptHistory
from ..data.pairs import Pair, encode_pairs, read_pairs, text_is_chat
from ..errors import UserError
from ..runs.provenance import Kind, Provenance

T = TypeVar("T")


@dataclass(frozen=True)
class Data(Generic[T]):
    """A trainer's examples, such as prompts or pairs."""

    train: T
    evaluation: T | None
    history: PromptHistory
    fingerprint: Callable[[T], str]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        sets = {"train": self.train, "eval": self.evaluation}
        return {name: self.fingerprint(examples) for name, examples in sets.items() if examples}


@dataclass(frozen=True)
class Source(Generic[T]):
    """Reads a trainer's data, as often as needed."""

    kind: Kind
    settings: Settings
    dataset: Any  # as passed to the trainer; None leaves it to the settings
    eval_dataset: Any
    reader: Callable[["Source[T]", PromptHistory, Clock], Data[T]]

    def read(self, past: Provenance, clock: Clock) -> Data[T]:
        return self.reader(self, PromptHistory(past.trained, past.held_out), clock)


def prompt_data(
    tokenizer: Any, model_config: Any, source: Source[Prompts], history: PromptHistory, clock: Clock
) -> Data[Prompts]:
    config, context = source.settings, _context(model_config.get_text_config())
    assert isinstance(config, Config)

    def prompts(rows: Rows, length_setting: str) -> Prompts:
        return Prompts(rows, tokenizer, config, _prompt_limit(config, context, length_setting), clock, history)

    rows, eval_rows = load_data(config, source.dataset, source.eval_dataset, history)
    train = prompts(rows, "max_completion_length")
    evaluation = prompts(eval_rows, "eval_max_completion_length") if eval_rows else None
    return Data(train, evaluation, history, Prompts.fingerprint)


def pair_data(
    tokenizer: Any, model_config: Any, source: Source[list[Pair]], history: PromptHistory, clock: Clock
) -> Data[list[Pair]]:
    config = source.settings
    assert isinstance(config, RewardConfig)
    rows, eval_rows = read_pairs(config, source.dataset, source.eval_dataset, history)
    as_chat = config.use_chat_template
    if as_chat is None and tokenizer.chat_template and text_is_chat(rows, config):
        as_chat = True
    exchanges = Exchanges(tokenizer, model_config, config.max_length, as_chat, clock)
    pairs = encode_pairs(rows, config, exchanges)
    for row in range(len(rows)):  # a reward model is trained by the epoch
        history.note_drawn(row)
    return Data(pairs, encode_pairs(eval_rows, config, exchanges) if eval_rows else None, history, _fingerprint)


def _fingerprint(pairs: list[Pair]) -> str:
    return str(zlib.crc32(np.array([zlib.crc32(np.array(ids).data) for pair in pairs for ids in pair[:2]]).data))


def _context(text: Any) -> int | None:
    """Past its original length, LongRoPE changes the positions of a whole batch, so the policy is not one function."""
    rope = getattr(text, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return original or getattr(text, "max_position_embeddings", None)


def _prompt_limit(config: Config, context: int | None, setting: str) -> int | None:
    length = getattr(config, setting) or config.max_completion_length
    if context is None or context < 0:
        return config.max_prompt_length
    if length >= context:
        raise UserError(f"`{setting}` is {length}, but the model holds only {context} tokens, prompt included.")
    return min(config.max_prompt_length or context, context - length)
