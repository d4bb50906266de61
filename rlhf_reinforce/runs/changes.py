"""What a resume may change, and changes.jsonl, which says what each resume did change."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError
from . import logs
from .checkpoints import read_provenance
from .provenance import Provenance

logger = logging.getLogger(__name__)

CHANGES = "changes.jsonl"

_FIXED = {
    "the saved weights belong to it": ("model", "lora_r", "lora_alpha"),
    "it is the policy that the run started from": ("adapter",),
    "the saved optimizer state belongs to it": ("optimizer",),
    "the saved baseline or critic belongs to it": ("baseline",),
    "it decides which prompts are trained on, and in which order": (
        *("seed", "dataset", "dataset_config", "dataset_split", "eval_size", "prompt_column", "max_prompt_length"),
        *("prompt_template", "shuffle_dataset"),
    ),
}
# Besides the rewards, these decide what `reward` and `eval_reward` measure.
_SCORING = ("answer_column", "missing_reward")
_EVALUATING = ("max_eval_prompts", "eval_num_generations", "eval_temperature", "system_prompt")


@dataclass(frozen=True)
class Change:
    """A resume after which the run is not quite what it was."""

    step: int  # the first that was taken after it
    settings: dict[str, list[Any]]  # by name, the value before and the value after
    rescaled: dict[str, int]  # for `reward` and `eval_reward`, the first step that does not compare with earlier ones


def read_changes(run: Path) -> list[Change]:
    """Oldest first."""
    return [Change(line["step"], line["settings"], line["rescaled"]) for line in logs.read(run / CHANGES)]


class Rescaling:
    """Follows the lines of metrics.jsonl, to find those that do not compare with earlier ones of their kind."""

    def __init__(self, changes: Iterable[Change]) -> None:
        self._ahead = [start for change in changes for start in change.rescaled.items()]

    def begins_with(self, line: logs.Line) -> bool:
        metric = "eval_reward" if logs.is_evaluation(line) else "reward"
        reached = [(name, step) for name, step in self._ahead if name == metric and step <= line["step"]]
        self._ahead = [start for start in self._ahead if start not in reached]
        return bool(reached)


def note_resume(
    run: Path, record: dict[str, Any], new: dict[str, Any], provenance: Provenance | None, was_evaluated: bool
) -> None:
    """Says and writes down how the settings `new` and `provenance` differ from those of the checkpoint of `record`."""
    step, settings = record["step"], allowed_changes(record, new)
    before, after = _scales(record["settings"]), _scales(record["settings"] | new)
    saved = read_provenance(run / f"checkpoint-{step}")
    changed = _edited_metrics(saved, provenance) if saved and provenance else set()
    changed |= {metric for metric in before if before[metric] != after[metric]}
    # An evaluation that was cut short is made up for, under the new settings.
    starts = {"reward": step + 1, "eval_reward": step + 1 if was_evaluated else step}
    rescaled = {metric: start for metric, start in starts.items() if metric in changed}
    for name, values in settings.items():
        logger.warning(f"{_describe(name, *values)}.")
    for metric, start in rescaled.items():
        logger.warning(f"From step {start} on, `{metric}` measures something else, and is compared anew.")
    if settings or rescaled:
        logs.append(run / CHANGES, [asdict(Change(step + 1, settings, rescaled))])


def allowed_changes(record: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """Each setting that differs from a checkpoint's, before and after. Raises if the run cannot go on with one."""
    allowed, refused = {}, []
    for name, was in record["settings"].items():
        if name == "output_dir" or (now := new.get(name, was)) == was:
            continue
        if name.startswith("lora_") and new.get("adapter"):  # its own shape wins, which is known only once it loads
            continue
        if name == "lora_target_modules":  # other layers are refused once it loads, so this only respells the same
            continue
        if name == "adapter" and was == os.path.join(now or "", "final"):  # a run folder stands for its final/
            continue
        if why := _objection(name, was, now, record):
            refused.append(f"  {_describe(name, was, now)}, but {why}.")
        else:
            allowed[name] = [was, now]
    if refused:
        fix = "Set these back, or start a new run in another `output_dir`; `adapter` can name this run's checkpoint."
        raise UserError("\n".join(["The run cannot go on with these settings:", *refused, fix]))
    return allowed


def _describe(name: str, was: Any, now: Any) -> str:
    return f"`{name}` was {was!r} and is now {now!r}"


def _edited_metrics(was: Provenance, now: Provenance) -> set[str]:
    """Those whose meaning changed in a way that no setting shows: by a reward's code, or the evaluation rows."""
    edited = {metric for metric, code in was.rewards.items() if now.rewards.get(metric) != code}
    if was.rewards and "eval" in was.data and now.data.get("eval") != was.data["eval"]:
        edited.add("eval_reward")
    return edited


def _objection(name: str, was: Any, now: Any, record: dict[str, Any]) -> str | None:
    if name == "max_steps" and now < record["step"]:
        return f"the run has reached step {record['step']}"
    if name == "model" and (record["format"] > 1 or record["state"].get("base")):
        return None  # its weights decide, once it is loaded
    if name == "baseline" and isinstance(was, float) and isinstance(now, float):
        return None
    gone = isinstance(was, str) and os.path.isabs(was) and not os.path.exists(was)  # as on a new machine
    if gone and Path(was).name == Path(str(now)).name:
        return None
    return next((why for why, names in _FIXED.items() if name in names), None)


def _scales(settings: dict[str, Any]) -> dict[str, list[Any]]:
    get = settings.get
    return {
        "reward": [_without_folders(get("rewards")), get("overlong_buffer"), *map(get, _SCORING)],
        "eval_reward": [
            _without_folders(get("eval_rewards") or get("rewards")),
            get("eval_max_completion_length") or get("max_completion_length"),
            *map(get, _SCORING + _EVALUATING),
        ],
    }


def _without_folders(value: Any) -> Any:
    """A reward's file or model is the same one after a move. Of a run's final/, the run's name counts too."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, str) and os.path.isabs(value):
        return Path(value).parts[-2 if Path(value).name == "final" else -1 :]
    return value
