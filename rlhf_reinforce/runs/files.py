"""Writes that happen whole or not at all, whenever the process or the machine stops."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError

_PARTIAL, _REPLACED = ".partial-", ".replaced-"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FREE_SPACE = "What was saved before is whole.\nFree some space; a run then goes on with `--resume`."


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Explains a disk that takes no more. safetensors and tokenizers give the cause only as text."""
    try:
        yield
    except Exception as error:
        for code in (*_FULL, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST):
            if os.strerror(code) in str(error) and not isinstance(error, UserError):
                fix = _FREE_SPACE if code in _FULL else "Use another folder."
                raise UserError(f"Cannot write to {folder}: {os.strerror(code)}. {fix}") from None
        raise


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder, which then takes the place of `target`."""
    partial = target.with_name(f"{_PARTIAL}{os.getpid()}-{target.name}")
    replaced = target.with_name(_REPLACED + target.name)
    try:
        with writing_to(target.parent):
            yield partial
            for path in (*partial.rglob("*"), partial):
                sync(path)
            if target.is_dir():  # a rename cannot replace a folder; `recover` undoes this if the next one never comes
                target.rename(replaced)
            partial.replace(target)
            sync(target.parent)
    finally:
        delete(partial)
    delete(replaced)


def discard(folder: Path) -> None:
    """Renames first, so that half a folder never stands under its own name."""
    delete(folder.rename(folder.with_name(_PARTIAL + folder.name)))


def standing(folder: Path) -> dict[str, Path]:
    """What the folder will hold after `recover`, by name, and where each is now."""
    paths = sorted(folder.glob("*"), key=lambda path: not path.name.startswith(_REPLACED))
    return {path.name.removeprefix(_REPLACED): path for path in paths}


def recover(folder: Path) -> None:
    """Clears up after a process that was killed while it wrote."""
    for name, path in standing(folder).items():
        if path.name != name:
            path.rename(folder / name)
    for path in (*folder.glob(_REPLACED + "*"), *folder.glob(_PARTIAL + "*")):
        delete(path)


def sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
