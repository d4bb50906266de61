"""Which metrics are charted, and which of them share a chart."""

import re
from collections.abc import Sequence
from typing import Any

from ..logs import unscored_name
from .curves import Curves

MAX_OTHER_CHARTS = 40

_RESULTS = {
    "Reward": r"reward",
    "Accuracy": r"accuracy",
    "Evaluation": r"eval_(reward|accuracy|length_accuracy|pass@\d+)",
}
_DETAILS = {
    "Share unscored": r"(eval_)?(rewards/.*/)?unscored_ratio",
    "Skipped updates": r"skipped_updates",
    "Completion length, tokens": r"(eval_)?completions/mean_length",
    "Share cut off": r"(eval_)?completions/clipped_ratio",
    "Share of groups with equal rewards": r"frac_reward_zero_std",
    "Entropy per token": r"entropy",
    "KL per token": r"kl",
    "Margin": r"(eval_)?margin",
    "Loss": r"(eval_)?loss",
    "Value loss": r"value_loss",
    "Gradient norm": r"grad_norm",
    "Learning rate": r"learning_rate",
    "Seconds by stage": r"time/.*",
    "Tokens a second": r"tokens_per_second",
}
_EACH_REWARD = re.compile(r"(?:eval_)?rewards/(.*)/mean", re.DOTALL)
_SHOWN_UNLESS_ZERO = re.compile(f"{_DETAILS['Share unscored']}|{_DETAILS['Skipped updates']}")
_NOT_SHOWN = re.compile(
    r"(eval_)?(reward_std|rewards/.*/std|completions/m(in|ax)_length)|eval_(reward|accuracy)_(low|high)"
    r"|eval_(entropy|frac_reward_zero_std|pairs)|num_tokens|epoch|step_time|sampler_gap|clip_ratio/region_mean"
)


def choose_charts(run_names: Sequence[str], runs: Sequence[Curves]) -> tuple[list[dict[str, Any]], int]:
    """The charts, and how many more there was no room for.

    The lines of a chart are one run's related metrics or, in a comparison, one metric of each run.
    """
    metrics = [
        metric
        for metric in dict.fromkeys(name for run in runs for name in run.names)
        if not _NOT_SHOWN.fullmatch(metric)
        and not (_SHOWN_UNLESS_ZERO.fullmatch(metric) and all(run.is_zero(metric) for run in runs))
    ]
    groups, left_out = _grouped(sorted(metrics, key=lambda metric: metric.startswith("eval_")))
    charts = []
    for title, own in groups:
        if len(runs) == 1:
            charts.append(_chart(title, [_line(runs[0], metric, metric, style) for style, metric in enumerate(own)]))
            continue
        for metric in own:
            lines = [_line(run, metric, run_names[style], style) for style, run in enumerate(runs) if metric in run]
            charts.append(_chart(title, lines, metric if len(own) > 1 and metric != title else None))
    return charts, left_out


def _grouped(metrics: list[str]) -> tuple[list[tuple[str, list[str]]], int]:
    """Each title with its metrics. What is not known here, such as a value from `log_metric`, goes by its name."""
    patterns = _RESULTS | _DETAILS
    known: dict[str, list[str]] = {title: [] for title in patterns}
    rewards: dict[str, list[str]] = {}
    others: dict[str, list[str]] = {}
    for metric in metrics:
        if title := next((title for title, pattern in patterns.items() if re.fullmatch(pattern, metric)), None):
            known[title].append(metric)
        elif match := _EACH_REWARD.fullmatch(metric):
            rewards.setdefault(f"Reward {match[1]}", []).append(metric)
        else:
            others.setdefault(metric.removeprefix("eval_"), []).append(metric)
    groups = [
        *((title, known[title]) for title in _RESULTS),
        *(rewards.items() if len(rewards) > 1 else ()),  # a single reward is the total
        *((title, known[title]) for title in _DETAILS),
        *list(others.items())[:MAX_OTHER_CHARTS],
    ]
    return [group for group in groups if group[1]], max(len(others) - MAX_OTHER_CHARTS, 0)


def _chart(title: str, lines: list[dict[str, Any]], subtitle: str | None = None) -> dict[str, Any]:
    return {"title": title, "subtitle": subtitle, "lines": lines}


def _line(run: Curves, metric: str, label: str, style: int) -> dict[str, Any]:
    """A curve, with its interval and its unscored share at each point if it has them."""
    line = {"label": label, "style": style} | run.points(metric)
    if f"{metric}_low" in run and f"{metric}_high" in run:
        line |= {end: run.points(f"{metric}_{end}")["y"] for end in ("low", "high")}
    if (share := unscored_name(metric)) and not run.is_zero(share):
        line["unscored"] = run.points(share)["y"]
    return line
