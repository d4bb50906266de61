"""Turns running out of memory into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import UserError


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The allocators of the CPU and of Apple's GPUs raise a plain RuntimeError.
        told = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
        if told or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise UserError(
                "Out of memory. Lower `micro_batch_tokens` or set `gradient_checkpointing: true`, which leave the "
                f"result as it is; or lower `max_completion_length`.\n{error!s:.200}"
            ) from error
        raise
