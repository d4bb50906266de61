"""The run folder: logs, checkpoints, diagnosis, report and export. Importing it loads neither torch nor plotly."""

from .changes import Change, read_changes
from .checkpoints import Checkpoint
from .diagnosis import Finding, diagnose
from .display import printable, show_messages
from .exporting import export
from .folder import check_folder
from .report import write_report
from .run import Run
from .starting import Resume

__all__ = [
    "Change",
    "Checkpoint",
    "Finding",
    "Resume",
    "Run",
    "check_folder",
    "diagnose",
    "export",
    "printable",
    "read_changes",
    "show_messages",
    "write_report",
]
