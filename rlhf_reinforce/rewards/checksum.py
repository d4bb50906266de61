"""A checksum of the code behind a run's rewards, by which a resume notices that one was edited."""

import ast
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from inspect import unwrap
from pathlib import Path
from types import CodeType
from typing import Any

from .specs import Reward


def code_checksum(rewards: Sequence[Reward]) -> int:
    """Of a reward's whole file if it was named by that, and else of its function. Comments and layout do not count."""
    return zlib.crc32(ascii([_code(reward) for reward in rewards]).encode())


def _code(reward: Reward) -> Any:
    use = reward.spec if isinstance(reward.spec, str) else reward.spec["use"]
    if reward.built_in or use.strip("<>") == "model":
        return None
    if (file := use.rpartition(":")[0]).endswith(".py") and Path(file).is_file():
        return ast.unparse(ast.parse(Path(file).read_bytes()))
    function: Any = reward.function
    while isinstance(function, partial):
        function = function.func
    candidates: tuple[Any, ...] = (unwrap(function), getattr(function, "forward", None), type(function).__call__)
    return next((list(_contents(each.__code__)) for each in candidates if hasattr(each, "__code__")), None)


def _contents(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _contents(constant)
        else:
            yield sorted(constant, key=repr) if isinstance(constant, frozenset) else constant
