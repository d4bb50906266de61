"""A completion's text, and the part of it that is not thinking."""

import re
from collections.abc import Sequence
from typing import Any

from ..rollouts import Completion, Message

Texts = Sequence[str | list[Message]]

_THINKING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>": "<channel|>",
    "[THINK]": "[/THINK]",
}
_TAGS = {*_THINKING, *_THINKING.values(), "<answer>", "</answer>"}
_THINKING_TAG = re.compile(f"({'|'.join(map(re.escape, [*_THINKING, *_THINKING.values()]))})")
_LEFT_OPEN = re.compile(rf"(?:{'|'.join(map(re.escape, _THINKING))})\s*\Z")


class Detokenizer:
    """Leaves out the stop token and special tokens, but never a thinking or answer tag."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        self._tokenizer = tokenizer
        self._tags = {i for i, token in added.items() if token.content in _TAGS}
        self._hidden = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)} - self._tags

    def completion(self, completion: Completion) -> str:
        ids = completion.ids
        if completion.finished and self._tags.isdisjoint(ids[-1:]):
            ids = ids[:-1]
        return self._tokenizer.decode([i for i in ids if i not in self._hidden])

    def prompt_end(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids[-32:])


def opening(prompt: str | list[Message]) -> str:
    """The thinking tag that a prompt ends with, if any."""
    return found[0] if isinstance(prompt, str) and (found := _LEFT_OPEN.search(prompt[-100:])) else ""


def whole_texts(completions: Texts, prompts: Texts | None) -> list[str]:
    """Each completion as text, starting with the thinking tag that its prompt opened."""
    texts = [each if isinstance(each, str) else each[-1]["content"] or "" for each in completions]
    return [opening(prompt) + text for prompt, text in zip(prompts, texts, strict=True)] if prompts else texts


def outside_thinking(text: str) -> str:
    first, *rest = _THINKING_TAG.split(text)
    kept, closer = [first], None
    for tag, after in zip(rest[::2], rest[1::2], strict=True):
        if closer is None and tag in _THINKING:
            closer = _THINKING[tag]
        elif closer is None:  # never opened, so all before it was thinking
            kept = [after]
        elif tag == closer:
            kept.append(after)
            closer = None
    return "\n".join(kept)
