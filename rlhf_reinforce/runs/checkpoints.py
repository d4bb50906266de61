"""Checkpoint folders: JSON and safetensors, under a manifest of checksums."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from .files import atomic, standing
from .migration import upgraded, upgraded_provenance
from .provenance import FORMAT, PROVENANCE, Provenance, too_new

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST, RECORD, TENSORS = "manifest.json", "run.json", "state.safetensors"
SHARDS = "state*.safetensors"  # a reader takes the tensors from any number of files
ModelWriter = Callable[[Path], None]


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: "dict[str, Tensor]"
    state: dict[str, Any]  # anything that JSON holds
    folder: Path | None = None  # where it was restored from, until `Run.begin` puts the run folder in order
    provenance: Provenance | None = None  # as restored; it is written with the model


def write(target: Path, checkpoint: Checkpoint, settings: dict[str, Any], write_model: ModelWriter | None) -> None:
    with atomic(target) as folder:
        folder.mkdir()
        if write_model:
            write_model(folder)
        if checkpoint.tensors:
            from safetensors.torch import save_file

            save_file({name: t.detach().cpu().contiguous() for name, t in checkpoint.tensors.items()}, folder / TENSORS)
        record = {"format": FORMAT, "step": checkpoint.step, "settings": settings, "state": checkpoint.state}
        (folder / RECORD).write_text(json.dumps(record, indent=1))
        files = {p.relative_to(folder).as_posix(): _digest(p) for p in sorted(folder.rglob("*")) if p.is_file()}
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "sha256": files}, indent=1))


def read(folder: Path) -> Checkpoint:
    from safetensors.torch import load_file

    record, tensors = read_record(folder), dict[str, Any]()
    for path in sorted(folder.glob(SHARDS)):
        # Copies, because the file will be deleted while they are in use.
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    return Checkpoint(record["step"], tensors, record["state"], folder, read_provenance(folder))


def read_record(folder: Path) -> dict[str, Any]:
    """The `format`, `step`, `settings` and `state` of a checkpoint or of final/."""
    return upgraded(json.loads((folder / RECORD).read_bytes()))


def read_provenance(folder: Path) -> Provenance | None:
    """Of any folder that holds a model. None if that came from elsewhere."""
    if (folder / PROVENANCE).is_file():
        return Provenance.read(folder)
    if folder.is_dir() and not damage(folder, only=RECORD) and (record := read_record(folder))["format"] == 1:
        return upgraded_provenance(record, (folder / RECORD).stat().st_mtime)
    return None


def damage(folder: Path, only: str | None = None) -> str | None:
    """What is wrong with the folder's files, or with `only` that one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, files = int(manifest["format"]), manifest.get("sha256")
        if version <= FORMAT:
            for name in [only] if only else [RECORD, *files]:
                if _digest(folder / name) != files[name]:
                    return f"{name} does not match its checksum"
            return None
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, LookupError, TypeError):
        return f"{MANIFEST} is unreadable"
    raise too_new(folder, version)


def by_step(run: Path) -> dict[int, Path]:
    """Newest first."""
    found = {int(m[1]): p for name, p in standing(run).items() if (m := re.fullmatch(r"checkpoint-([0-9]+)", name))}
    return dict(sorted(found.items(), reverse=True))


def result(folder: Path) -> Path:
    """A run's final/, unless training has gone past it. Any other folder stands for itself."""
    final, saved = folder / "final", by_step(folder)
    if saved and (damage(final, only=RECORD) or read_record(final)["step"] < max(saved)):
        raise UserError(f"{folder} holds no finished run. Finish it with `--resume`, or use {saved[max(saved)]}.")
    return final if final.is_dir() else folder


def newest_whole(run: Path) -> tuple[Path | None, dict[Path, str]]:
    """With the newer ones that are damaged, and how."""
    damaged: dict[Path, str] = {}
    for folder in by_step(run).values():
        if not (fault := damage(folder)):
            return folder, damaged
        damaged[folder] = fault
    if damaged:
        faults = "".join(f"\n  {folder.name}: {fault}" for folder, fault in damaged.items())
        raise UserError(f"Every checkpoint in {run} is damaged:{faults}\nRestore one, or use another `output_dir`.")
    return None, {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
