"""metrics.jsonl and samples.jsonl. Each line starts with its step, so finding a step takes no parsing."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..rollouts import Group

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"
GROUPS_PER_STEP = 2
MUCH_UNSCORED = 0.25  # a mean that leaves out this share of the completions does not stand for them all
Line = dict[str, Any]
_STEP = re.compile(rb'\{"step": ?(\d+)')
_EVALUATION_SAMPLE = re.compile(rb'\{"step": ?\d+, ?"split": ?"eval"')


def append(path: Path, lines: Sequence[Line]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read(path: Path, wanted: Callable[[int], bool] = lambda step: True) -> Iterator[Line]:
    for step, text, _ in _scan(path):
        if wanted(step):
            with suppress(ValueError):
                yield json.loads(text)


def index_samples(path: Path) -> dict[str, dict[int, range]]:
    """By split and step, the bytes that hold its lines. They are written together, so they are adjacent."""
    index: dict[str, dict[int, range]] = {"train": {}, "eval": {}}
    for step, text, end in _scan(path):
        spans = index["eval" if _EVALUATION_SAMPLE.match(text) else "train"]
        spans[step] = range(spans[step].start if step in spans else end - len(text), end)
    return index


def read_spans(path: Path, spans: Sequence[range]) -> Iterator[Line]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for span in spans:
            file.seek(span.start)
            for text in file.read(len(span)).splitlines():
                with suppress(ValueError):
                    yield json.loads(text)


def cut(path: Path, last_step: int) -> None:
    """Drops what follows `last_step`, a torn line included. Makes the file if there is none."""
    size = max((end for step, _, end in _scan(path) if step <= last_step), default=0)
    with path.open("ab") as file:
        file.truncate(size)


def _scan(path: Path) -> Iterator[tuple[int, bytes, int]]:
    """The step, text and end offset of each whole line."""
    end = 0
    with suppress(FileNotFoundError), path.open("rb", buffering=1 << 20) as file:
        for text in file:
            end += len(text)
            if text.endswith(b"\n") and (match := _STEP.match(text)):
                yield int(match[1]), text, end


def plain(value: Any) -> Any:
    """What strict JSON can hold of a value: null for a number that is not finite, text for an unknown type."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def is_evaluation(line: Line) -> bool:
    """All of an evaluation's names start with `eval_`, so the last one tells."""
    return next(reversed(line), "").startswith("eval_")


def unscored_name(mean: str) -> str | None:
    """The metric that says what share of the completions this mean leaves out, if it is a mean of rewards."""
    prefix = "eval_" if mean.startswith("eval_") else ""
    if mean.startswith(f"{prefix}rewards/") and mean.endswith("/mean"):
        return f"{mean.removesuffix('mean')}unscored_ratio"
    return f"{prefix}unscored_ratio" if mean == f"{prefix}reward" or mean.startswith("eval_pass@") else None


def unscored(line: Line) -> float:
    """The share of a step's or an evaluation's completions that no reward scored."""
    prefix = "eval_" if is_evaluation(line) else ""
    if (share := line.get(f"{prefix}unscored_ratio")) is not None:
        return share
    # Logs of release 0.1.0 lack the share. They show only that nothing was scored, by completions with no reward.
    return float(f"{prefix}completions/mean_length" in line and f"{prefix}reward" not in line)


def main_metric(line: Line) -> str | None:
    """The name of the figure that says most about a step or an evaluation."""
    prefix = "eval_" if is_evaluation(line) else ""
    if f"{prefix}reward" in line or unscored(line):
        return f"{prefix}reward"
    return next((name for name in (f"{prefix}accuracy", f"{prefix}loss") if name in line), None)


def sample_lines(line: Line, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[Line]:
    """The first groups, which are a fair sample, and a group that carries a signal if none of those does."""
    # Groups of one or two are cheap, and say little each.
    chosen = list(range(len(groups)))[: max(GROUPS_PER_STEP, 4 // len(groups[0].scores or [0]))] if groups else []
    if not is_evaluation(line) and not any(groups[index].varies for index in chosen):
        chosen += [index for index, group in enumerate(groups) if group.varies][:1]
    head = {"step": line["step"], "split": "eval" if is_evaluation(line) else "train"}
    return [plain(head | _sample(groups[index], advantages[index] if advantages else None)) for index in chosen]


def _sample(group: Group, advantages: Sequence[float] | None) -> Line:
    completions = [
        {
            "text": score.text,
            "reward": score.total,
            "advantage": None if advantages is None else advantages[index],
            "tokens": len(completion.ids),
            "finished": completion.finished,
            "rewards": score.parts,
            "extra": score.extra,
        }
        for index, (completion, score) in enumerate(zip(group.completions, group.scores, strict=True))
    ]
    # Other columns can be large, such as a task's hidden tests.
    return {"prompt": group.prompt.content, "answer": group.prompt.columns.get("answer"), "completions": completions}
