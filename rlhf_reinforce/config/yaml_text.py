"""Reads settings that are written in YAML, and refuses text that YAML would silently turn into something else."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml

from ..errors import UserError

log = logging.getLogger(__name__)

MAX_DEPTH = 32
MAX_ALIASED = 100_000  # characters that aliases may add to the text
_TOO_DEEP = f"nests lists and mappings more than {MAX_DEPTH} deep, which is the limit."
_QUOTE = "Put the text in 'single quotes', which keep it as typed."
_FREE_TEXT = ("system_prompt", "prompt_template", "chat_template", "stop_tokens", "pattern")
# Escapes that give a control character which nobody means, and LaTeX commands that start like \t, \n or \r.
_LATEX = re.compile(r"\\(?:[abefv]|text|[LP]|(?:times|theta|tan|tfrac|neq|nabla|right|rho|rangle)\b)[a-zA-Z]*")
# From where unquoted text ends: a comment on the same line, or an indented line that opens with ##.
_COMMENT = re.compile(r"[ \t]+(#.*)|\s*\n[ \t]+(##.*)")


def read_yaml(source: str | bytes, name: str, typed: bool = True) -> Any:
    """`name` is the file or option, for messages. Text that a program wrote, and so escaped, is not `typed`."""
    try:
        loader = yaml.SafeLoader(source)
        if (root := loader.get_single_node()) is None:
            return None
        for setting, node in _expanded(root, len(source) + MAX_ALIASED, name):
            if isinstance(node, yaml.MappingNode):
                _refuse_repeats(node)
            elif isinstance(node, yaml.ScalarNode) and typed:
                _check_text(node, setting, name)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        hint = f" {_QUOTE}" if re.search("escape|mapping values|unhashable|block end", str(error.problem)) else ""
        raise UserError(f"{name} line {line} is not valid YAML: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{name} is not plain text, at character {error.position + 1}. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{name} {_TOO_DEEP}") from None


def _expanded(root: yaml.Node, room: int, name: str) -> list[tuple[str, yaml.Node]]:
    """Each node once, with the key that it stands under. The walk follows aliases, as any use of the values will."""
    found: dict[yaml.Node, str] = {}
    stack = [("", root, 0)]
    while stack:
        setting, node, depth = stack.pop()
        found.setdefault(node, setting)
        room -= max(1, len(node.value)) if isinstance(node, yaml.ScalarNode) else 1
        if room < 0:
            raise UserError(f"The aliases (`*name`) in {name} add more than {MAX_ALIASED:,} characters, the limit.")
        if depth > MAX_DEPTH:
            raise UserError(f"{name} {_TOO_DEEP}")
        stack += [(key, child, depth + 1) for key, child in _children(node, setting)]
    return [(setting, node) for node, setting in found.items()]


def _children(node: yaml.Node, setting: str) -> Iterator[tuple[str, yaml.Node]]:
    if isinstance(node, yaml.SequenceNode):
        yield from ((setting, item) for item in node.value)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield "", key
            yield key.value if isinstance(key, yaml.ScalarNode) else "", value


def _refuse_repeats(mapping: yaml.MappingNode) -> None:
    """PyYAML lets the last of two equal keys win, which would ignore a setting."""
    seen = set()
    for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
        seen.add(key.value)


def _check_text(node: Any, setting: str, name: str) -> None:
    text, start, end = node.start_mark.buffer, node.start_mark.pointer, node.end_mark.pointer
    place = f"{name} line {node.start_mark.line + 1}: `{setting or 'the value'}`"
    if node.style == '"' and (escape := _LATEX.search(text[start:end].replace("\\\\", ""))):
        raise UserError(
            f"{place} has `{escape[0]}` in double quotes, where YAML reads `{escape[0][:2]}` as a control character. "
            f"{_QUOTE}"
        )
    is_prose = setting in _FREE_TEXT or (" " in node.value and "/" not in node.value)
    if node.style is None and is_prose and (found := _COMMENT.match(node.end_mark.buffer, end)):
        comment = (found[1] or found[2]).rstrip("\0\r")
        problem = f"{place} ends before `{comment:.60}`, since YAML reads a # after a space as a comment. {_QUOTE}"
        if not comment.startswith("# "):
            raise UserError(problem)
        if node.value and found[0].startswith(" # "):  # most likely a comment, but "Use # for titles" looks the same
            log.warning(f"{problem} If it is a comment, put two spaces before it.")
