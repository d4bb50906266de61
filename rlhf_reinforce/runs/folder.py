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
from ..recipe import RUN_HEADER, anchored, is_run_config
from . import checkpoints
from .files import atomic, standing
from .trackers import check_installed

LOCK = ".lock"
_OURS = ("config.yaml", "metrics.jsonl", "samples.jsonl", "report.html", "final")
_FIXED = {
    "the saved weights belong to it": ("model", "lora_r", "lora_alpha", "lora_target_modules"),
    "it is the policy that the run started from": ("adapter",),
    "the saved optimizer state belongs to it": ("optimizer",),
    "the saved baseline or critic belongs to it": ("baseline",),
    "it decides which prompts are trained on, and in which order": (
        *("seed", "dataset", "dataset_config", "dataset_split", "eval_size", "prompt_column", "max_prompt_length"),
    ),
}


def check_folder(settings: Settings, resume: bool) -> list[str]:
    """Refuses what `Run` would refuse, cheaply, and writes nothing. Returns the changes that a resume may make."""
    check_installed(settings.report_to)
    if not settings.output_dir:
        if resume:
            raise UserError("`--resume` needs `output_dir`: the folder of the run to go on with.")
        return []
    folder = Path(settings.output_dir).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"`output_dir` is {folder}, but {existing} is not a folder that can be written to.")
    if (folder / LOCK).exists():
        lock(folder).release()
    return check_contents(folder, settings, resume)


def check_contents(folder: Path, settings: Settings, resume: bool) -> list[str]:
    saved = list(checkpoints.by_step(folder).values())
    if not (taken := [*sorted(standing(folder).keys() & _OURS), *(path.name for path in saved)]):
        return []
    ours = is_run_config(folder / "config.yaml")
    if not (ours or any((path / checkpoints.MANIFEST).exists() for path in saved)):
        raise UserError(f"{folder} holds {', '.join(taken)}, which a run would overwrite. Use another `output_dir`.")
    if not resume:
        raise UserError(f"{folder} already holds a run. Go on with it with `--resume`, or use another `output_dir`.")
    if "final" in taken and not saved:
        raise UserError(f"{folder} holds a finished run and no checkpoint to go on from. Use another `output_dir`.")
    # A checkpoint's own record counts, since config.yaml may be the very recipe that was edited.
    for path in saved:
        if not checkpoints.damage(path, only=checkpoints.RECORD):
            return _changes(checkpoints.read_record(path), resolved(settings, folder))
    return []


def _changes(record: dict[str, Any], new: dict[str, Any]) -> list[str]:
    allowed, refused = [], []
    for name, was in record["settings"].items():
        if name == "output_dir" or (now := new.get(name, was)) == was:
            continue
        if name.startswith("lora_") and new.get("adapter"):  # its own shape wins, which is known only once it loads
            continue
        change = f"`{name}` was {was!r} and is now {now!r}"
        why = next((why for why, names in _FIXED.items() if name in names), None)
        moved = isinstance(was, str) and os.path.isabs(was) and not os.path.exists(was)  # as on a new machine
        if moved and Path(was).name == Path(str(now)).name:
            why = None
        if name == "baseline" and isinstance(was, float) and isinstance(now, float):
            why = None
        if name == "max_steps" and now < record["step"]:
            why = f"the run has reached step {record['step']}"
        if why:
            refused.append(f"  {change}, but {why}.")
        else:
            allowed.append(change)
    if refused:
        fix = "Set these back, or start a new run in another `output_dir`; `adapter` can name this run's checkpoint."
        raise UserError("\n".join(["The run cannot go on with these settings:", *refused, fix]))
    return allowed


def check_held_out(model: Path, settings: Settings) -> None:
    """Refuses to split an evaluation set off the data that a run's model was trained on, otherwise than it did."""
    if settings.eval_size and not checkpoints.damage(model, only=checkpoints.RECORD):
        was, now = checkpoints.read_record(model)["settings"], resolved(settings, model)
        same_data = all(was[name] == now[name] for name in ("dataset", "dataset_config", "dataset_split"))
        if same_data and was["eval_size"] != settings.eval_size:
            raise UserError(
                f"{model} was trained with `eval_size: {was['eval_size'] or 'null'}`, so this split could pass "
                "trained rows off as held out. Use that value, or an `eval_dataset`."
            )


def fresh_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    names = (Path("runs", f"{stamp}-{n}" if n > 1 else stamp) for n in count(1))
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
    """Every setting, with paths that hold from any working folder."""
    return anchored(settings.model_dump(mode="json"), Path.cwd()) | {"output_dir": str(folder.resolve())}


def write_config(folder: Path, values: dict[str, Any]) -> None:
    with atomic(folder / "config.yaml") as path:
        path.write_text(RUN_HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "utf-8")
