"""A completion's text, and the part of it that is not reasoning."""

import re
from collections.abc import Sequence
from typing import Any

from ..rollouts import Completion, Message

Texts = Sequence[str | list[Message]]

# What opens reasoning, and what closes it.
_THINKING = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")} | {
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
    "<|channel>": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Magistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "to=self<|message|>": "<|eom|>",  # Muse
    "<|channel|>": "<|channel|>final",  # gpt-oss, whose other channels are not for the user
    "Here is my thought process:": "Here is my response:",  # Granite 3.2
}
_LONGEST_FIRST = sorted([*_THINKING, *_THINKING.values()], key=len, reverse=True)
_THINKING_TAG = re.compile(f"({'|'.join(map(re.escape, _LONGEST_FIRST))})")
_KEPT_TOKENS = {*_LONGEST_FIRST, "<answer>", "</answer>", "<|start|>", "<|message|>"}
# The header of a message, such as `<|start|>assistant to=user<|message|>`, and the markers around its text.
_FRAME = re.compile(r"\A.{0,50}?<\|message\|>|<\|start\|>assistant|<\|(?:end|return|eot|(?:START|END)_RESPONSE)\|>")
_TURN_START = re.compile(r"(?:\A|[\n>\]:.?!]|assistant) *\Z")


class Detokenizer:
    """Leaves out the stop token and special tokens, but never one that marks reasoning or an answer."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        self._tokenizer = tokenizer
        self._tags = {i for i, token in added.items() if token.content in _KEPT_TOKENS}
        self._hidden = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)} - self._tags
        # DeepSeek does not flag its turn markers, such as `<｜Assistant｜>`, as special.
        self._turn_markers = self._hidden | {i for i, token in added.items() if token.content.startswith("<｜")}

    def completion(self, completion: Completion) -> str:
        ids = completion.ids
        if completion.finished and self._tags.isdisjoint(ids[-1:]):
            ids = ids[:-1]
        return self._tokenizer.decode([i for i in ids if i not in self._hidden])

    def prompt_end(self, ids: list[int]) -> str:
        """What follows the last turn marker, which is all that the prompt holds of the model's own turn."""
        start = next((place + 1 for place in reversed(range(len(ids))) if ids[place] in self._turn_markers), 0)
        return self._tokenizer.decode(ids[start:])


def opening(prompt: str | list[Message]) -> str:
    """The reasoning that a prompt leaves open, from its tag on. A tag in mid-sentence is only being talked about."""
    if not isinstance(prompt, str):
        prompt = prompt[-1].get("content") or "" if prompt and prompt[-1]["role"] == "assistant" else ""
    *before, prefill = _THINKING_TAG.split(prompt)
    if not before or before[-1] not in _THINKING:
        return ""
    opens = not prefill.strip() or prefill.startswith("\n") or _TURN_START.search(before[-2][-20:])
    return before[-1] + prefill if opens else ""


def whole_texts(completions: Texts, prompts: Texts | None) -> list[str]:
    """Each completion as text, starting with the reasoning that its prompt left open."""
    texts = [each if isinstance(each, str) else each[-1].get("content") or "" for each in completions]
    return [opening(prompt) + text for prompt, text in zip(prompts, texts, strict=True)] if prompts else texts


def outside_thinking(text: str) -> str:
    """The reply. What reasoning leaves behind, such as the blank line after it, is no part of that."""
    first, *rest = _THINKING_TAG.split(text)
    if not rest and "<|" not in text:
        return text
    kept, closer = [first], None
    for tag, after in zip(rest[::2], rest[1::2], strict=True):
        if closer is None and tag in _THINKING:
            closer = _THINKING[tag]
        elif closer is None:  # never opened, so all before it was thinking
            kept = [after]
        elif tag == closer:
            kept.append(after)
            closer = None
    return "\n".join(_FRAME.sub("", part) for part in kept).lstrip()
