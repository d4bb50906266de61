"""A checksum of the code behind a run's rewards, by which a resume notices that one was edited."""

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
    return zlib.crc32(ascii([list(_contents(code)) for code in map(_code, rewards) if code]).encode())


def _code(reward: Reward) -> CodeType | None:
    use = reward.spec if isinstance(reward.spec, str) else reward.spec["use"]
    if reward.built_in or use.strip("<>") == "model":
        return None
    if (file := use.rpartition(":")[0]).endswith(".py") and Path(file).is_file():
        return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    function: Any = reward.function
    while isinstance(function, partial):
        function = function.func
    candidates = (unwrap(function), getattr(function, "forward", None), type(function).__call__)
    return next((each.__code__ for each in candidates if hasattr(each, "__code__")), None)


def _contents(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _contents(constant)
        else:
            yield sorted(constant, key=repr) if isinstance(constant, frozenset) else constant
