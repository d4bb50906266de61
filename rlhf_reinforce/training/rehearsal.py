"""Finds out before step 1 what would make the first checkpoint fail."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..config import RewardConfig, Settings
from ..errors import UserError
from ..runs.files import writing_to


def rehearse_save(model: Any, tokenizer: Any, settings: Settings, folder: Path) -> None:
    """Writes all but the weights to a scratch folder, and checks that `folder` has room for those."""
    parts = {"tokenizer": tokenizer}
    if isinstance(settings, RewardConfig) or not settings.lora_r:  # a policy's adapter is saved without it
        parts["model's config"] = model.config
    parts |= {f"adapter `{name}`'s config": each for name, each in getattr(model, "peft_config", {}).items()}
    with TemporaryDirectory() as scratch:
        for name, part in parts.items():
            try:
                with writing_to(Path(scratch).parent):
                    part.save_pretrained(scratch)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise UserError(f"The {name} cannot be saved, so no checkpoint could be: {error!s:.300}") from None
    copies = 4 if settings.optimizer == "adamw" else 2  # in the model's file, in the state, and two moments
    needed = copies * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # some mounted stores report no size
        raise UserError(
            f"A checkpoint takes at least {needed / 1e6:,.1f} MB, but {folder} has {disk.free / 1e6:,.1f} MB free. "
            "Free some space, or use another `output_dir`."
        )
