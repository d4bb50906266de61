"""A row's prompt as the model sees it: plain text, or a chat with the system prompt and the row's tools."""

import logging
import re
from functools import cached_property
from typing import Any
from weakref import WeakSet

from ..config import Config
from ..errors import UserError
from ..rollouts import Message
from .chats import ChatEncoder, encode_text
from .clock import Clock
from .layouts import holds_questions
from .messages import as_chat, content_text, tool_schemas, with_system, without_unset_keys
from .rows import Row, clean_name

log = logging.getLogger(__name__)

_told_of_plain_text: WeakSet[Any] = WeakSet()  # by tokenizer, which training and evaluation share


class SettingError(UserError):
    """The fault lies in a setting, so the message needs no row."""


class PromptEncoder:
    """`column` is where the prompts come from, which decides whether text is a user's message."""

    def __init__(self, tokenizer: Any, config: Config, column: str, clock: Clock) -> None:
        self.tokenizer, self.config, self.clock = tokenizer, config, clock
        self._text_is_chat = config.use_chat_template
        if self._text_is_chat is None:
            wanted = holds_questions(column, config) or config.system_prompt
            self._text_is_chat = bool(tokenizer.chat_template and wanted)
        self._shown: set[str] = set()  # of "system" and "tools", what the template is known to write
        for name in ("system_prompt", "prompt_template"):
            if re.search("[\a\b\f\v]", getattr(config, name) or ""):
                log.warning(rf'`{name}` holds a control character. In Python, write `\boxed` in a raw string: r"...".')

    @cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.clock)

    def tools(self, row: Row) -> list[dict[str, Any]] | None:
        return tool_schemas(row.get(clean_name(self.config.tools_column))) if self.config.tools_column else None

    def is_chat(self, prompt: str | list[Message]) -> bool:
        return bool(self._text_is_chat) or not isinstance(prompt, str)

    def encode(self, prompt: str | list[Message], row: Row) -> tuple[list[int], str | list[Message]]:
        """The ids, and the prompt as rewards receive it."""
        system, tools = self.config.system_prompt, self.tools(row)
        if isinstance(prompt, str) and not self.is_chat(prompt):
            if tools:
                raise UserError(
                    "it has tools, but its prompt is plain text, which cannot show them. Set `use_chat_template: "
                    "true`, or `tools_column: null` to leave them out."
                )
            text = f"{system}\n\n{prompt}" if system else prompt
            return self._encode_text(text), text
        if not self.tokenizer.chat_template:
            raise UserError(
                "it is to be sent as a chat, but the model has no chat template. "
                "Set `chat_template`, or give plain text without `use_chat_template`."
            )
        given = without_unset_keys(as_chat(prompt, "user"))
        messages = with_system(given, system)
        return self.chats.encode(self._checked_render(messages, tools, len(messages) > len(given))), messages

    def _checked_render(self, messages: list[Message], tools: Any, has_system_prompt: bool) -> str:
        """Where the template refuses or drops a part of the chat, a render without that part tells which it is."""
        text = self._render(messages, tools)
        refused = isinstance(text, Exception)
        fault = f"refuses them ({text!s:.200})" if refused else "leaves them out"

        def is_at_fault(part: str, *others: Any) -> bool:
            if part in self._shown and not refused:
                return False
            self._shown.add(part)
            without = self._render(*others)
            return isinstance(without, str) if refused else without == text

        if has_system_prompt and is_at_fault("system", messages[1:], tools):
            raise SettingError(
                f"`system_prompt` cannot reach this model: its chat template has no role for system messages, and "
                f"{fault}. Remove `system_prompt`, and put its text before the question with `prompt_template`."
            )
        if tools and is_at_fault("tools", messages, None):
            raise UserError(
                f"it has tools, but the model's chat template {fault}. Set a `chat_template` that shows tools, or "
                "`tools_column: null` to go without."
            )
        if isinstance(text, Exception):
            raise UserError(f"the chat template refuses this prompt: {text!s:.300}")
        return text

    def _render(self, messages: list[Message], tools: Any) -> str | Exception:
        continued = messages[-1]["role"] == "assistant"
        options: dict[str, Any] = {"add_generation_prompt": not continued, "continue_final_message": continued}
        options |= self.config.chat_template_kwargs | ({"tools": tools} if tools else {})
        try:
            return self.chats.render([each | {"content": content_text(each)} for each in messages], **options)
        except Exception as error:  # a template is a program, and can fail in any way
            return error

    def _encode_text(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        if tokenizer.chat_template and self.config.use_chat_template is None and tokenizer not in _told_of_plain_text:
            _told_of_plain_text.add(tokenizer)
            log.warning(
                "The model has a chat template, but text in the column `prompt` is encoded as it is. "
                "Set `use_chat_template: true` to send it as a user's message."
            )
        return encode_text(tokenizer, text)
