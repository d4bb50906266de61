"""The processes of a run. They meet only here, and all of them always make the same calls."""

import atexit
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from torch import Tensor

from ..boundary import main_thread
from ..errors import UserError
from ..runs import show_messages

T = TypeVar("T")


class World:
    def __init__(self) -> None:
        for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
            if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
                raise UserError(
                    f"This launch uses {name}, which shards the model, but each process needs all of it to sample. "
                    "Launch with plain data parallelism: `accelerate launch --multi_gpu`, or `torchrun`."
                )
        self.device, self.rank, self.size = _join()
        self.working = False  # True inside `each`'s work, where an exception reaches every process
        if self.size == 1 and _several_were_asked_for():
            raise UserError(
                "This launch asks for several processes, but this one would train alone. Use `torchrun "
                "--nproc_per_node N`, or `accelerate launch --multi_gpu --num_processes N`, which works on CPUs too."
            )
        show_messages()
        if self.rank:  # the first process says all that the others would
            logging.getLogger("rlhf_reinforce").setLevel(logging.ERROR)
        elif self.size > 1:
            logging.getLogger(__name__).info(f"Running on {self.size} processes ({self.device.type}).")
        elif self.device.type == "cpu" and "ACCELERATE_MIXED_PRECISION" in os.environ and torch.get_num_threads() == 1:
            logging.getLogger(__name__).info("Using one core. For more, launch with `--num_cpu_threads_per_process`.")

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part; the parts follow each other in rank order."""
        return items[-(-len(items) * self.rank // self.size) : -(-len(items) * (self.rank + 1) // self.size)]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every process, and gives all of them all the results. If one fails, all do."""
        try:
            self.working = True
            result = work()
            self.working = False
        except BaseException as error:
            self.working = False
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            stop = isinstance(error, KeyboardInterrupt | SystemExit)
            self._gather((None, error if stop else UserError(f"Process {self.rank} failed. {cause}")))
            raise
        outcomes = self._gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def locally(self, work: Callable[[], T]) -> T:
        """As `each`, but every process keeps its result to itself."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first process, as if it were the only one, and gives all of them the result."""

        def alone() -> Any:
            size, self.size, self.working = self.size, 1, False
            try:
                return work()
            finally:
                self.size = size

        return self.each(alone if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def agree(self, values: dict[str, Any], weights: Iterable[Tensor]) -> None:
        """Refuses processes that were set up differently, and gives all of them the first one's weights."""
        first, *others = self._gather(values)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if other.get(name) != first[name]]:
                raise UserError(f"Processes 0 and {rank} differ in `{names[0]}`. Give all the same recipe and data.")
        for weight in weights if others else ():
            torch.distributed.broadcast(weight.data, 0)

    def add_up(self, tensor: Tensor) -> None:
        """Replaces `tensor` by its sum over the processes."""
        if self.size > 1:
            torch.distributed.all_reduce(tensor)

    def _gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        with main_thread.waiting():  # another process may be stuck in a reward
            return gather_object([value])


def _join() -> tuple[torch.device, int, int]:
    """This process's device and rank, and the number of processes.

    Accelerate's state is global, and would bind an `Accelerator` that the caller makes later. So it is set up only
    in a process that a launcher has started, and then only the part that says where the processes are.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    on_cpu = accelerator is None or parse_flag_from_env("ACCELERATE_USE_CPU")
    if "LOCAL_RANK" not in os.environ and not _several_were_asked_for():
        default = "cpu" if on_cpu or accelerator is None else accelerator.type
        return torch.device(os.environ.get("ACCELERATE_TORCH_DEVICE", default)), 0, 1
    # A process with no work waits for the others' sampling and rewards, which can outlast NCCL's 10 minutes.
    state = PartialState(cpu=on_cpu, timeout=timedelta(hours=2))
    if state.num_processes > 1:  # or the backend's threads outlive the interpreter, and abort a run that succeeded
        atexit.register(state.destroy_process_group)
    return state.device, state.process_index, state.num_processes


def _several_were_asked_for() -> bool:
    # Without `--multi_gpu`, `accelerate launch --num_processes N` starts one process, and leaves only these traces.
    if {"ACCELERATE_USE_CPU", "MASTER_PORT"} <= os.environ.keys() and "WORLD_SIZE" not in os.environ:
        return True
    return any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
