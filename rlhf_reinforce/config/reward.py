"""The settings of reward-model training."""

from collections.abc import Iterator
from typing import Any

from .settings import Settings, setting


class RewardConfig(Settings):
    """For `train-reward`."""

    group_column: str | None = setting(None, "`eval_size` keeps pairs that agree in this column on one side.")
    use_chat_template: bool | None = setting(None, "Force text pairs through the chat template, or past it.")
    max_length: int | None = setting(None, "Tokens of a prompt and reply; by default all that the model holds.", ge=1)

    pairs_per_step: int = setting(16, "Pairs in a step, over all processes.", ge=1)
    num_train_epochs: float = setting(1.0, "Passes over the pairs, unless `max_steps` is set.", gt=0)
    max_steps: int = setting(0, "Steps to train for; 0 leaves that to `num_train_epochs`.", ge=0)
    learning_rate: float = setting(1e-4, "Peak learning rate; a tenth of this default at `lora_r: 0`.", ge=0)
    save_steps: int = setting(500, "Write a checkpoint this often, and after the last step.", ge=1)

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        named = given.get("eval_dataset") or given.get("eval_split")
        return super().implied(given) | ({} if named else {"eval_size": 0.1})

    def contradictions(self) -> Iterator[str]:
        # The number of steps may be known only once the pairs are counted, and is checked again then.
        counted: dict[str, Any] = dict(self) | {"max_steps": self.max_steps or self.warmup_steps}
        return Settings.contradictions(self.model_construct(**counted))
