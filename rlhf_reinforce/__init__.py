"""Policy-gradient fine-tuning of Hugging Face causal language models."""

from typing import TYPE_CHECKING, Any

from .importing import load

if TYPE_CHECKING:
    from .config import Config
    from .errors import UserError
    from .reward_config import RewardConfig
    from .reward_trainer import RewardTrainer
    from .trainer import Trainer

__all__ = ["Config", "RewardConfig", "RewardTrainer", "Trainer", "UserError"]

_HOMES = {"Config": "config", "Trainer": "trainer", "UserError": "errors"}
_HOMES |= {"RewardConfig": "reward_config", "RewardTrainer": "reward_trainer"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and a mistyped setting should not wait for.
    if name in _HOMES:
        return getattr(load(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
