"""JSON Lines, JSON and Parquet files, and the lines of any text file."""

import bz2
import gzip
import lzma
from array import array
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ..errors import UserError
from .rows import Rows

_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def format_of(path: Path) -> str:
    """`.csv` for `train.CSV` and for `train.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def opened(path: Path, mode: str = "rb", **options: Any) -> Any:
    return _COMPRESSED.get(path.suffix.lower(), open)(path, mode, **options)


def text_lines(path: Path) -> Iterator[str]:
    try:
        with opened(path, "rt", encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        with opened(path, "rt", encoding="utf-8", errors="replace") as file:
            line = next(number for number, text in enumerate(file, 1) if "\ufffd" in text)
        raise UserError(f"{path} line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def read_json(path: Path) -> Rows:
    """One object per line, or one array of objects: both go by either extension."""
    start = next((line.strip() for line in text_lines(path) if not line.isspace()), "")
    whole, lines = start.startswith("[") or start == "{", array("q")

    def documents() -> Iterator[Any]:
        try:
            for number, text in enumerate(["".join(text_lines(path))] if whole else text_lines(path), 1):
                if not text.isspace():
                    lines.append(number)
                    yield from_json(text if whole else text.rstrip())
        except UserError:
            raise
        except ValueError as error:
            reason, _, place = str(error).rpartition(" at line ")
            line = int(place.split()[0]) if whole else lines[-1]
            raise UserError(
                f"{path} line {line} is not valid JSON ({reason}). Give an object per line, or an array."
            ) from None

    first = list(islice(rest := documents(), 2))
    if len(first) == 1 and (records := _array_in(first[0])) is not None:
        return Rows.from_records(str(path), records)
    return Rows.from_records(str(path), chain(first, rest), None if whole else lines)


def _array_in(document: Any) -> list[Any] | None:
    """The rows of a document that is not itself a row."""
    rows = document.get("data") if isinstance(document, dict) and "prompt" not in document else document
    return rows if isinstance(rows, list) and all(isinstance(row, dict) for row in rows[:1]) else None


def read_parquet(path: Path) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # Arrow reads a path faster than a Python file.
        with opened(path) if path.suffix.lower() in _COMPRESSED else nullcontext(path) as file:
            table = ParquetFile(file).read()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None
    return Rows.from_columns(str(path), zip(table.column_names, map(_ArrowColumn, table.columns), strict=True))


@dataclass(frozen=True)
class _ArrowColumn:
    array: Any

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, i: int | slice) -> Any:
        return self.array[i].to_pylist() if isinstance(i, slice) else self.array[i].as_py()
