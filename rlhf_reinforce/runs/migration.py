"""Reads the records of format 1 as those of today's format. The stored files are never rewritten."""

from datetime import datetime
from typing import Any

from .provenance import Provenance

# What format 1 did, where a setting has been added since and its default does something else.
_POLICY_SETTINGS = {"missing_reward": "zero"}
# Added since as well. A resume may not change them, so the record needs their values.
_SHARED_SETTINGS = {"shuffle_dataset": True, "prompt_template": None}


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    settings = _SHARED_SETTINGS | settings
    return settings if _trains_a_reward_model(settings) else _POLICY_SETTINGS | settings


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
