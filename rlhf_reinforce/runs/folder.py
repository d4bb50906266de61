"""Which folder a run may use, and with which settings it may go on."""

import os
import time
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from ..config import Settings
from ..errors import UserError
from ..recipe import PRESETS_HEADER, RUN_HEADER, anchored, is_run_config
from ..sharing import HOW_TO_SUPPLY, LEFT_OUT, without_secrets
from . import checkpoints, logs
from .changes import CHANGES, allowed_changes
from .files import atomic, standing
from .starting import Resume, Start, find_start
from .trackers import check_installed

LOCK = ".lock"
LOGS = (logs.METRICS, logs.SAMPLES, CHANGES)
_OURS = ("config.yaml", *LOGS, "report.html", "final")


def check_folder(settings: Settings, resume: Resume) -> None:
    """Refuses what `Run` would refuse, cheaply, and writes nothing."""
    check_installed(settings.report_to)
    check_start(find_start(settings, resume), settings)


def check_start(start: Start, settings: Settings) -> None:
    if folder := start.folder:
        existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"`output_dir` is {folder}, but {existing} is not a folder that can be written to.")
        if (folder / LOCK).exists():
            lock(folder).release()
        check_contents(folder, start.resumes)
    # A checkpoint's own record counts, since config.yaml may be the very recipe that was edited.
    saved = [start.checkpoint] if start.checkpoint else checkpoints.by_step(folder).values() if folder else []
    if newest := next((path for path in saved if not checkpoints.damage(path, only=checkpoints.RECORD)), None):
        allowed_changes(checkpoints.read_record(newest), resolved(settings, newest.parent))


def check_contents(folder: Path, resumes: bool) -> None:
    saved = list(checkpoints.by_step(folder).values())
    if not (taken := [*sorted(standing(folder).keys() & _OURS), *(path.name for path in saved)]):
        return
    ours = is_run_config(folder / "config.yaml")
    if not (ours or any((path / checkpoints.MANIFEST).exists() for path in saved)):
        raise UserError(f"{folder} holds {', '.join(taken)}, which a run would overwrite. Use another `output_dir`.")
    if not resumes:
        raise UserError(
            f"{folder} already holds a run. Go on with it with `--resume` alone, or use another `output_dir`."
        )
    if "final" in taken and not saved:
        raise UserError(f"{folder} holds a finished run and no checkpoint to go on from. Use another `output_dir`.")


def started_from(model: Path, settings: Settings) -> bool:
    """Whether `model` is a checkpoint or final/ of a run whose base had the name that `settings` gives."""
    if checkpoints.damage(model, only=checkpoints.RECORD):
        return False
    return checkpoints.read_record(model)["settings"]["model"] == resolved(settings, model)["model"]


def fresh_folder(parent: Path = Path("runs")) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    parent.mkdir(exist_ok=True)
    names = (Path(parent, f"{stamp}-{n}" if n > 1 else stamp) for n in count(1))
    while True:
        try:
            (folder := next(names)).mkdir()
            return folder
        except FileExistsError:
            continue


def lock(folder: Path) -> BaseFileLock:
    """The system drops this lock when the process ends, however it ends."""
    held = FileLock(folder / LOCK, thread_local=False)
    try:
        held.acquire(timeout=0.3)  # `check_folder` in another process holds it for an instant
    except Timeout:
        raise UserError(f"Another run is using {folder}. Stop it, or use another `output_dir`.") from None
    return held


def resolved(settings: Settings, folder: Path) -> dict[str, Any]:
    """Every setting but the secrets, with paths that hold from any working folder."""
    values = without_secrets(settings.model_dump(mode="json"))
    return anchored(values, Path.cwd()) | {"output_dir": str(folder.resolve())}


def write_config(folder: Path, values: dict[str, Any]) -> None:
    header = RUN_HEADER + (f"# {HOW_TO_SUPPLY}.\n" if LEFT_OUT in str(values) else "")
    header += f"{PRESETS_HEADER}{values['algorithm']}\n" if "algorithm" in values else ""
    with atomic(folder / "config.yaml") as path:
        path.write_text(header + yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "utf-8")
