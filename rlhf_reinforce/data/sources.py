"""From whatever names a data set to its rows."""

import logging
import lzma
import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError, refuse_if_gated, suggest
from .files import format_of, read_json, read_parquet
from .folders import find_files, has_card, is_saved
from .layouts import KNOWN_COLUMNS
from .rows import Rows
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
    if isinstance(source, str | os.PathLike):
        if not (name := os.fspath(source)):
            raise UserError("The name of the data set is empty. Give a file, a folder or a hub name.")
        if (source := _find(name, expected)) is None:
            (source, name, split), config_name = _load(name, config_name, split), None
    if isinstance(source, Mapping):
        rows, split = _read_split(source, name, split, usual_splits), None
    else:
        rows = _as_rows(source, name)
    if split and not split.isidentifier():
        raise UserError(f"The split `{split}` works only with a source that has splits, unlike {name}. Remove it.")
    if unused := split or config_name:  # no error, as a recipe's hub data set is often swapped for a file
        log.warning(f"There is no split or configuration `{unused}` in {name}, so all its rows are used.")
    if not rows:
        raise UserError(f"There are no rows in {rows.name}.")
    return rows


def _find(name: str, expected: Collection[str]) -> Any:
    """Rows, or splits by name; a split may be a function that reads it. None leaves it to the `datasets` library."""
    path = Path(os.path.expanduser(name))
    if name == _BUILT_IN:
        return {split: partial(word_problems, split) for split in SIZES}
    if os.path.isdir(path):
        return None if is_saved(path) or has_card(path) else _splits_of(name, path, expected) or None
    if "*" in name and not os.path.exists(path):
        if not (splits := _splits_of(name, path, expected)):
            raise UserError(f"No data file matches `{name}`. The formats are {', '.join(_FORMATS)}.")
        return splits
    return _read_file(path, expected) if os.path.exists(path) or format_of(path) in _FORMATS else None


def _splits_of(name: str, path: Path, expected: Collection[str]) -> dict[str, Callable[[], Rows]]:
    found = find_files(path)
    readable = {file: split for file, split in found.items() if format_of(file) in _FORMATS}

    def read(split: str) -> Rows:
        files = [file for file in readable if readable[file] == split]
        if others := [file.name for file in found if readable.get(file) != split]:
            more = f" and {len(others) - 5:,} more" if others[5:] else ""
            log.info(f"{name} ({split}) is {len(files):,} of its files, without {', '.join(others[:5])}{more}.")
        return Rows.joined(f"{name} ({split})", [_read_file(file, expected) for file in files])

    return {split: partial(read, split) for split in readable.values()}


def _read_split(splits: Mapping[Any, Any], name: str, split: str | None, usual: Sequence[str]) -> Rows:
    """`split` may end with a slice, as in `train[:10%]`."""
    wanted, bracket, part = (split or "").partition("[")
    picked = _pick(name, splits, wanted or None, usual)
    name, source = f"{name} ({picked}{bracket}{part})", splits[picked]
    rows = _as_rows(source() if callable(source) else source, name)
    if bracket:
        from datasets import ReadInstruction

        try:
            (cut,) = ReadInstruction.from_spec(f"rows[{part}").to_absolute({"rows": len(rows)})
        except ValueError:
            raise UserError(f"The split `{split}` is no slice such as `train[:100]` or `train[:10%]`.") from None
        return Rows.joined(name, [rows[cut.from_ : cut.to]])
    return rows


def _pick(name: str, splits: Collection[str], split: str | None, usual: Sequence[str]) -> str:
    if split is None:
        split = next(
            (known for known in usual if known in splits), next(iter(splits)) if len(splits) == 1 else usual[0]
        )
    if split not in splits:
        raise UserError(
            f"There is no split `{split}` in {name}, only {', '.join(map(str, splits))}. "
            f"Set `dataset_split` or `eval_split` to one of them.{suggest(split, map(str, splits))}"
        )
    return split


def _as_rows(source: Any, name: str) -> Rows:
    if isinstance(source, Rows):
        return source.compact()
    if isinstance(source, Sequence):
        return Rows.from_records(name, source)
    if not (hasattr(source, "with_format") and hasattr(source, "num_rows")):
        raise UserError(f"Give a `datasets.Dataset`, a list of dicts or a name, not a {type(source).__name__}.")
    if source.format["type"] == "custom":  # its transform decides what the columns are
        return Rows.from_records(name, list(source))
    source = source.with_format(None)
    return Rows.from_columns(name, ((column, source[column]) for column in source.column_names))


def _read_file(path: Path, expected: Collection[str]) -> Rows:
    if (suffix := format_of(path)) not in _FORMATS:
        raise UserError(f"Cannot tell the format of {path}. Save it as one of {', '.join(_FORMATS)}.")
    try:
        return _WITH_HEADER[suffix](path, expected) if suffix in _WITH_HEADER else _SELF_DESCRIBING[suffix](path)
    except FileNotFoundError:
        beside = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise UserError(f"There is no data file {path}.{beside}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _load(name: str, config_name: str | None, split: str | None) -> tuple[Any, str, str | None]:
    """A folder or hub data set, its name, and the split that is still to be picked."""
    local = os.path.isdir(path := Path(os.path.expanduser(name)))
    if not local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(f"There is no data file or folder `{name}`.")
    import datasets

    try:
        if is_saved(path):
            return datasets.load_from_disk(str(path)), name, split
        repository, _, named_config = (str(path), "", "") if local else name.partition(":")
        loaded = datasets.load_dataset(repository, named_config or config_name, split=split)
    except Exception as error:  # the library has no common base for network, access and format errors
        refuse_if_gated(error, f"datasets/{name.partition(':')[0]}")
        problem = "Cannot load the folder" if local else "There is no such file, and the hub does not give"
        hint = " Set `dataset_config`, or write `name:config`." if "config" in str(error).lower() else ""
        raise UserError(f"{problem} `{name}`.{suggest(name, [_BUILT_IN])}{hint}\n{error!s:.400}") from None
    return loaded, f"{name} ({split})" if split else name, None
