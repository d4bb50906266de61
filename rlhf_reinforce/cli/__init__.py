"""The command line."""

from .parsing import main

__all__ = ["main"]
