"""Rows as token ids, in the order in which training and evaluation take them."""

import logging
from itertools import islice
from typing import Any
from weakref import WeakSet

from ..config import Config
from ..errors import UserError
from ..rollouts import Message, Prompt
from .clock import Clock
from .history import PromptHistory
from .identity import fingerprint
from .messages import content_text
from .order import epoch_order, row_at
from .rows import Rows
from .splits import prompt_column

log = logging.getLogger(__name__)

_CHECKED = 256  # rows tried at the start, so that a bad template or limit shows at once
_SEARCHED = 4096  # rows tried before concluding that none fits
_told_of_plain_text: WeakSet[Any] = WeakSet()  # by tokenizer, which training and evaluation share


class Prompts:
    """A row is tokenised when it is used. One of more than `max_length` tokens is dropped, never cut."""

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        config: Config,
        max_length: int | None,
        clock: Clock | None = None,
        history: PromptHistory | None = None,
    ) -> None:
        self.clock, self.history = clock or Clock(), history or PromptHistory()
        self.rows, self.tokenizer, self.config, self.max_length = rows, tokenizer, config, max_length
        self.column = prompt_column(rows, config)
        self.dropped: dict[int, int] = {}  # the length of each row that was found too long
        self._reported = 0
        self._text_is_chat = config.use_chat_template
        if self._text_is_chat is None:
            self._text_is_chat = bool(tokenizer.chat_template and (self.column != "prompt" or config.system_prompt))
        for tried, index in enumerate(epoch_order(config.seed, 0, len(rows))[:_SEARCHED].tolist()):
            if tried >= _CHECKED and len(self.dropped) < tried:
                break
            self._prompt(index)
        if len(self.dropped) == min(len(rows), _SEARCHED):
            raise UserError(
                f"No prompt of {rows.name} fits in {max_length} tokens: the shortest of {len(self.dropped):,} "
                f"tried has {min(self.dropped.values())}. Raise `max_prompt_length`, or lower `max_completion_length`."
            )
        self._report()

    def __len__(self) -> int:
        """The rows in an epoch, dropped ones included."""
        return len(self.rows)

    def draw(self, position: int, count: int) -> tuple[list[Prompt], int]:
        """The `count` prompts from `position` on, in an endless series of shuffled epochs, and the next position."""
        prompts: list[Prompt] = []
        while len(prompts) < count:
            if prompt := self._prompt(row := row_at(position, len(self), self.config.seed)):
                prompts.append(prompt)
                self.history.note_drawn(row)
            position += 1
        if position >= len(self) or len(self.dropped) >= 2 * self._reported:  # a few notices, and the final count
            self._report()
        return prompts, position

    def first(self, limit: int | None = None) -> list[Prompt]:
        """Up to `limit` prompts, in the order of the rows."""
        prompts = list(islice(filter(None, map(self._prompt, range(len(self)))), limit))
        self._report()
        return prompts

    def fingerprint(self) -> str:
        return fingerprint(self.rows, self.column)

    def _prompt(self, index: int) -> Prompt | None:
        if index in self.dropped:
            return None
        row = self.rows[index]
        content = self._content(row.pop("prompt") if self.column == "prompt" else row[self.column])
        ids = self._encode_text(content) if isinstance(content, str) else self._encode_chat(content, index)
        if not ids:
            raise UserError(f"{self.rows.where(index)}: the prompt has no tokens. Check it and the chat template.")
        if self.max_length is not None and len(ids) > self.max_length:
            self.dropped[index] = len(ids)
            return None
        return Prompt(ids, content, row)

    def _content(self, prompt: str | list[Message]) -> str | list[Message]:
        system = self.config.system_prompt
        if isinstance(prompt, str):
            if not self._text_is_chat:
                return f"{system}\n\n{prompt}" if system else prompt
            prompt = [{"role": "user", "content": prompt}]
        # Arrow gives each message the keys of all the others, as None, and templates test for keys.
        messages = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _encode_text(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        if tokenizer.chat_template and self.config.use_chat_template is None and tokenizer not in _told_of_plain_text:
            _told_of_plain_text.add(tokenizer)
            log.warning(
                "The model has a chat template, but text in the column `prompt` is encoded as it is. "
                "Set `use_chat_template: true` to send it as a user's message."
            )
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        return tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)

    def _encode_chat(self, messages: list[Message], index: int) -> list[int]:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{self.rows.where(index)} is to be sent as a chat, but the model has no chat template. "
                "Set `chat_template`, or give plain text without `use_chat_template`."
            )
        continued = messages[-1]["role"] == "assistant"
        options: dict[str, Any] = {"add_generation_prompt": not continued, "continue_final_message": continued}
        options["strftime_now"] = self.clock.strftime_now
        try:
            text = self.tokenizer.apply_chat_template(
                [message | {"content": content_text(message)} for message in messages],
                **options | self.config.chat_template_kwargs | {"tokenize": False},
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"{self.rows.where(index)}: the chat template refuses this prompt: {error!s:.300}"
            ) from None
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)  # the template writes its own

    def _report(self) -> None:
        if len(self.dropped) > self._reported:
            self._reported = len(self.dropped)
            log.warning(
                f"Dropped {self._reported:,} of the {len(self):,} prompts of {self.rows.name}"
                f"{' so far' if len(self) > _CHECKED else ''} for having more than {self.max_length:,} tokens, such as "
                f"{self.rows.where(min(self.dropped))}. See `max_prompt_length`."
            )
