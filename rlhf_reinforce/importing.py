"""Imports a module that brings torch and transformers with it."""

import gc
from functools import cache
from importlib import import_module
from typing import Any


@cache
def load(name: str) -> Any:
    """They make a million objects and no garbage, and scanning those again and again would take a fifth of the time."""
    if not gc.isenabled() or gc.get_freeze_count():  # the program manages the collector itself
        return import_module(f".{name}", __package__)
    gc.disable()
    try:
        return import_module(f".{name}", __package__)
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation
        gc.enable()
