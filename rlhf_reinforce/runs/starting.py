"""Where a run starts from: its folder, and the checkpoint that `resume` names."""

import os
from pathlib import Path
from typing import NamedTuple

from ..config import Settings
from ..errors import UserError
from ..recipe import is_run_config
from . import checkpoints

Resume = bool | str | os.PathLike[str]  # true for the newest checkpoint, or the path of a checkpoint or a run


class Start(NamedTuple):
    folder: Path | None  # the run folder; None for a fresh one
    resumes: bool  # whether a run that the folder holds is gone on with
    checkpoint: Path | None = None  # the one that was named, if any


def find_start(settings: Settings, resume: Resume) -> Start:
    """A checkpoint goes on in its own run's folder, unless `output_dir` names another."""
    folder = Path(settings.output_dir).expanduser() if settings.output_dir else None
    if not isinstance(resume, str | os.PathLike) or not resume:
        if resume and folder is None:
            raise UserError("`--resume` needs `output_dir`: the folder of the run to go on with.")
        return Start(folder, bool(resume))
    path = Path(resume).expanduser()
    if checkpoints.by_step(path):
        if folder is None or folder.resolve() == path.resolve():
            return Start(path, True)
        return Start(folder, False, checkpoints.newest_whole(path.resolve())[0])
    _require_checkpoint(path)
    run = run_of(checkpoint := path.resolve())
    folder = folder or run
    return Start(folder, folder is not None and folder.resolve() == run, checkpoint)


def run_of(checkpoint: Path) -> Path | None:
    """The folder of the run that wrote a checkpoint, unless the checkpoint has been taken out of it."""
    run = checkpoint.parent
    return run if is_run_config(run / "config.yaml") and checkpoint in checkpoints.by_step(run).values() else None


def _require_checkpoint(path: Path) -> None:
    if not (path / checkpoints.MANIFEST).exists():
        beside = ", ".join(saved.name for saved in checkpoints.by_step(path.parent).values())
        hint = f"{path.parent} holds {beside}." if beside else "Name one such as run/checkpoint-50, or a run folder."
        raise UserError(f"There is no checkpoint at {path} to resume from. {hint}")
    if fault := checkpoints.damage(path):
        raise UserError(f"{path} is damaged: {fault}. Resume from another checkpoint.")
    if not any(path.glob(checkpoints.SHARDS)):
        raise UserError(f"{path} holds a model without its optimizer state. Resume from a checkpoint-N folder.")
