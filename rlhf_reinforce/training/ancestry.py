"""What the runs that a model came from trained it on, and held out."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.clock import Clock
from ..data.order import epoch_order
from ..errors import UserError
from ..runs.checkpoints import read_provenance, read_record
from ..runs.provenance import Kind, Provenance
from .reading import Data, Source, T


@dataclass(frozen=True)
class Ancestry:
    past: Provenance | None = None  # the nearest run's, with the trained prompts of all
    suspect: Path | None = None  # a model of format 1 whose data has today's name, but no longer its contents

    def after(self, earlier: "Ancestry") -> "Ancestry":
        past = self.past or earlier.past
        if self.past and earlier.past:
            complete = self.past.complete and earlier.past.complete
            past = replace(self.past, trained=self.past.trained + earlier.past.trained, complete=complete)
        return Ancestry(past, self.suspect or earlier.suspect)


def find_ancestry(settings: dict[str, Any], source: Source[Any], visited: frozenset[Path] = frozenset()) -> Ancestry:
    """Of the folders that `adapter` and `model` name. A reward model has no use for a policy's prompts."""
    found = Ancestry()
    for name in filter(None, map(settings.get, ("adapter", "model"))):
        folder = Path(name).expanduser().resolve()
        past = None if folder in visited else read_provenance(folder)
        if past and past.kind == source.kind:
            found = found.after(Ancestry(past) if past.format > 1 else _retrace(folder, past, source, visited))
    return found


def retrace_draws(data: Data[Any], kind: Kind, seed: int, position: int) -> None:
    """Notes the rows that a run of format 1 had taken. A reward model's pairs count as soon as they are read."""
    if kind == "policy":
        for row in epoch_order(seed, 0, len(data.train))[:position].tolist():
            data.history.note_drawn(row)


def _retrace(folder: Path, past: Provenance, source: Source[Any], visited: frozenset[Path]) -> Ancestry:
    """Format 1 lists no prompts, so this finds the data that has its fingerprint, and takes its rows as it did."""
    record = read_record(folder)
    settings = record["settings"]
    if data := _find_data(settings, past, source):
        retrace_draws(data, past.kind, settings["seed"], record["state"]["position"])
        own = Ancestry(replace(past, trained=data.history.trained(), held_out=data.history.held_out))
    else:
        alike = Path(str(settings["dataset"])).name == Path(str(source.settings.dataset)).name
        own = Ancestry(replace(past, complete=False), folder if alike else None)
    return own.after(find_ancestry(settings, source, visited | {folder}))


def _find_data(settings: dict[str, Any], past: Provenance, source: Source[T]) -> Data[T] | None:
    """Tries today's data, and then the run's own, if that is a file or folder that is still there."""
    no_evaluation = dict.fromkeys(["eval_dataset", "eval_split", "eval_steps"])
    own_settings = type(source.settings).overridden(settings, {})
    candidates = [(source.settings, source.dataset)]
    candidates.append((own_settings.replace(dataset=source.settings.dataset), source.dataset))
    if os.path.exists(settings["dataset"] or ""):
        candidates.append((own_settings, None))
    for base, dataset in candidates:
        for size in dict.fromkeys([settings["eval_size"], None]):  # it was idle if an evaluation set was passed
            probe = replace(source, settings=base.replace(**no_evaluation, eval_size=size), dataset=dataset)
            with suppress(UserError), _quietly():
                data = replace(probe, eval_dataset=None).read(past, Clock(past.date))
                if data.fingerprints["train"] == past.data.get("train"):
                    return data
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("rlhf_reinforce.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
