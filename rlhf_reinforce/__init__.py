"""Policy-gradient fine-tuning of Hugging Face causal language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import Config, RewardConfig
    from .errors import UserError
    from .trainer import Trainer
    from .training.preference import RewardTrainer

__all__ = ["Config", "RewardConfig", "RewardTrainer", "Trainer", "UserError"]

_MODULES = {
    "Config": ".config",
    "RewardConfig": ".config",
    "RewardTrainer": ".training.preference",
    "Trainer": ".trainer",
    "UserError": ".errors",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and a mistyped setting should not wait for.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
