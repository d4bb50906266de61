"""A table of rows, whatever it was read from."""

import ast
import re
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice
from typing import Any

from pydantic_core import from_json

from ..errors import UserError, suggest

Row = dict[str, Any]

_OPENS_A_MAPPING = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")


def clean_name(name: Any) -> str:
    """` Ground Truth ` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def listed(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column[:]


def structured(value: Any) -> Any:
    """A CSV cell can hold mappings only as text: JSON, or Python's notation if pandas wrote it. Other text stays."""
    if isinstance(value, str) and _OPENS_A_MAPPING.match(value):
        for parse in (from_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(value.strip())
    return value


@dataclass(frozen=True, repr=False, eq=False)
class Rows(Sequence[Row]):
    """Stored by column, so that a column costs nothing until it is read. Names are in lower case, without spaces."""

    name: str  # of the source, for messages
    store: Mapping[str, Any]  # each column gives one value for `[i]`, and a list of all for `[:]`
    indices: Sequence[int]  # into the columns
    lines: Sequence[int] | None = None  # where each value of a column starts in its text file
    spellings: Mapping[str, str] = field(default_factory=dict)  # the source's name for each column
    delimiter: str | None = None  # between the cells of a spreadsheet; "" in a workbook
    inferred: Collection[str] = ()  # columns that neither the source nor a setting gave
    files: "_Joined | None" = None  # the rows of each file, if there are several

    @classmethod
    def from_columns(cls, name: str, named: Iterable[tuple[Any, Any]], lines: Sequence[int] | None = None) -> "Rows":
        store, spellings, count = {}, dict[str, str](), 0
        for spelling, values in named:
            if (clean := clean_name(spelling)) in store:
                raise UserError(f"{name} has two columns named alike: `{spellings[clean]}`, `{spelling}`. Rename one.")
            store[clean], spellings[clean], count = values, str(spelling), len(values)
        return cls(name, store, range(count), lines, spellings)

    @classmethod
    def from_records(cls, name: str, records: Iterable[Any], lines: Sequence[int] | None = None) -> "Rows":
        """A key that a row lacks has the value None. Only a chunk of the records is held at a time."""
        columns: dict[Any, list[Any]] = {}
        stream, count = iter(records), 0
        while chunk := list(islice(stream, 512)):
            for i, record in enumerate(chunk, count):
                if not isinstance(record, (dict, Mapping)):
                    place = cls(name, {}, range(i + 1), lines).where(i)
                    raise UserError(f'{place} is {record!r:.60}, but a row needs named columns: {{"prompt": "..."}}.')
            columns |= {key: [None] * count for key in dict.fromkeys(chain(*chunk)) if key not in columns}
            for key, values in columns.items():
                values += [record.get(key) for record in chunk]
            count += len(chunk)
        return cls.from_columns(name, columns.items(), lines)

    @classmethod
    def joined(cls, name: str, files: Sequence["Rows"]) -> "Rows":
        """One file after another. A column that a file lacks is None there."""
        spellings = {column: spelling for file in files[::-1] for column, spelling in file.spellings.items()}
        columns = dict.fromkeys(chain(*(file.store for file in files)))
        store = {column: _Joined([file._unread(column) for file in files]) for column in columns}
        delimiters = [file.delimiter for file in files if file.delimiter is not None]
        delimiter = ";" if ";" in delimiters else next(iter(delimiters), None)
        return cls(name, store, range(sum(map(len, files))), None, spellings, delimiter, files=_Joined(files))

    @property
    def columns(self) -> list[str]:
        return list(self.store)

    def column(self, name: str) -> list[Any]:
        if name not in self.store and (name := clean_name(name)) not in self.store:
            known = ", ".join(self.store)
            raise UserError(f"{self.name} has no column `{name}`, only {known:.300}.{suggest(name, self.store)}")
        values = listed(self.store[name])
        return values if self.indices == range(len(values)) else [values[i] for i in self.indices]

    def field(self, name: str) -> list[Any] | None:
        """A column, or a field inside one, such as `reward_model.ground_truth`. None if no row has it."""
        if clean_name(name) in self.store:
            return self.column(name)
        outer, _, key = name.rpartition(".")
        parents = map(structured, outer and self.field(outer) or [])
        values = [parent.get(key) if isinstance(parent, dict) else None for parent in parents]
        return values if any(value is not None for value in values) else None

    def required(self, name: str, setting: str) -> list[Any]:
        """The `field` that `setting` names."""
        if (values := self.field(name)) is None:
            first = {column: structured(value) for column, value in self[0].items()}
            known = [*first, *(f"{column}.{key}" for column, v in first.items() if isinstance(v, dict) for key in v)]
            raise UserError(
                f"There is no column `{name}` in {self.name}, only: {', '.join(known):.300}. "
                f"Set `{setting}` to one of them.{suggest(clean_name(name), known)}"
            )
        return values

    def select(self, indices: Iterable[int]) -> "Rows":
        return replace(self, indices=[self.indices[i] for i in indices])

    def compact(self) -> "Rows":
        """The same rows, without the values that a selection left out."""
        whole = all(self.indices == range(len(values)) for values in self.store.values())
        return self if whole else Rows.joined(self.name, [self])

    def where(self, i: int) -> str:
        """Row `i`'s place in the source."""
        index = self.indices[i]
        if self.files is not None:
            file, index = self.files.locate(index)
            return file.where(index)
        return f"{self.name} line {self.lines[index]}" if self.lines else f"row {index + 1} of {self.name}"

    def _unread(self, name: str) -> Any:
        if name not in self.store:
            return [None] * len(self)
        return self.store[name] if self.indices == range(len(self.store[name])) else self.column(name)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return replace(self, indices=self.indices[i])
        index = self.indices[i]
        return {name: values[index] for name, values in self.store.items()}

    def __iter__(self) -> Iterator[Row]:
        return (dict(zip(self.store, row, strict=True)) for row in zip(*map(self.column, self.store), strict=True))


class _Joined:
    """Columns end to end, which stay unread."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.starts = parts, [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[Any, int]:
        number = bisect(self.starts, index) - 1
        return self.parts[number], index - self.starts[number]

    def __getitem__(self, i: int | slice) -> Any:
        if isinstance(i, slice):
            return list(chain(*map(listed, self.parts)))[i]
        part, index = self.locate(i)
        return part[index]
