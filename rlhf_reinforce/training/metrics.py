"""What scored groups say about a policy, under TRL's metric names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter

import numpy as np

from ..rollouts import Group, Metrics, Rollouts

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations
# The names that a run logs itself. Those that start with `eval_` make a line of the log an evaluation.
_OURS = re.compile(
    r"step|epoch|num_tokens|tokens_per_second|step_time|time/(sampling|rewards|update)|eval_.*|pass@\d+"
    r"|reward(_std|_low|_high)?|frac_reward_zero_std|unscored_ratio|rewards/.*/(mean|std|unscored_ratio)"
    r"|completions/((mean|min|max)_length|clipped_ratio)|entropy|kl|(value_)?loss|grad_norm|learning_rate"
    r"|skipped_updates|sampler_gap|clip_ratio/region_mean"
)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics  # each name starts with `eval_`
    groups: list[Group]


class Stopwatch:
    """Times one step, and its stages."""

    def __init__(self) -> None:
        self._started = perf_counter()
        self._stages: Metrics = defaultdict(float)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self._stages[stage] += perf_counter() - started

    def metrics(self, tokens: int) -> Metrics:
        seconds = perf_counter() - self._started
        return {"tokens_per_second": tokens / seconds, **self._stages, "step_time": seconds}


def describe(rollouts: Rollouts) -> Metrics:
    """Completions that a reward did not score stay out of its figures."""
    groups = rollouts.groups
    completions = [completion for group in groups for completion in group.completions]
    scores = [score for group in groups for score in group.scores]
    lengths = [len(completion.ids) for completion in completions]
    metrics: Metrics = {}
    if totals := [total for group in groups for total in group.totals]:
        metrics |= {"reward": fmean(totals), "reward_std": _std(totals)}
    metrics["unscored_ratio"] = fmean(score.tokens is None for score in scores)
    for name in dict.fromkeys(name for score in scores for name in score.parts):
        if values := [value for score in scores if (value := score.parts.get(name)) is not None]:
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": _std(values)}
        metrics[f"rewards/{name}/unscored_ratio"] = (len(scores) - len(values)) / len(scores)
    if len(completions) > len(groups):
        metrics["frac_reward_zero_std"] = fmean(not group.varies for group in groups)
    metrics |= {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(not completion.finished for completion in completions),
        "entropy": fmean([completion.entropy for completion in completions], lengths),
    }
    logged = {name: fmean(values) for name, values in rollouts.logged.items() if values}
    return {f"logged/{name}" if _OURS.fullmatch(name) else name: value for name, value in logged.items()} | metrics


def evaluation(rollouts: Rollouts) -> Evaluation:
    groups, metrics = rollouts.groups, describe(rollouts)
    if scored := [group.totals for group in groups if group.totals]:
        right_or_wrong = all(total in (0, 1) for totals in scored for total in totals)
        means = [fmean(totals) for totals in scored]  # prompts are the independent units, not completions
        metrics["reward"] = fmean(means)
        if right_or_wrong or len(means) > 1:
            metrics["reward_low"], metrics["reward_high"] = (wilson if right_or_wrong else normal_interval)(means)
    return Evaluation({f"eval_{name}": value for name, value in (metrics | _passes(groups)).items()}, groups)


def _passes(groups: Sequence[Group]) -> Metrics:
    """pass@k, if every total is 0 or 1. A total that was partly filled in is neither a pass nor a failure."""
    measured = [[s.total for s in group.scores if s.total is not None and not s.filled] for group in groups]
    measured = [totals for totals in measured if totals]
    most = min(map(len, measured), default=0)
    if most < 2 or any(total not in (0, 1) for totals in measured for total in totals):
        return {}
    return {
        f"pass@{k}": fmean(pass_at_k(len(totals), int(sum(totals)), k) for totals in measured)
        for k in sorted({most, *(2**power for power in range(most.bit_length()))})
    }


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples hold a right one, which is unbiased for k fresh ones (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson(shares: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of values in [0, 1]. It is on the wide side for values between the two."""
    n, mean = len(shares), fmean(shares)
    half = _Z * math.sqrt(mean * (1 - mean) / n + (_Z / n) ** 2 / 4)
    middle, shrink = mean + _Z**2 / (2 * n), 1 + _Z**2 / n
    return max(0.0, (middle - half) / shrink), min(1.0, (middle + half) / shrink)


def normal_interval(values: Sequence[float]) -> tuple[float, float]:
    half = _Z * _std(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def _std(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
