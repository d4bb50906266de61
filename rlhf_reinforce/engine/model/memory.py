"""How much memory there is, and how much an update takes."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name, which is empty in version 2: the files of the limit and of the use, and the line of
# memory.stat that counts cached files which the kernel would drop.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int


def device_memory(device: torch.device) -> Memory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        # torch's allocator hands out again what it holds unused.
        return Memory(total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_container_limits()]
    return Memory(min(limit.total for limit in limits), max(0, min(limit.free for limit in limits)))


def _container_limits() -> Iterator[Memory]:
    """The limits on this process's control group and on those above it, which psutil does not see."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, used_file, droppable = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / controller / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a group with no limit has no such file, or "max" in it
                limit, used = (int((folder / name).read_text()) for name in (limit_file, used_file))
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield Memory(limit, limit - used + int(stats.get(droppable, 0)))


class Footprint(NamedTuple):
    """What an update takes beside the model, in bytes."""

    fixed: int  # gradients, the optimizer's state, the head's chunk, and weights cast to the compute dtype
    per_token: int

    def tokens_within(self, memory: int) -> int:
        return (memory - self.fixed) // self.per_token
