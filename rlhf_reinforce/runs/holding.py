"""A run's hold on its folder: the lock, and finding the folder again after it was renamed or deleted."""

import os
import shutil
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from ..errors import UserError
from . import files, logs
from .folder import LOCK, fresh_folder, lock


class HeldFolder:
    """Keeps the lock and the logs open, since an open file can be found after a move, and read after its deletion."""

    path: Path
    _lock_file: BufferedReader

    def __init__(self, path: Path) -> None:
        self._logs: dict[str, BufferedReader] = {}
        self._take(path)

    def hold_logs(self, *names: str) -> None:
        """From here on the run writes to the folder."""
        self._was_unlocked = False
        for name in names:
            if (self.path / name).exists():
                self._logs[name] = (self.path / name).open("rb")

    def close(self) -> None:
        for file in self._logs.values():
            file.close()
        self._let_go()

    def follow(self) -> str | None:
        """Makes `path` the run's folder again, and says what had happened to it. None if nothing had."""
        if self._is_at(self.path / LOCK, self._lock_file) and (self.path / "config.yaml").exists():
            return None
        old = self.path
        if moved := self._moved_to():
            self.path, news = moved, f"The run folder {old} was moved."
            files.recover(moved)
        else:
            self._let_go()
            self._take_anew()
            news = f"The run folder {old} was deleted or emptied."
        lost = {name: file for name, file in self._logs.items() if not (self.path / name).exists()}
        for name, file in lost.items():
            with file, files.atomic(self.path / name) as copy, copy.open("wb") as target:
                shutil.copyfileobj(file, target)
        self.hold_logs(*lost)
        return news

    def _take(self, path: Path) -> None:
        self.path = path.resolve()  # a reward function may change the working folder
        self.path.mkdir(parents=True, exist_ok=True)
        self._was_unlocked = not (self.path / LOCK).exists()  # as a copied folder may be
        self._lock = lock(self.path)
        self._lock_file = (self.path / LOCK).open("rb")

    def _let_go(self) -> None:
        self._lock_file.close()
        self._lock.release()
        if self._was_unlocked:
            files.delete(self.path / LOCK)

    def _take_anew(self) -> None:
        """The same path if it is free, else a new folder beside it, else one under the working folder."""
        metrics = self.path / logs.METRICS
        with suppress(OSError, UserError):
            if not metrics.exists() or self._is_at(metrics, self._logs[logs.METRICS]):
                self._take(self.path)
                return
        try:
            self._take(fresh_folder(self.path.parent))
        except OSError:
            self._take(fresh_folder())

    def _moved_to(self) -> Path | None:
        import psutil

        paths = (Path(file.path) for file in psutil.Process().open_files())
        found = (path.parent for path in paths if path.name == LOCK and self._is_at(path, self._lock_file))
        return next((folder for folder in found if folder != self.path), None)

    @staticmethod
    def _is_at(path: Path, file: BufferedReader) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(file.fileno()))
        except OSError:
            return False
