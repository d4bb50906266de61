"""Writes one page that holds its data, its scripts and its charting library."""

import json
from datetime import datetime
from pathlib import Path
from string import Template
from typing import Any

from ...errors import UserError
from .. import logs
from ..files import atomic
from .contents import contents

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("text.js", "summary.js", "readout.js", "charts.js", "samples.js", "settings.js", "main.js")
_MARK = b'content="rlhf-reinforce"'


def write_report(run_dirs: list[Path], out: Path | None = None) -> Path:
    """By default the report of one run goes into its folder, and that of several to comparison.html."""
    folders = [Path(folder) for folder in run_dirs]
    for folder in folders:
        if not ((folder / logs.METRICS).is_file() and (folder / "config.yaml").is_file()):
            raise UserError(f"{folder} is not a run folder, which holds config.yaml and {logs.METRICS}.")
    out = Path(out or (folders[0] / "report.html" if len(folders) == 1 else "comparison.html"))
    if out.exists() and not _is_report(out):
        raise UserError(f"{out} exists and is not a report. Name another file to write to.")
    written = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    page = _page({"written": written, **contents(folders)})
    with atomic(out) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, "utf-8")
    return out


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(1000)


def _page(data: dict[str, Any]) -> str:
    from plotly.offline import get_plotlyjs

    return Template(_read("page.html")).substitute(
        style=_read("page.css"),
        plotly=get_plotlyjs(),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so that no text can end the script
        script="\n".join(map(_read, _SCRIPTS)),
    )


def _read(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")
