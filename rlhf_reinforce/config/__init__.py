"""The settings of each kind of run, and the algorithms' presets. Importing this does not load torch."""

from .policy import Config
from .reward import RewardConfig
from .settings import Settings, setting

__all__ = ["Config", "RewardConfig", "Settings", "setting"]
