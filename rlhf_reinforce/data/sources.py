"""From whatever names a data set to its rows."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError, refuse_if_gated, suggest
from .files import read_json, read_parquet
from .rows import Rows
from .spreadsheets import read_spreadsheet
from .word_problems import SIZES, word_problems

log = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "question", "problem")
_BUILT_IN = "word_problems"
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(
    source: Any,
    *,
    config_name: str | None = None,
    split: str | None = None,
    usual_splits: Sequence[str] = ("train",),
    expected: Collection[str] = (),
    name: str = "the data set",
) -> Rows:
    """Reads a file, a saved `datasets` folder, a hub or built-in name, a `datasets` object or a list of dicts.

    Without `split`, takes the first of `usual_splits` that exists. `expected` are column names, beside the usual ones,
    that help to find a spreadsheet's header. Messages use `name` for a source that has none.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        path = Path(os.path.expanduser(name))
        if name == _BUILT_IN:
            split = _pick(name, SIZES, split, usual_splits)
            return Rows.from_records(f"{name} ({split})", word_problems(split))
        if os.path.isfile(path) or (path.suffix.lower() in _SUFFIXES and not os.path.isdir(path)):
            source = _read_file(path, {*PROMPT_COLUMNS, "chosen", *expected})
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


def _read_file(path: Path, expected: Collection[str]) -> Rows:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UserError(f"Cannot tell the format of {path}. Save it as one of {', '.join(_SUFFIXES)}.")
    try:
        if suffix in (".csv", ".tsv"):
            return read_spreadsheet(path, expected)
        return read_parquet(path) if suffix == ".parquet" else read_json(path)
    except FileNotFoundError:
        beside = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise UserError(f"There is no data file {path}.{beside}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _load(name: str, path: Path, config_name: str | None, split: str | None) -> tuple[Any, str, str | None]:
    """A folder or hub data set, its name, and the split that is still to be picked."""
    local = os.path.isdir(path)
    if not local and (name.startswith((".", "/", "~")) or name.count("/") > 1 or not name):
        raise UserError(f"There is no data file or folder `{name}`.")
    import datasets

    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return datasets.load_from_disk(str(path)), name, split
        repository, _, named_config = (str(path), "", "") if local else name.partition(":")
        loaded = datasets.load_dataset(repository, named_config or config_name, split=split)
    except Exception as error:  # the library has no common base for network, access and format errors
        refuse_if_gated(error, f"datasets/{name.partition(':')[0]}")
        problem = "Cannot load the folder" if local else "There is no such file, and the hub does not give"
        hint = " Set `dataset_config`, or write `name:config`." if "config" in str(error).lower() else ""
        raise UserError(f"{problem} `{name}`.{suggest(name, [_BUILT_IN])}{hint}\n{error!s:.400}") from None
    return loaded, f"{name} ({split})" if split else name, None
