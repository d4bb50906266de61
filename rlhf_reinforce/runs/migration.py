"""Reads the records of earlier releases as today's. The stored files are never rewritten."""

from datetime import datetime
from typing import Any

from ..config import Config, RewardConfig
from ..sharing import without_secrets
from .provenance import Provenance

# What format 1 did, where a setting has been added since whose default does something else. A resumed run keeps
# its own value of each, unless the user gives one.
SETTINGS_OF_FORMAT_1 = {"missing_reward": "zero"}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A run.json with its `format` and all of today's settings. One that it lacks is at its default."""
    version, settings = record.get("format", 1), record["settings"]
    fields = (RewardConfig if _trains_a_reward_model(settings) else Config).model_fields
    added = {name: field.default for name, field in fields.items() if name not in settings}
    if version == 1:
        added |= {name: value for name, value in SETTINGS_OF_FORMAT_1.items() if name in added}
        settings = without_secrets(settings)  # it wrote some
    return record | {"format": version, "settings": settings | added}


def upgraded_provenance(record: dict[str, Any], saved: float) -> Provenance:
    """Format 1 has no date, so the time when the record was `saved` stands in.

    Its `base` covers only the first row of each matrix that has an adapter. It lists no prompts either: they follow
    from the record's settings and place in the data, where data with its fingerprint can still be found.
    """
    state = record["state"]
    return Provenance(
        kind="reward" if _trains_a_reward_model(record["settings"]) else "policy",
        date=datetime.fromtimestamp(saved),
        format=1,
        data={"train": str(state["data"])} if "data" in state else {},
        base=state.get("base", {}),
    )


def _trains_a_reward_model(settings: dict[str, Any]) -> bool:
    return "pairs_per_step" in settings
