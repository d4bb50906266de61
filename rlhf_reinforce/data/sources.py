"""From whatever names a data set to its rows."""

import logging
import lzma
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError, refuse_if_gated, suggest
from .files import format_of, read_json, read_parquet
from .folders import files_by_split
from .layouts import KNOWN_COLUMNS
from .rows import Rows, clean_name
from .spreadsheets import read_csv, read_workbook
from .word_problems import SIZES, word_problems

log = logging.getLogger(__name__)

_BUILT_IN = "word_problems"
_SELF_DESCRIBING = {".jsonl": read_json, ".ndjson": read_json, ".json": read_json, ".parquet": read_parquet}
_WITH_HEADER = dict.fromkeys((".csv", ".tsv"), read_csv) | dict.fromkeys((".xlsx", ".xls", ".ods"), read_workbook)
_FORMATS = (*_SELF_DESCRIBING, *_WITH_HEADER)


def read_rows(
    source: Any,
    *,
    config_name: str | None = None,
    split: str | None = None,
    usual_splits: Sequence[str] = ("train",),
    expected: Collection[str] = KNOWN_COLUMNS,
    name: str = "the data set",
) -> Rows:
    """Reads a file, a folder, a pattern, a hub or built-in name, a `datasets` object or a list of dicts.

    Without `split`, takes the first of `usual_splits` that exists. Any of the `expected` column names marks a
    spreadsheet's header. Messages use `name` for a source that has none.
    """
    if isinstance(source, Rows):
        source = Rows.joined(source.name, [source])  # without the rows that a selection left out
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        path = Path(os.path.expanduser(name))
        if name == _BUILT_IN:
            split = _pick(name, SIZES, split, usual_splits)
            return Rows.from_records(f"{name} ({split})", word_problems(split))
        if splits := _local_splits(name, path):
            split = _pick(name, splits, split, usual_splits)
            source = {split: _read_files(name, splits, split, expected)}
        elif not os.path.isdir(path) and (os.path.exists(path) or format_of(path) in _FORMATS):
            source = _read_file(path, expected)
        else:
            (source, name, split), config_name = _load(name, path, config_name, split), None
    if isinstance(source, Mapping):
        split = _pick(name, source, split, usual_splits)
        source, name = source[split], f"{name} ({split})"
    elif split and not split.isidentifier():
        raise UserError(f"The split `{split}` works only with a hub data set, which {name} is not. Remove it.")
    elif unused := split or config_name:  # no error, as a recipe's hub data set is often swapped for a file
        log.warning(f"There is no split or configuration `{unused}` in {name}, so all its rows are used.")
    rows = _as_rows(source, name)
    if not rows:
        raise UserError(f"There are no rows in {rows.name}.")
    return rows


def _pick(name: str, splits: Collection[str], split: str | None, usual: Sequence[str]) -> str:
    if split is None:
        split = next(
            (known for known in usual if known in splits), next(iter(splits)) if len(splits) == 1 else usual[0]
        )
    if split not in splits and clean_name(split) in splits:
        return clean_name(split)
    if split not in splits:
        raise UserError(
            f"There is no split `{split}` in {name}, only {', '.join(map(str, splits))}. "
            f"Set `dataset_split` or `eval_split` to one of them.{suggest(split, map(str, splits))}"
        )
    return split


def _as_rows(source: Any, name: str) -> Rows:
    if isinstance(source, Rows):
        return source
    if isinstance(source, Sequence):
        return Rows.from_records(name, source)
    if not (hasattr(source, "with_format") and hasattr(source, "num_rows")):
        raise UserError(f"Give a `datasets.Dataset`, a list of dicts or a name, not a {type(source).__name__}.")
    if source.format["type"] == "custom":  # its transform decides what the columns are
        return Rows.from_records(name, list(source))
    source = source.with_format(None)
    return Rows.from_columns(name, ((column, source[column]) for column in source.column_names))


def _local_splits(name: str, path: Path) -> dict[str, list[Path]]:
    """The files of a folder or a pattern. There are none if the source is for the `datasets` library to read."""
    is_pattern = "*" in name and not os.path.exists(path)
    if not (is_pattern or (name and os.path.isdir(path) and not _is_saved(path) and not _has_card(path))):
        return {}
    splits = files_by_split(path)
    if any(format_of(file) in _FORMATS for files in splits.values() for file in files):
        return splits
    if is_pattern:
        raise UserError(f"No data file matches `{name}`. The formats are {', '.join(_FORMATS)}.")
    return {}


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _has_card(folder: Path) -> bool:
    """A copy of a hub repository lists its configurations and their files in its README."""
    return (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes()


def _read_files(name: str, splits: dict[str, list[Path]], split: str, expected: Collection[str]) -> Rows:
    files = [file for file in splits[split] if format_of(file) in _FORMATS]
    others = [file.name for file in sorted(set().union(*splits.values()) - set(files))]
    log.info(f"{name} ({split}) is {len(files):,} of its files{f', without {_few(others)}' if others else ''}.")
    parts = []
    for file in files:
        rows = _read_file(file, expected)
        parts.append(rows if isinstance(rows, Rows) else rows[_pick(str(file), rows, split, ())])
    return Rows.joined(f"{name} ({split})", parts)


def _few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _read_file(path: Path, expected: Collection[str]) -> Rows | dict[str, Rows]:
    if (suffix := format_of(path)) not in _FORMATS:
        raise UserError(f"Cannot tell the format of {path}. Save it as one of {', '.join(_FORMATS)}.")
    try:
        return _WITH_HEADER[suffix](path, expected) if suffix in _WITH_HEADER else _SELF_DESCRIBING[suffix](path)
    except FileNotFoundError:
        beside = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise UserError(f"There is no data file {path}.{beside}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _load(name: str, path: Path, config_name: str | None, split: str | None) -> tuple[Any, str, str | None]:
    """A folder or hub data set, its name, and the split that is still to be picked."""
    local = os.path.isdir(path)
    if not local and (name.startswith((".", "/", "~")) or name.count("/") > 1 or not name):
        raise UserError(f"There is no data file or folder `{name}`.")
    import datasets

    try:
        if _is_saved(path):
            return datasets.load_from_disk(str(path)), name, split
        repository, _, named_config = (str(path), "", "") if local else name.partition(":")
        loaded = datasets.load_dataset(repository, named_config or config_name, split=split)
    except Exception as error:  # the library has no common base for network, access and format errors
        refuse_if_gated(error, f"datasets/{name.partition(':')[0]}")
        problem = "Cannot load the folder" if local else "There is no such file, and the hub does not give"
        hint = " Set `dataset_config`, or write `name:config`." if "config" in str(error).lower() else ""
        raise UserError(f"{problem} `{name}`.{suggest(name, [_BUILT_IN])}{hint}\n{error!s:.400}") from None
    return loaded, f"{name} ({split})" if split else name, None
