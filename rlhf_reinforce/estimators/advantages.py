"""From rewards to the weight of each token."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import Config
from ..config.algorithms import GROUP_BASELINES
from .baselines import BASELINES, Episodes, mean_of_scored
from .returns import gae, n_step_returns, reward_to_go


class Estimate(NamedTuple):
    advantages: Tensor  # [N, T], 0 off the mask and on unscored completions
    targets: Tensor  # [N, T], what a critic should have predicted
    returns: Tensor  # [N], each completion's R


def estimate(episodes: Episodes, config: Config) -> Estimate:
    targets = reward_to_go(episodes.rewards, config.gamma)
    returns = targets[:, 0].contiguous()
    counted = episodes.mask & episodes.scored[:, None]
    active = counted
    if config.baseline == "value":
        assert episodes.values is not None, "the value baseline needs the critic's values"
        values = episodes.values.where(episodes.mask, 0)  # nothing follows the last token, even one that was cut off
        if config.gae_lambda is not None:
            targets = gae(episodes.rewards, values, config.gamma, config.gae_lambda) + values
        elif config.n_steps is not None:
            targets = n_step_returns(episodes.rewards, values, config.gamma, config.n_steps)
        advantages = targets - values
    elif not isinstance(config.baseline, str):
        advantages = targets - config.baseline
    elif config.baseline in GROUP_BASELINES:  # a completion is one action
        advantages = (returns - BASELINES[config.baseline](episodes, returns))[:, None].expand_as(targets)
        active = counted & _varies(returns, episodes)[:, None]
    else:
        advantages = targets - BASELINES[config.baseline](episodes, returns)[:, None]

    if config.normalize_advantages == "group":
        advantages = advantages / (_group_std(returns, episodes)[:, None] + 1e-4)
    elif config.normalize_advantages == "batch":
        advantages = _whiten(advantages.where(active, 0), counted)
    return Estimate(advantages.where(active, 0), targets, returns)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """0 up to `limit − buffer` tokens, then falling to −1 at the limit (Yu et al., 2025)."""
    return -max(0, length - (limit - buffer)) / buffer


def _varies(returns: Tensor, episodes: Episodes) -> Tensor:
    """Compares the extremes, since rounding can leave equal returns a standard deviation above 0."""
    high, low = (returns.where(episodes.scored, x).view(-1, episodes.group_size) for x in (-torch.inf, torch.inf))
    return (high.amax(1) > low.amin(1)).repeat_interleave(episodes.group_size)


def _group_std(returns: Tensor, episodes: Episodes) -> Tensor:
    scored, size = episodes.scored, episodes.group_size
    squares = (returns - mean_of_scored(returns, scored, size, with_own=True)).square().where(scored, 0)
    variance = squares.view(-1, size).sum(1) / (scored.view(-1, size).sum(1) - 1).clamp_min(1)
    return variance.sqrt().repeat_interleave(size)


def _whiten(advantages: Tensor, counted: Tensor) -> Tensor:
    chosen = advantages[counted]
    if len(chosen) < 2 or chosen.max() == chosen.min():
        return torch.zeros_like(advantages)
    return (advantages - chosen.mean()) / (chosen.var() + 1e-8).sqrt()
