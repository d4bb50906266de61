"""Imports a module that brings torch and transformers with it."""

import atexit
import gc
import sys
from importlib import import_module
from typing import Any


def load(name: str) -> Any:
    """They make a million lasting objects, and the garbage collector would spend a second on scanning them."""
    # Once a model may exist, freezing could keep it alive.
    if not gc.isenabled() or "transformers.modeling_utils" in sys.modules:
        return import_module(f".{name}", __package__)
    gc.disable()
    try:
        return import_module(f".{name}", __package__)
    finally:
        if "transformers.modeling_utils" in sys.modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or a file that the program left open would never be flushed
        gc.enable()
