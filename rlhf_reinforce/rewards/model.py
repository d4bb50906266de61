"""The documented import path of `RewardModel`, for users. The package itself never imports this file."""

from ..reward_model import RewardModel

__all__ = ["RewardModel"]
