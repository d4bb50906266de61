"""A table of rows, whatever it was read from."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from ..errors import UserError, suggest

Row = dict[str, Any]


def clean_name(name: Any) -> str:
    """` Ground Truth ` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def listed(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column[:]


@dataclass(frozen=True, repr=False, eq=False)
class Rows(Sequence[Row]):
    """Stored by column, so that a column costs nothing until it is read. Names are in lower case, without spaces."""

    name: str  # of the source, for messages
    store: Mapping[str, Any]  # each column gives one value for `[i]`, and a list of all for `[:]`
    indices: Sequence[int]  # into the columns
    lines: Sequence[int] | None = None  # where each value of a column starts in its text file
    spellings: Mapping[str, str] = field(default_factory=dict)  # the source's name for each column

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

    @property
    def columns(self) -> list[str]:
        return list(self.store)

    def column(self, name: str) -> list[Any]:
        if name not in self.store and (name := clean_name(name)) not in self.store:
            known = ", ".join(self.store)
            raise UserError(f"{self.name} has no column `{name}`, only {known:.300}.{suggest(name, self.store)}")
        values = listed(self.store[name])
        return values if self.indices == range(len(values)) else [values[i] for i in self.indices]

    def select(self, indices: Iterable[int]) -> "Rows":
        return replace(self, indices=[self.indices[i] for i in indices])

    def where(self, i: int) -> str:
        """Row `i`'s place in the source."""
        index = self.indices[i]
        return f"{self.name} line {self.lines[index]}" if self.lines else f"row {index + 1} of {self.name}"

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return replace(self, indices=self.indices[i])
        index = self.indices[i]
        return {name: values[index] for name, values in self.store.items()}

    def __iter__(self) -> Iterator[Row]:
        return (dict(zip(self.store, row, strict=True)) for row in zip(*map(self.column, self.store), strict=True))
