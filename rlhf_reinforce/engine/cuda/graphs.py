"""Records a step as a CUDA graph, which the device then replays without the host."""

import warnings
from collections.abc import Callable

import torch


def capture(step: Callable[[], None], sharing: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    """Runs `step` twice, and then records it. The graph shares its working memory with the `sharing` one."""
    step()  # compiling and tuning must not be recorded
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        # A step that waits for the device fails here, harmlessly. A failed capture can leave CUDA unusable.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=sharing.pool() if sharing else None, capture_error_mode="thread_local"):
        step()
    return graph
