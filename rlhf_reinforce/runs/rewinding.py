"""Brings a run folder back to the step that the run goes on from. No checkpoint is lost on the way."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

import yaml

from ..recipe import is_run_config
from . import checkpoints, files, logs
from .changes import CHANGES
from .folder import LOGS, write_config
from .starting import Start, run_of

logger = logging.getLogger(__name__)


def rewind(folder: Path, start: Start, step: int, damaged: dict[Path, str], settings: dict[str, Any]) -> None:
    names = {path: name for name, path in files.standing(folder).items()}
    files.recover(folder)  # first, or a replaced copy would take the place of a damaged checkpoint
    for found, fault in damaged.items():
        bad = folder / names[found]
        aside = bad.rename(folder / f"damaged-{bad.name}-{_stamp()}")
        logger.warning(f"{bad} is damaged: {fault}. It is kept as {aside.name}, and checkpoint-{step} is used.")
    _set_later_aside(folder, step)
    write_config(folder, settings)
    if start.checkpoint and not start.resumes:  # it belongs to another folder
        if run := run_of(start.checkpoint):
            _copy_logs(run, folder)
        with files.atomic(folder / f"checkpoint-{step}") as copy:
            shutil.copytree(start.checkpoint, copy)
    for name in LOGS:
        if name != CHANGES or (folder / name).exists():
            logs.cut(folder / name, step)


def _set_later_aside(folder: Path, step: int) -> None:
    """What the run saved after `step` becomes a run folder of its own."""
    later = [path for saved, path in checkpoints.by_step(folder).items() if saved > step]
    final = folder / "final"
    if not checkpoints.damage(final, only=checkpoints.RECORD) and checkpoints.read_record(final)["step"] > step:
        later.insert(0, final)
    if not later:
        return
    (aside := folder / f"superseded-{_stamp()}").mkdir()
    _copy_logs(folder, aside)
    if is_run_config(folder / "config.yaml"):
        write_config(aside, yaml.safe_load((folder / "config.yaml").read_bytes()) | {"output_dir": str(aside)})
    for path in later:  # newest first, so that a kill in between leaves a run that has merely got less far
        path.rename(aside / path.name)
    logger.warning(f"What the run had saved after step {step} is kept in {aside}.")


def _copy_logs(source: Path, target: Path) -> None:
    for name in LOGS:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _stamp() -> int:
    return time.time_ns() // 10**6
