"""The samples that fit on a page. Evaluations are few and matter most, so they have half of the room to themselves."""

import json
from pathlib import Path
from typing import Any

from .. import logs
from ..logs import Line

LEAST_EVALUATIONS, LEAST_STEPS = 100, 10  # long texts are shortened before fewer than these are shown
MOST_STEPS = 1000  # a slider has no more pixels
TEXT_LIMITS = (16_000, 8000, 4000, 2000, 1000, 500, 250)  # characters


def choose_samples(path: Path, room: int) -> dict[str, Any]:
    """About `room` bytes of groups in the order of their steps, and how many steps of each split were logged."""
    index = logs.index_samples(path)
    evaluated, used = _chosen(path, list(index["eval"].values()), LEAST_EVALUATIONS, room // 2)
    trained, _ = _chosen(path, list(index["train"].values()), LEAST_STEPS, max(room - used, room // 2))
    return {
        "samples": sorted(evaluated + trained, key=lambda group: group["step"]),
        "logged": {split: len(spans) for split, spans in index.items()},
    }


def _chosen(path: Path, spans: list[range], least: int, room: int) -> tuple[list[Line], int]:
    """The groups of as many steps as fit, with the longest texts that fit, and their size."""
    fitting = len(spans) * room // max(sum(map(len, spans)), 1)
    spans = _evenly(spans, min(max(fitting, least), MOST_STEPS))
    lines, size = list(logs.read_spans(path, spans)), sum(map(len, spans))
    groups = [_group(line, size) for line in lines]
    for limit in TEXT_LIMITS:
        if size <= 1.2 * room:  # the steps were chosen by their mean size, so they may be a little over
            break
        groups = [_group(line, limit) for line in lines]
        size = len(json.dumps(groups))
    return groups, size


def _evenly(spans: list[range], count: int) -> list[range]:
    """With the first and the last."""
    if len(spans) <= count:
        return spans
    return [spans[round(place * (len(spans) - 1) / (count - 1))] for place in range(count)]


def _group(line: Line, limit: int) -> Line:
    """A line of samples.jsonl, with all that users and models wrote as text of at most `limit` characters."""
    prompt, answer = line["prompt"], line.get("answer")
    messages = prompt if isinstance(prompt, list) else [{"content": prompt}]
    return line | {
        "prompt": [{"role": message.get("role"), "text": _text(_said(message), limit)} for message in messages],
        "answer": None if answer is None else _text(answer, limit),
        "completions": [
            completion
            | {"text": _text(completion["text"], limit)}
            | {"extra": {name: _text(value, limit) for name, value in completion["extra"].items()}}
            for completion in line["completions"]
        ],
    }


def _said(message: Line) -> Any:
    """Its content, unless it has more to it, such as tool calls."""
    rest = {name: value for name, value in message.items() if name != "role" and value is not None}
    return rest["content"] if rest.keys() == {"content"} else rest


def _text(value: Any, limit: int) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    half = limit // 2  # the answer is at the end
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} more characters are in {logs.SAMPLES} …]\n{text[-half:]}"
