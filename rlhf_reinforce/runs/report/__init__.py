"""report.html. Python decides what is shown, and the scripts in page/ draw it."""

from .writing import write_report

__all__ = ["write_report"]
