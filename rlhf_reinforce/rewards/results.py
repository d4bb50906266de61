"""Checks what a reward returned and logged, and adds the rewards up."""

import json
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from ..errors import UserError

Value = float | list[float] | None  # for one completion: a number, a number for each token, or nothing
Missing = Literal["mean", "zero"]

_LARGEST = 3.4e38  # beyond it, a reward is infinite in float32


class Logged:
    """Collects what rewards pass to `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[tuple[str, str], list[Any]] = {}  # by reward and column

    def functions(self, reward: str) -> dict[str, Callable[..., None]]:
        def log_metric(name: str, value: Any) -> None:
            if not hasattr(value, "__float__") and value is not None:
                raise UserError(f"`log_metric({name!r})` gave {value!r:.60}, which is not a number.")
            if value is not None and math.isfinite(number := float(value)):  # the mean of nothing is left out
                self._metrics.setdefault(str(name), []).append(number)

        def log_extra(column: str, values: Any) -> None:
            # As JSON, so that they can change no more, and pass between processes.
            text = json.dumps(list(values), default=_as_json, skipkeys=True)
            self._extras.setdefault((reward, str(column)), []).extend(json.loads(text))

        return {"log_metric": log_metric, "log_extra": log_extra}

    def metrics(self) -> dict[str, list[float]]:
        return {name: list(values) for name, values in list(self._metrics.items())}

    def extras(self, count: int) -> dict[str, list[Any]]:
        """A column that several rewards log is told apart by their names."""
        columns = [column for _, column in self._extras]
        return {
            f"{reward}/{column}" if columns.count(column) > 1 else column: listed(
                values, count, f"In reward `{reward}`, `log_extra({column!r})`"
            )
            for (reward, column), values in self._extras.items()
        }


def listed(values: Any, count: int, source: str) -> list[Any]:
    """One plain Python value per completion."""
    if hasattr(values, "reshape") and values.shape == (count, 1):  # as a classifier with one output gives
        values = values.reshape(count)
    values = _plain(values)
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise UserError(
            f"{source} gave 1 value, {values!r:.60}, for {count} completions. Give a list with one for each."
        )
    values = [value.item() if getattr(value, "shape", None) == (1,) else _plain(value) for value in values]
    if len(values) != count:
        raise UserError(f"{source} gave {len(values)} value(s) for {count} completions. Give exactly one for each.")
    return values


def checked(result: Any, name: str, lengths: list[int]) -> list[Value]:
    values: list[Value] = []
    for place, (value, length) in enumerate(
        zip(listed(result, len(lengths), f"Reward `{name}`"), lengths, strict=True)
    ):
        source = f"For completion {place + 1} of {len(lengths)}, reward `{name}`"
        if isinstance(value, list | tuple):
            if len(value) != length:
                raise UserError(
                    f"{source} gave a list of {len(value)} for {length} tokens. "
                    "Give one number, or one for each of its `completion_ids`."
                )
            values.append([_finite(each, source) for each in value])
        else:
            values.append(None if value is None or value != value else _finite(value, source))  # NaN is TRL's None
    return values


def total(value: Value) -> float | None:
    return sum(value) if isinstance(value, list) else value


def combined(
    rows: Sequence[Sequence[Value]], weights: Sequence[float], lengths: Sequence[int], missing: Missing
) -> list[tuple[list[float] | None, bool]]:
    """For each completion of a group, its reward at each token, and whether a missing value was filled in.

    `rows` holds each completion's values, one from each reward.
    """
    counted = [missing == "zero" or bool(weight) or not any(weights) for weight in weights]  # a weight of 0 only logs
    stand_ins = [
        _stand_in(values) if counts and missing == "mean" else None
        for values, counts in zip(zip(*rows, strict=True), counted, strict=False)  # a group may be empty
    ]
    sums: list[tuple[list[float] | None, bool]] = []
    for row, length in zip(rows, lengths, strict=True):
        if any(value is not None and counts for value, counts in zip(row, counted, strict=True)):
            whole = [stand_in if value is None else value for value, stand_in in zip(row, stand_ins, strict=True)]
            sums.append((_weighted_sum(whole, weights, length), whole != list(row)))
        else:
            sums.append((None, False))
    return sums


def _stand_in(values: Sequence[Value]) -> float | None:
    """The mean of what a reward gave, if it left gaps. It is exact, so that a group of equal values stays equal."""
    given = [number for value in values if (number := total(value)) is not None]
    return statistics.mean(given) if 0 < len(given) < len(values) else None


def _weighted_sum(values: Iterable[Value], weights: Iterable[float], length: int) -> list[float]:
    """A single number counts at the last token."""
    tokens = [0.0] * length
    for value, weight in zip(values, weights, strict=True):
        if isinstance(value, list):
            tokens = [so_far + weight * each for so_far, each in zip(tokens, value, strict=True)]
        elif value is not None:
            tokens[-1] += weight * value
    return tokens


def _finite(value: Any, source: str) -> float:
    number = float(value) if hasattr(value, "__float__") else math.nan
    if not abs(number) <= _LARGEST:
        raise UserError(f"{source} gave {value!r:.60}, which is not a finite number.")
    return number


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
