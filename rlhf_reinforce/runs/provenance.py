"""provenance.json: what a model was trained on. It lies beside the weights, wherever they are saved."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from ..errors import UserError

FORMAT = 2  # of this file, and of a checkpoint as a whole
PROVENANCE = "provenance.json"
Kind = Literal["policy", "reward"]


@dataclass(frozen=True)
class Provenance:
    """It holds hashes and checksums, and no text or path."""

    kind: Kind
    date: datetime  # what chat templates take for now
    format: int = FORMAT
    vocabulary: int | None = None  # the tokenizer's size
    data: dict[str, str] = field(default_factory=dict)  # the fingerprint of each data set, such as `train` and `eval`
    rewards: dict[str, int] = field(default_factory=dict)  # a checksum of the code behind `reward` and `eval_reward`
    base: dict[str, int] = field(default_factory=dict)  # a checksum of each weight that the run started from
    complete: bool = True  # false if an earlier run's prompts could not be found out
    trained: bytes = b""  # the ids of the prompts that this run and those before it trained on
    held_out: bytes = b""  # the ids of the prompts that `eval_size` split off

    def write(self, folder: Path) -> None:
        encoded = {name: b64encode(getattr(self, name)).decode() for name in ("trained", "held_out")}
        (folder / PROVENANCE).write_text(json.dumps(vars(self) | encoded | {"date": self.date.isoformat()}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Provenance | None":
        """None if the file is another tool's."""
        try:
            stored = json.loads((folder / PROVENANCE).read_bytes())
            if not ("format" in stored and "kind" in stored):
                return None
            if stored["format"] <= FORMAT:
                values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
                values |= {name: b64decode(stored[name]) for name in ("trained", "held_out")}
                values["date"] = datetime.fromisoformat(stored["date"])
                return cls(**values)
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{folder / PROVENANCE} is damaged. Restore it, or use another checkpoint.") from None
        raise too_new(folder, stored["format"])


def too_new(folder: Path, version: int) -> UserError:
    return UserError(f"{folder} has format {version}, but this release reads up to {FORMAT}. Upgrade rlhf-reinforce.")


def require_base(model: Any, provenance: Provenance, folder: str | Path) -> None:
    """Refuses a model whose weights are not those that the one in `folder` was trained on."""
    from ..engine.model.checksums import first_difference

    if name := first_difference(model, provenance.base, first_rows=provenance.format == 1):
        raise UserError(
            f"{folder} was trained on other weights than `{model.name_or_path or 'the model'}` has, such as `{name}`. "
            "If its base model has moved, name that with `--model`. If it was changed in Python, pass it again."
        )
