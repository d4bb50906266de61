"""Why a run is not learning: what is known of it, the faults to look for, and the watch that follows them."""

from .watch import Finding, Watch, diagnose

__all__ = ["Finding", "Watch", "diagnose"]
