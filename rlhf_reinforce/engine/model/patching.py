"""Stands in for modules' forward functions for a while. The model itself stays a plain transformers or peft model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def patched(forwards: Forwards) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward")
            if own is not None:
                vars(module)["forward"] = own
