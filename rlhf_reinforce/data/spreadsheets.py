"""CSV and TSV files as spreadsheets save them, and workbooks. Every cell is text."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import UserError
from .files import format_of, opened, text_lines
from .rows import Rows, clean_name

log = logging.getLogger(__name__)

Record = tuple[int, list[str]]  # the line on which a row starts, and its cells

_TOP = 50  # lines in which the header is looked for


def read_csv(path: Path, expected: Collection[str]) -> Rows:
    """`expected` are column names, any of which marks the header."""
    csv.field_size_limit(2**31 - 1)
    top = list(islice(text_lines(path), _TOP))
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"  # a file of one column takes the first
    readings = {each: list(_records(path, top, 1, delimiter=each, skipinitialspace=True)) for each in delimiters}
    start, delimiter = _find_header(str(path), readings, expected)
    spaced = f"{delimiter} " in "".join(top[start - 1 : start])
    lines = islice(text_lines(path), start - 1, None)
    records = _records(path, lines, start, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    return replace(_table(str(path), records), delimiter=delimiter)


def read_workbook(path: Path, expected: Collection[str]) -> Rows:
    """The one sheet that names an expected column. The others are notes."""
    from python_calamine import CalamineError, load_workbook

    try:
        with opened(path) as file, load_workbook(file) as book:
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"{path} is not a readable workbook: {error}") from None
    grids = {
        title: [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
        for title, sheet in sheets.items()
    }
    headed = [title for title, grid in grids.items() if any(_names(cells, expected) for cells in grid[:_TOP])]
    if not headed:
        raise UserError(f"No sheet of {path} names a prompt's column in its first {_TOP} rows. Set `prompt_column`.")
    if len(headed) > 1:
        raise UserError(f"{path} has prompts in several sheets: {', '.join(headed)}. Save each as a file of its own.")
    name, records = f"{path} ({headed[0]})", list(enumerate(grids[headed[0]], 1))
    start, _ = _find_header(name, {"": records[:_TOP]}, expected)
    return replace(_table(name, iter(records[start - 1 :])), delimiter="")


class _Number(str):
    """The text of a cell that the workbook stores as a number."""


def _as_text(cell: Any) -> str:
    """A workbook stores 7 as 7.0, and shows only 15 digits of 0.1 + 0.2."""
    return _Number(f"{cell:.15g}") if isinstance(cell, float) else str(cell)


def _names(cells: list[str], expected: Collection[str]) -> bool:
    return any(clean_name(cell) in expected for cell in cells)


def _records(path: Path, lines: Iterable[str], start: int, **dialect: Any) -> Iterator[Record]:
    reader, line = csv.reader(lines, **dialect), start
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise UserError(
            f'{path} line {line} has a misplaced quote ({error}). Quote the whole cell, and write each " in it as "".'
        ) from None


def _find_header(name: str, readings: dict[str, list[Record]], expected: Collection[str]) -> tuple[int, str]:
    """The line and delimiter of the first row that names an expected column, or else of the first row.

    What stands above it is a title. Two rows as wide as it would be a table, so the search ends below them.
    """
    blank = {line for records in readings.values() for line, cells in records if not _width(cells)}
    choices = []
    for delimiter, records in readings.items():
        filled = [(line, cells) for line, cells in records if line not in blank]
        for index, (line, cells) in enumerate(filled):
            wide = [above for above, title in filled[:index] if _width(title) >= _width(cells)]
            stands_alone = _width(cells) == 1 and line + 1 in blank  # a title such as "Question"
            named = len(wide) < 2 and not stands_alone and _names(cells, expected)
            choices.append(((not named, line, -_width(cells)), delimiter, wide))
    if not choices:
        return 1, next(iter(readings))
    (_, line, _), delimiter, wide = min(choices, key=lambda choice: choice[0])
    if wide:
        log.warning(f"{name} line {wide[0]} is taken for a title, and line {line} for the header.")
    return line, delimiter


def _table(name: str, records: Iterator[Record]) -> Rows:
    """The first record is the header."""
    start, header = next(records, (1, []))
    header, values, lines = header[: _width(header)], list[str](), []
    count = len(header)
    for line, cells in records:
        if len(cells) != count and _width(cells) and not _width(cells) <= count <= len(cells):
            raise UserError(
                f"{name} line {line} has {len(cells)} cells, but the header on line {start} has {count}. Give each "
                f"row every column, and quote any text that holds the separator. If line {start} is a title, set "
                "`prompt_column`."
            )
        del cells[count:]
        # Files that were joined repeat their header.
        if cells and cells != header and (cells[0].strip() or _width(cells)):
            values += cells
            lines.append(line)
    return Rows.from_columns(name, ((each, values[i::count]) for i, each in enumerate(header) if each.strip()), lines)


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
