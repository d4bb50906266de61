"""What tells data apart from run to run: which rows are held out, and whether any has changed."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from pydantic_core import to_json

from ..errors import UserError
from .rows import Rows

_SAMPLED_ROWS = 256


def fingerprint(rows: Rows, prompt_column: str) -> str:
    """Covers every prompt and answer, and the other columns of some rows spread evenly over the data."""
    digest = hashlib.sha256()
    sample = [rows[i] for i in range(0, len(rows), len(rows) // _SAMPLED_ROWS + 1)]
    for values in [sample, *(rows.column(name) for name in (prompt_column, "answer") if name in rows.store)]:
        for start in range(0, len(values), 10_000):
            digest.update(to_json(values[start : start + 10_000], bytes_mode="hex", fallback=lambda _: None))
    return digest.hexdigest()[:16]


def split_off(rows: Rows, keys: Sequence[Hashable], size: float) -> tuple[Rows, Rows]:
    """The same for every `seed`, so that runs can be compared, and none is evaluated on what another trained on."""
    wanted = max(1, round(size * len(rows) if size < 1 else size))
    counts = Counter(keys)
    groups = list(counts)
    held, count = set(), 0
    for index in np.random.default_rng(0).permutation(len(groups)):
        if count >= wanted:
            break
        held.add(groups[index])
        count += counts[groups[index]]
    if count == len(rows):
        raise UserError(
            f"`eval_size: {size}` leaves nothing to train on: {rows.name} has {len(rows):,} rows with "
            f"{len(groups):,} different prompts. Lower it."
        )
    train = rows.select(i for i, key in enumerate(keys) if key not in held)
    return train, rows.select(i for i, key in enumerate(keys) if key in held)
