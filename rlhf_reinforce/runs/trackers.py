"""TensorBoard, Weights & Biases and trackio, through Accelerate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import UserError


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UserError(
                f"`report_to` names {name}, which is not installed. "
                f'In the folder of rlhf-reinforce, run `pip install ".[{name}]"`.'
            )


@contextmanager
def tracking(accelerator: Any, folder: Path, settings: dict[str, Any], first_step: int) -> Iterator[None]:
    """Inside, `accelerator.log` reaches the trackers of `report_to`."""
    # A resume repeats the steps after its checkpoint. TensorBoard can forget them; the others get a run per leg.
    name = folder.name + (f"-from-{first_step}" if first_step else "")
    options = {
        "tensorboard": {"purge_step": first_step},
        "wandb": {"name": name, "group": folder.name, "dir": str(folder)},
        "trackio": {"name": name, "group": folder.name},
    }
    # TensorBoard starts last: by starting it forgets steps, and another may yet refuse.
    accelerator.log_with = [name for name in reversed(options) if name in settings["report_to"]]
    accelerator.project_configuration.logging_dir = str(folder / "tensorboard")
    scalars = {key: value if isinstance(value, int | float | str) else str(value) for key, value in settings.items()}
    try:
        accelerator.init_trackers("rlhf-reinforce", scalars, options)
    except Exception as error:
        accelerator.trackers.clear()
        raise UserError(f"A tracker in `report_to` did not start: {error}\nSet it up, or remove it.") from error
    try:
        yield
    finally:
        while accelerator.trackers:  # `end_training` would also end the process group
            accelerator.trackers.pop().finish()
