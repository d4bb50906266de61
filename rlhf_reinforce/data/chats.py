"""A chat as token ids, in which only the template opens and closes turns."""

import re
from contextlib import suppress
from typing import Any

from ..rollouts import Message
from .clock import Clock

_BREAK = "\ufdd0"  # a code point that Unicode reserves for a program's own use
# Prompts name these tags to ask for reasoning, and templates look for them in replies.
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_PROBES = [["user"], ["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]]


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, except that a turn marker which a message spells out stays text.

    Such a marker gets a break after its first character, and the pieces between breaks are tokenised apart.
    """

    def __init__(self, tokenizer: Any, clock: Clock) -> None:
        self.tokenizer, self.clock = tokenizer, clock
        markers = "|".join(map(re.escape, sorted(turn_markers(tokenizer)))) or "(?!)"
        self._marker_start = re.compile(f"(?={markers}).", re.DOTALL)

    def render(self, messages: list[Message], **options: Any) -> str:
        """A message that is continued is the start of the model's own turn, so its markers stay what they are."""
        closed = len(messages) - bool(options.get("continue_final_message"))
        chat = self._broken(messages[:closed]) + messages[closed:]
        template = self.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        options |= {"chat_template": self.clock.dated(template), "tokenize": False}
        return self.tokenizer.apply_chat_template(chat, **options)

    def encode(self, rendered: str) -> list[int]:
        first, *others = rendered.split(_BREAK)
        ids = self._ids(first)
        for piece in others:
            # Some tokenizers open every text with a space, so the piece is tokenised behind a line end.
            lead, led = self._ids("\n"), self._ids("\n" + piece)
            ids += led[len(lead) :] if led[: len(lead)] == lead else self._ids(piece)
        return ids

    def spells_a_marker(self, value: Any) -> bool:
        return self._broken(value) != value

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)  # the template writes its own

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker_start.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        return [self._broken(item) for item in value] if isinstance(value, list) else value


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Text outside a chat gets the tokenizer's default special tokens, unless it starts with BOS."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)


def turn_markers(tokenizer: Any) -> set[str]:
    """The added tokens that the template writes around turns, the special ones in it, and BOS, EOS and so on."""
    written = ""
    for roles in _PROBES:
        with suppress(Exception):  # a template may lack a role, and can fail in any way
            chat = [{"role": role, "content": "a"} for role in roles]
            written += tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    source = str(tokenizer.chat_template)
    added = tokenizer.added_tokens_decoder.values()
    found = {each.content for each in added if each.content in written or (each.special and each.content in source)}
    found |= {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
    symbols = {token for token in found if re.search(r"[^\w\s]", token)}  # added words and spaces are ordinary text
    return {token for token in symbols if len(token) > 1 and not _REASONING.search(token)}
