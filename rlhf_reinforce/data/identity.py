"""The fingerprint by which a resume tells whether its data has changed. Stored runs depend on its exact value."""

import hashlib
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from .rows import Rows

_SAMPLED_ROWS = 256


def fingerprint(rows: Rows, prompt_column: str) -> str:
    """Covers every prompt and answer, and the other columns of some rows spread evenly over the data.

    Inferred columns do not count as such, so that reading a further layout changes no stored fingerprint.
    """
    rows = replace(rows, store={name: values for name, values in rows.store.items() if name not in rows.inferred})
    digest = hashlib.sha256()
    sample = [_ordered(rows[i]) for i in range(0, len(rows), len(rows) // _SAMPLED_ROWS + 1)]
    for values in [sample, *(rows.column(name) for name in (prompt_column, "answer") if name in rows.store)]:
        for start in range(0, len(values), 10_000):
            chunk = values[start : start + 10_000]
            digest.update(_encoded(_ordered(chunk) if {set, frozenset} & set(map(type, chunk)) else chunk))
    return digest.hexdigest()[:16]


def _ordered(value: Any) -> Any:
    """A set of texts has another order in each process."""
    if isinstance(value, set | frozenset) and not all(isinstance(item, int | float) for item in value):
        return sorted(value, key=repr)
    if type(value) is dict:
        return {key: _ordered(item) for key, item in value.items()}
    return [_ordered(item) for item in value] if type(value) is list else value


def _encoded(value: Any) -> bytes:
    """JSON, in which an object of an unknown type is null, since its text may hold its address."""
    try:
        return to_json(value, bytes_mode="hex", fallback=lambda _: None)
    except Exception:  # a type that it knows can still fail in any way, as pandas' missing date does
        if isinstance(value, dict | list | tuple):
            return b",".join(map(_encoded, value.items() if isinstance(value, dict) else value))
        return ascii(value if isinstance(value, str) else type(value)).encode()
