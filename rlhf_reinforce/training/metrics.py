"""What scored groups say about a policy, under TRL's metric names."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter

import numpy as np

from ..rollouts import Group, Metrics, Rollouts

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations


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
    for name in scores[0].parts:
        if values := [value for score in scores if (value := score.parts.get(name)) is not None]:
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": _std(values)}
    if len(completions) > len(groups):
        metrics["frac_reward_zero_std"] = fmean(not group.varies for group in groups)
    metrics |= {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(not completion.finished for completion in completions),
        "entropy": fmean([completion.entropy for completion in completions], lengths),
    }
    return {name: fmean(values) for name, values in rollouts.logged.items() if values} | metrics


def evaluation(rollouts: Rollouts) -> Evaluation:
    groups, metrics = rollouts.groups, describe(rollouts)
    if scored := [group.totals for group in groups if group.totals]:
        right_or_wrong = all(total in (0, 1) for totals in scored for total in totals)
        means = [fmean(totals) for totals in scored]  # prompts are the independent units, not completions
        metrics["reward"] = fmean(means)
        if right_or_wrong or len(means) > 1:
            metrics["reward_low"], metrics["reward_high"] = (wilson if right_or_wrong else normal_interval)(means)
        most = min(map(len, scored))
        if right_or_wrong and most > 1:
            for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
                metrics[f"pass@{k}"] = fmean(pass_at_k(len(totals), int(sum(totals)), k) for totals in scored)
    return Evaluation({f"eval_{name}": value for name, value in metrics.items()}, groups)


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
