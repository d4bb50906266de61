"""Makes a backward pass on CPU give the same bits each time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Left alone, a CPU's threads add up the gradient of a row that is indexed several times in any order."""
    deterministic: Any = torch.utils.deterministic
    with ExitStack() as undo:
        # The mode is the process's, so of calls that overlap only the one that set it takes it back.
        if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
            undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
            undo.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            deterministic.fill_uninitialized_memory = False
        yield
