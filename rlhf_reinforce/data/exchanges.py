"""A prompt and its reply as a reward model reads them, the same in its training and in its use."""

import logging
from itertools import islice
from os.path import commonprefix
from typing import Any

from ..errors import UserError
from ..rollouts import Message
from .chats import ChatEncoder, encode_text
from .clock import Clock
from .messages import Content, as_chat, content_text, without_unset_keys

log = logging.getLogger(__name__)


class Exchanges:
    """Over `max_length`, old turns go first, then the prompt's start, then the reply's end. Special tokens stay."""

    def __init__(
        self,
        tokenizer: Any,
        model_config: Any,
        max_length: int | None,
        text_is_chat: bool | None,
        clock: Clock | None = None,
    ) -> None:
        positions = getattr(model_config.get_text_config(), "max_position_embeddings", None) or 0
        if max_length and 0 < positions < max_length:
            raise UserError(f"`max_length` is {max_length}, but the reward model holds only {positions} tokens.")
        self.max_length: int = max_length or min(n for n in (positions, tokenizer.model_max_length) if n > 0)
        self.tokenizer, self.text_is_chat = tokenizer, text_is_chat
        self.chats = ChatEncoder(tokenizer, clock or Clock())
        self.cut_replies = 0
        self._tell_of_text = text_is_chat is None and bool(tokenizer.chat_template)

    def encode(self, prompt: Content, reply: Content) -> list[int]:
        chat = bool(self.text_is_chat) or not (isinstance(prompt, str) and isinstance(reply, str))
        if self._tell_of_text and not chat:
            self._tell_of_text = False
            log.warning("The reward model has a chat template, but reads text as it is. See `use_chat_template`.")
        given = as_chat(prompt, "user") + (as_chat(reply, "assistant") or [{"role": "assistant", "content": ""}])
        turns = [turn | {"content": content_text(turn)} for turn in without_unset_keys(given)]
        first = int(turns[0]["role"] == "system")
        while len(ids := self._ids(turns, chat)) > self.max_length and len(turns) - first > 3:
            del turns[first : first + 2]  # a question with its answer, since templates want roles to alternate
        if len(ids) > self.max_length:
            ids = self._cut(ids, turns, chat)
        return ids or [self.tokenizer.eos_token_id or 0]

    def _cut(self, ids: list[int], turns: list[Message], chat: bool) -> list[int]:
        spare: dict[int, None] = {}  # places in `ids`, those that matter least first
        for index, turn in enumerate(turns):
            without = self._ids([*turns[:index], turn | {"content": ""}, *turns[index + 1 :]], chat)
            if index < len(turns) - 1:
                spare |= dict.fromkeys(len(ids) - 1 - place for place in _surplus(ids[::-1], without[::-1]))
            else:
                self.cut_replies += len(ids) - len(spare) > self.max_length
                spare |= dict.fromkeys(_surplus(ids, without))
        dropped = set(islice(spare, len(ids) - self.max_length))
        if len(ids) - len(dropped) > self.max_length:
            raise UserError(f"The reward model's template alone has over {self.max_length} tokens. Raise `max_length`.")
        return [token for place, token in enumerate(ids) if place not in dropped]

    def _ids(self, turns: list[Message], chat: bool) -> list[int]:
        tokenizer = self.tokenizer
        if chat and tokenizer.chat_template:
            try:
                text = self.chats.render(turns)
            except Exception as error:  # a template is a program, and can fail in any way
                raise UserError(f"The reward model's chat template refuses a chat: {error!s:.300}") from None
            return self.chats.encode(text)
        return encode_text(tokenizer, ("\n\n" if chat else "").join(turn["content"] for turn in turns))


def _surplus(whole: Any, part: Any) -> range:
    """The places of the stretch of `whole` that `part` lacks, from its end backwards."""
    start = len(commonprefix([whole, part]))
    end = len(whole) - len(commonprefix([whole[start:][::-1], part[start:][::-1]]))
    return range(end - 1, start - 1, -1)
