"""Calling and combining rewards, and the built-in ones. Importing this loads neither torch nor sympy."""

from .arguments import TrainerState
from .builtin import exact_match_reward, finished_reward, format_reward, length_reward, math_reward
from .gold_check import CHECKED_ANSWERS
from .math.extract import extracted_answer
from .reward_set import RewardSet

__all__ = [
    "CHECKED_ANSWERS",
    "RewardSet",
    "TrainerState",
    "exact_match_reward",
    "extracted_answer",
    "finished_reward",
    "format_reward",
    "length_reward",
    "math_reward",
]
