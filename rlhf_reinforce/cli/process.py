"""Settings that last as long as the process. Only the command line makes them, since the process is its own."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import threading
from importlib import import_module
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
LINGER = 2.0  # seconds that a failed or stopped command waits for the threads and children of a reward


def tune_process() -> None:
    """Call it before any model runs."""
    if platform.libc_ver()[0] == "glibc":
        # Left alone, glibc hands each pass's memory back to the system, and the next pass has to fault it in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it would reach unaided
    # oneDNN would keep 1,024 kernels, at half a megabyte each, though one is built in well under a millisecond.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's in front of it
        os.environ.setdefault(name, "64")
    # On Apple's GPUs, an operator that torch lacks there then runs on the CPU.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")


def exit_despite_threads(status: int) -> None:
    """At exit Python waits for threads and children, which a reward that was given up may have left stuck."""

    def others() -> bool:
        threads = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        return bool(threads or ("multiprocessing" in sys.modules and sys.modules["multiprocessing"].active_children()))

    if others():
        from ..training.signals import exit_now

        timer = threading.Timer(LINGER, lambda: exit_now(status) if others() else None)
        timer.daemon = True
        timer.start()


def import_frozen(name: str) -> Any:
    """Imports a module, and hides from the garbage collector all that exists afterwards.

    torch and transformers create about a million objects that live until exit, and scanning those takes a second.
    """
    # Once a model may exist, freezing could keep it alive.
    if not gc.isenabled() or "transformers.modeling_utils" in sys.modules:
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if "transformers.modeling_utils" in sys.modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or a file that a reward left open would never be flushed
        gc.enable()
