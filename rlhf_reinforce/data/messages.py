"""What a prompt may be: text, or a list of messages."""

import re
from typing import Any

from ..errors import UserError
from ..rollouts import Message
from .rows import structured

Content = str | list[Message]

_FORM = 'A prompt is text, or a list of messages such as [{"role": "user", "content": "..."}].'
_OPENS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
# ShareGPT's speakers, by role.
_SPEAKERS = {
    "system": ["system"],
    "user": ["human", "user"],
    "assistant": ["gpt", "chatgpt", "bing", "bard", "model", "assistant", "function_call"],
    "tool": ["observation", "tool"],
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}


def as_chat(content: Content, role: str) -> list[Message]:
    return ([{"role": role, "content": content}] if content else []) if isinstance(content, str) else content


def with_system(chat: list[Message], system: str | None) -> list[Message]:
    """A chat's own system message wins."""
    if not system or any(is_from("system", message) for message in chat):
        return chat
    return [{"role": "system", "content": system}, *chat]


def is_from(role: str, message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == role


def without_unset_keys(chat: list[Message]) -> list[Message]:
    """Arrow gives each message the keys of all the others, as None, and templates test for keys."""
    return [{key: value for key, value in message.items() if value is not None} for message in chat]


def standard_form(value: Any) -> Any:
    """A chat as messages with `role` and `content`, also if it came as text or in ShareGPT's words. The rest stays."""
    if isinstance(value, list):
        for each in value:
            if isinstance(each, dict) and "from" in each:
                return list(map(_from_sharegpt, value))
    elif isinstance(value, str):
        chat = structured(value)
        if isinstance(chat, list) and all(map(_is_message, chat)):
            return standard_form(chat)
        if chat is value and _OPENS_A_CHAT.match(value):
            raise UserError("starts like a list of messages, but is not valid JSON. Correct it.")
    elif _is_message(value):  # as ShareGPT gives the two sides of a pair
        return standard_form([value])
    elif hasattr(value, "tolist"):  # pandas holds a list as an array
        return standard_form(value.tolist())
    return value


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return ("role" in value and ("content" in value or "tool_calls" in value)) or str(value.get("from")) in _ROLES


def _from_sharegpt(turn: Any) -> Message:
    if not isinstance(turn, dict) or "from" not in turn or turn.get("role"):
        return turn
    if (speaker := str(turn["from"])) not in _ROLES:
        raise UserError(f"has a turn from {speaker!r:.40}, but the speakers are {', '.join(_ROLES)}.")
    if speaker == "function_call":
        calls = structured(turn.get("value"))
        tool_calls = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
        return {"role": "assistant", "content": "", "tool_calls": tool_calls}
    return {"role": _ROLES[speaker], "content": turn.get("value")}


def tool_schemas(cell: Any) -> list[dict[str, Any]] | None:
    """A row's tools, if they are JSON schemas. Anything else, such as a list of names, is only for rewards."""
    tools = _without_filler(structured(cell))
    tools = [tools] if isinstance(tools, dict) else tools
    is_schemas = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return tools if is_schemas else None


def _without_filler(value: Any) -> Any:
    """Arrow gives each tool the parameters of all the others, as None."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None or key == "default"}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_without_filler(item) for item in value] if isinstance(value, list) else value


def prompt_text(prompt: Any) -> str:
    """What a prompt says, system messages aside. Raises the end of a sentence about the prompt if it is malformed."""
    if isinstance(prompt, str):
        text = prompt.strip()
    elif isinstance(prompt, list) and len(prompt) == 1:  # the commonest chat needs no joining
        text = content_text(prompt[0]).strip()
    elif isinstance(prompt, list):
        contents = [content_text(message) for message in prompt]
        spoken = [content for content, message in zip(contents, prompt, strict=True) if message["role"] != "system"]
        text = "\n".join(spoken or contents).strip()
    elif prompt is None:
        raise UserError("is missing. Fill it in, or remove the row.")
    else:
        raise UserError(f"is {prompt!r:.80}. {_FORM}")
    if not text:
        raise UserError("is empty. Fill it in, or remove the row.")
    return text


def content_text(message: Message) -> str:
    """A message's content, which may come in parts."""
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str):
            return content
        if content is None and message.get("tool_calls"):
            return ""
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            return "".join(part["text"] for part in content)
    raise UserError(f"has the message {message!r:.80}. {_FORM}")
