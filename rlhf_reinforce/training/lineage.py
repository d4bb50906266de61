"""What a trainer stands on: its prompts, base weights, date and rewards. It writes that down, and checks it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Generic
from weakref import WeakKeyDictionary

from peft import PeftModel
from torch import Tensor
from torch.nn import Module

from ..data.clock import Clock
from ..data.history import PromptHistory
from ..data.upgrade import check_stored_reading
from ..engine.model.checksums import base_weights, checksum
from ..engine.model.embeddings import changed_embeddings, embedding_weights
from ..engine.network import unwrapped
from ..errors import UserError
from ..runs import Checkpoint
from ..runs.checkpoints import read_provenance
from ..runs.provenance import Provenance, require_base
from .ancestry import Ancestry, find_ancestry, retrace_draws
from .processes import World
from .reading import Source, T

logger = logging.getLogger(__name__)

_EMBEDDINGS = "embeddings/"  # opens their names among a checkpoint's tensors
# A model that is passed from one trainer to the next has no folder to ask.
_in_memory: WeakKeyDictionary[Module, tuple[Provenance, PromptHistory]] = WeakKeyDictionary()


class Lineage(Generic[T]):
    """Reads the data in the light of earlier runs. With `like`, it does so as that other model's trainer did."""

    def __init__(self, source: Source[T], model: Any, now: datetime, like: Provenance | None = None) -> None:
        self._source, self._is_named = source, not isinstance(model, Module)
        self._ancestry = Ancestry(like) if like else _ancestry(source, model)
        self.past = self._ancestry.past or Provenance(source.kind, now)
        self.clock = Clock(self.past.date)
        self.data = source.read(self.past, self.clock)
        if self.data.evaluation and not self.past.complete:
            logger.warning(
                "An earlier run of this model did not record its prompts, and its data was not found. "
                "The evaluation set may hold some of them."
            )
        self.embeddings: Mapping[str, Tensor] = {}  # those that go with the adapter
        self._base: dict[str, int] | None = None

    def attach(self, model: Any, tokenizer: Any, rewards: dict[str, int]) -> None:
        """Takes the model before it is trained, and refuses an adapter that belongs to other weights."""
        self._model, self._vocabulary, self._rewards = model, len(tokenizer), rewards
        adapter = getattr(self._source.settings, "adapter", None)
        if adapter and (theirs := read_provenance(Path(adapter))):
            require_base(model, theirs, adapter)
        if not isinstance(model, PeftModel):  # training changes these weights, so they cannot wait
            self._base = self._checksums() if self._is_named else {}
        _in_memory[unwrapped(model)] = (self.past, self.data.history)

    def agree(self, world: World, settings: dict[str, Any], trained: Mapping[str, Tensor]) -> None:
        """Refuses processes that stand on other data or weights, and gives all the first one's random weights."""
        if world.size > 1:
            base, history = world.locally(self.measure_base), self.data.history
            values = {
                "dataset": self.data.fingerprints["train"],
                "model": (base, list(self.embeddings)),
                "adapter": (self.clock.now, history.held_out, len(history.trained())),
            }
            world.agree(settings | values, [*trained.values(), *self.embeddings.values()])

    def measure_base(self) -> dict[str, int]:
        """Reads the frozen weights as they are now."""
        if isinstance(self._model, PeftModel):
            if not self._is_named or getattr(self._source.settings, "adapter", None):
                self.embeddings = changed_embeddings(self._model)
            self._base = self._checksums()
        return self._base or {}

    def provenance(self) -> Provenance:
        base, history = self.measure_base() if self._base is None else self._base, self.data.history
        _, newest = _in_memory[unwrapped(self._model)]
        if newest is not history:  # a later trainer on this model, such as one for a test set, is the one to hand on
            newest.add_trained(history.trained())
        return Provenance(
            kind=self._source.kind,
            date=self.clock.now,
            vocabulary=self._vocabulary,
            data=self.data.fingerprints,
            rewards=self._rewards,
            base=base,
            complete=self.past.complete,
            trained=history.trained(),
            held_out=history.held_out,
        )

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint needs besides the trained weights: new embeddings are random in each process."""
        return {_EMBEDDINGS + name: weight for name, weight in self.embeddings.items() if not weight.requires_grad}

    def require_held_out(self) -> None:
        """Refuses a split that may hold trained prompts."""
        if name := self.data.history.exhausted:
            raise UserError(
                f"The model has been trained on every prompt of {name}, so `eval_size` can hold none out. "
                "Set it to null, and name an `eval_dataset` if you have one."
            )
        if (folder := self._ancestry.suspect) and self.data.history.held_out:
            raise UserError(
                f"The data has changed since {folder} was trained on it, and that run did not record its prompts, so "
                "`eval_size` could pass them off as held out. Restore the data, or name an `eval_dataset`."
            )

    def resume(self, checkpoint: Checkpoint, trained: Mapping[str, Tensor], prefix: str) -> None:
        """Goes back to the checkpoint's date, split and embeddings. `prefix` opens its names of `trained`."""
        assert checkpoint.provenance and checkpoint.folder
        saved, folder = checkpoint.provenance, checkpoint.folder
        embeddings = _part(checkpoint, _EMBEDDINGS)
        own = embedding_weights(self._model) if embeddings and isinstance(self._model, PeftModel) else {}
        own = {name: weight for name, weight in own.items() if name in embeddings}
        if saved.vocabulary not in (None, self._vocabulary) or _shapes(own) != _shapes(embeddings):
            raise UserError(
                f"{folder} was trained with other tokens or embeddings ({saved.vocabulary:,} tokens, and now "
                f"{self._vocabulary:,}). Prepare the model and tokenizer as then, and pass both to the trainer."
            )
        if isinstance(self._model, PeftModel) or (self._is_named and saved.base != self._base):
            require_base(self._model, saved, folder)
        if differing := _shapes(trained).items() ^ _shapes(_part(checkpoint, prefix)).items():
            raise UserError(
                f"{folder} trained other weights than this run would, such as `{min(differing)[0]}`. "
                "Set `lora_target_modules` back, or pass the same model and adapter."
            )
        self._resume_data(saved, folder)
        if saved.format == 1:
            retrace_draws(self.data, saved.kind, self._source.settings.seed, checkpoint.state["position"])
        for name, weight in own.items():
            weight.data.copy_(embeddings[name])
        self.embeddings = own
        if not isinstance(self._model, PeftModel):
            self._base = saved.base or self._base

    def _resume_data(self, saved: Provenance, folder: Path) -> None:
        misdated = self.clock.was_read and self.clock.now != saved.date
        past, data, clock = saved, self.data, Clock(saved.date)
        if saved.format == 1:  # it split its data with no regard for earlier runs
            alone = self._source.read(saved, clock) if self._ancestry.past else data
            past = replace(self.past, date=saved.date, held_out=alone.history.held_out)
        if misdated or data.history.exhausted or data.history.held_out != past.held_out:
            data = self._source.read(past, clock)
        same = data.fingerprints["train"] == saved.data["train"]
        if saved.format == 1:
            check_stored_reading(data.train, folder, same)
        if not same:
            raise UserError(_CHANGED_DATA[saved.kind].format(folder=folder))
        data.history.add_trained(past.trained)
        self.past, self.data, self.clock.now, self._ancestry = past, data, saved.date, Ancestry(past)
        _in_memory[unwrapped(self._model)] = (past, data.history)

    def _checksums(self) -> dict[str, int]:
        own = set(self.embeddings.values())
        return {name: checksum(weight) for name, weight in base_weights(self._model).items() if weight not in own}


_CHANGED_DATA = {
    "policy": "The training data has changed since {folder} was saved, so its place in the data means nothing. "
    "Restore the data, or start a new run with that folder as `adapter`.",
    "reward": "The training pairs have changed since {folder} was saved. Restore the data, `group_column` and "
    "`max_length`, or start a new run with that folder as `model`.",
}


def _ancestry(source: Source[Any], model: Any) -> Ancestry:
    stored = find_ancestry(dict(source.settings), source)
    if isinstance(model, Module) and (known := _in_memory.get(unwrapped(model))):
        past, history = known
        return Ancestry(replace(past, trained=history.trained(), held_out=history.held_out)).after(stored)
    return stored


def _part(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): each for name, each in checkpoint.tensors.items() if name.startswith(prefix)}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
