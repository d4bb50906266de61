"""What may be written of the options in a `{use: ...}` mapping, such as a reward's.

A run's own files must load again, so they hold every option but the secrets. No list of names can be complete, so what
is meant for other people holds only options that are known to be harmless.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from .errors import UserError

LEFT_OUT, NOT_SHOWN = "<secret left out>", "<not shown>"
SPEC_KEYS = ("use", "weight", "name")  # the other keys of a mapping are options
HOW_TO_SUPPLY = f"In place of {LEFT_OUT}, write ${{env:NAME}} and set the environment variable NAME"

_VARIABLE = re.compile(r"\$\{env:(\w+)\}")
# Both read a name as lower-case words, so `xApiKey` is "x api key".
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|authori[sz]ation|(keys?|token)\b|(api|access|auth) tokens"
    r"|\b(o?auth|bearer|cookies?|creds|headers|jwt|pat|pw|pwd|sig|webhook)\b|\b(pass|pin)$"
)
_HARMLESS_NAME = re.compile(
    r"^.* (env|var|variable|file|path|dir|name|column|field)$"
    r"|\b(answer|cache|column|field|gold|input|json|label|output|prompt|required|score|solution|sort|text) keys?\b"
    r"|\b(answer|bos|end|eos|max|min|no|pad|per|sep|special|start|stop|think|unk|yes) token\b"
    r"|\bkey (words?|phrases?|points|terms)\b|\btoken (bonus|budget|cost|count|ids?|limit|penalty)\b"
)
# The group `secret` is left out. Where there is a group `name`, only if that is a secret's name.
_SECRETS_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://(?:\$\{env:)?+[^\s/:]*:(?!\d+/)(?P<secret>\S{1,500})@",  # a URL's password, which may itself hold / or @
        r"https?://(?P<secret>[^\s/:@]+)@",  # a token in place of its user
        r"[?&;](?P<name>[\w.-]+)=(?P<secret>[^\s&;#]+)",  # a query, or a database's connection string
        r"(?i)(?:\bpassword=|\bauthorization: *\w+ |\bbearer (?=[^\s\d]{0,40}\d))(?P<secret>[^\s&;]+)",
        r"(?<![\w-])(?P<secret>(?:sk-|hf_|gsk_|gh[pousr]_|github_pat_|xox[bp]-|AIza|AKIA)[\w-]{16,})",  # issued keys
    )
]


def without_secrets(settings: Any) -> Any:
    """For config.yaml, checkpoints and messages. It takes settings, or any part of them."""
    return _each_spec(settings, _without_secrets)


def for_sharing(settings: Any) -> Any:
    """For the report, trackers and the model card. Of the options of a user's own code, it keeps numbers and flags."""

    def chosen(spec: dict[str, Any]) -> dict[str, Any]:
        spec = _without_secrets(spec)
        if str(spec["use"]).isidentifier():  # built in
            return spec
        return {key: value if key in SPEC_KEYS or _is_numeric(value) else NOT_SHOWN for key, value in spec.items()}

    return _each_spec(settings, chosen)


def supplied(options: dict[str, Any], owner: str) -> dict[str, Any]:
    """The options with each `${env:NAME}` filled in. It refuses one whose secret was left out."""

    def fill(path: tuple[str, ...], value: Any) -> Any:
        if not isinstance(value, str):
            return value
        option = f"Option `{'.'.join(path)}` of {owner}"
        if LEFT_OUT in value:
            raise UserError(
                f"{option} is a secret, so the run did not record it. {HOW_TO_SUPPLY}. "
                "Or use the recipe that the run started from."
            )
        if unset := [name for name in _VARIABLE.findall(value) if not os.environ.get(name)]:
            raise UserError(f"{option} names the environment variable {unset[0]}, which is not set.")
        return _VARIABLE.sub(lambda found: os.environ[found[1]], value) if _VARIABLE.search(value) else value

    return _each_leaf(options, fill)


def _without_secrets(spec: dict[str, Any]) -> dict[str, Any]:
    def hide(path: tuple[str, ...], value: Any) -> Any:
        if value is None or value == "" or isinstance(value, bool | float) or path[0] in SPEC_KEYS:
            return value
        if any(map(_is_secret_name, path)) and not _VARIABLE.search(str(value)):
            return LEFT_OUT
        return _hidden_in(value) if isinstance(value, str) else value

    # Version 0.1.0 wrote `hidden` for a secret, and put `use` in angle brackets so that it would not load. It then
    # took a file in brackets for a relative path, and put the working folder before it.
    use = str(spec["use"])
    if ":" in use and any(value == "hidden" and _is_secret_name(str(key)) for key, value in spec.items()):
        spec = spec | {"use": use.rpartition("<")[2].rstrip(">")}
    return _each_leaf(spec, hide)


def _is_secret_name(name: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return bool(_SECRET_NAME.search(_HARMLESS_NAME.sub("", words)))


def _hidden_in(text: str) -> str:
    for pattern in _SECRETS_IN_TEXT:
        for found in reversed(list(pattern.finditer(text))):
            start, end = found.span("secret")
            is_literal = not text.startswith(LEFT_OUT, start) and not _VARIABLE.fullmatch(found["secret"])
            if is_literal and _is_secret_name(found.groupdict().get("name", "secret")):
                text = text[:start] + LEFT_OUT + text[end:]
    return text


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float | None)


def _each_spec(value: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(value, dict):
        return change(value) if "use" in value else {key: _each_spec(item, change) for key, item in value.items()}
    return [_each_spec(item, change) for item in value] if isinstance(value, list) else value


def _each_leaf(value: Any, change: Callable[[tuple[str, ...], Any], Any], path: tuple[str, ...] = ()) -> Any:
    """`change` gets the keys that lead to a leaf, and the leaf. A container in which nothing changes stays itself."""
    if type(value) is dict:
        changed: Any = {key: _each_leaf(item, change, (*path, str(key))) for key, item in value.items()}
        return value if all(changed[key] is item for key, item in value.items()) else changed
    if type(value) in (list, tuple):
        changed = [_each_leaf(item, change, path) for item in value]
        return value if all(new is old for new, old in zip(changed, value, strict=True)) else type(value)(changed)
    return change(path, value)
