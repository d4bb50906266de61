"""TensorBoard, Weights & Biases and trackio, through Accelerate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..sharing import for_sharing

Log = Callable[[dict[str, Any], int], None]  # takes a step's values, and the step


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UserError(
                f"`report_to` names {name}, which is not installed. "
                f'In the folder of rlhf-reinforce, run `pip install ".[{name}]"`.'
            )


@contextmanager
def tracking(folder: Path, settings: dict[str, Any], first_step: int) -> Iterator[Log]:
    """Gives the function that logs to the trackers of `report_to`."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    # A resume repeats the steps after its checkpoint. TensorBoard can forget them; the others get a run per leg.
    name = folder.name + (f"-from-{first_step}" if first_step else "")
    # TensorBoard starts last: by starting it forgets steps, and another may yet refuse.
    options: dict[str, dict[str, Any]] = {
        "trackio": {"name": name, "group": folder.name},
        "wandb": {"name": name, "group": folder.name, "dir": str(folder)},
        "tensorboard": {"logging_dir": str(folder / "tensorboard"), "purge_step": first_step},
    }
    shared = for_sharing(settings)
    scalars = {key: value if isinstance(value, int | float | str) else str(value) for key, value in shared.items()}
    with _accelerate_state(), ExitStack() as started:
        try:
            wanted = (kind for kind in options if kind in settings["report_to"])
            trackers = [LOGGER_TYPE_TO_CLASS[kind]("rlhf-reinforce", **options[kind]) for kind in wanted]
            for tracker in trackers:
                tracker.start()
                started.callback(tracker.finish)
                tracker.store_init_configuration(scalars)
        except Exception as error:
            raise UserError(f"A tracker in `report_to` did not start: {error}\nSet it up, or remove it.") from error

        def log(values: dict[str, Any], step: int) -> None:
            for tracker in trackers:
                tracker.log(values, step=step)

        yield log


@contextmanager
def _accelerate_state() -> Iterator[None]:
    """Accelerate's trackers write to its logger, which raises unless its global state is set up.

    That state would bind an `Accelerator` that the caller makes later, so it is taken back unless one is using it.
    """
    from accelerate.state import PartialState, is_initialized

    was_set_up = bool(PartialState._shared_state)
    try:
        if not was_set_up:
            PartialState()
        yield
    finally:
        if not was_set_up and not is_initialized():
            PartialState._reset_state()
