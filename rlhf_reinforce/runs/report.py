"""report.html: one page that holds its data and its charting library."""

import json
from dataclasses import asdict
from math import ceil
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from ..sharing import for_sharing
from . import logs
from .diagnosis import diagnose
from .files import atomic

MAX_POINTS, SAMPLE_BYTES = 1000, 4_000_000  # of a curve, and of a page
_MARK = b'content="rlhf-reinforce"'


def write_report(run_dirs: list[Path], out: Path | None = None) -> Path:
    """By default the report of one run goes into its folder, and that of several to comparison.html."""
    from plotly.offline import get_plotlyjs

    folders = [Path(folder) for folder in run_dirs]
    for folder in folders:
        if not ((folder / logs.METRICS).is_file() and (folder / "config.yaml").is_file()):
            raise UserError(f"{folder} is not a run folder, which holds config.yaml and {logs.METRICS}.")
    out = Path(out or (folders[0] / "report.html" if len(folders) == 1 else "comparison.html"))
    if out.is_dir() or (out.exists() and _MARK not in out.read_bytes()[:1000]):
        raise UserError(f"{out} exists and is not a report. Name another file to write to.")
    names = [folder.resolve().name for folder in folders]
    runs = [
        {"name": name if names.count(name) == 1 else str(folder), **_contents(folder, SAMPLE_BYTES // len(folders))}
        for name, folder in zip(names, folders, strict=True)
    ]
    data = json.dumps(runs, separators=(",", ":")).replace("<", "\\u003c")  # so that no text can end the script
    head, middle, tail = Path(__file__).with_name("report.html").read_text("utf-8").split("/*INSERT*/")
    with atomic(out) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(head + get_plotlyjs() + middle + data + tail, "utf-8")
    return out


def _contents(folder: Path, sample_bytes: int) -> dict[str, Any]:
    try:
        settings = dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{folder / 'config.yaml'} no longer holds the run's settings as YAML.") from None
    history = list(logs.read(folder / logs.METRICS))
    points: dict[str, list[tuple[int, float]]] = {}
    for line in history:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                points.setdefault(name, []).append((line["step"], value))
    last = history[-1]["step"] if history else 0
    samples = folder / logs.SAMPLES
    stride = max(1, ceil(samples.stat().st_size / sample_bytes)) if samples.exists() else 1
    return {
        "step": last,
        "settings": logs.plain(for_sharing(settings)),
        "findings": [asdict(finding) for finding in diagnose(history, settings)],
        "curves": {name: _curve(series) for name, series in points.items()},
        "samples": list(logs.read(samples, lambda step: step % stride == 0 or step in (1, last))),
        "stride": stride,
    }


def _curve(points: list[tuple[int, float]]) -> dict[str, Any]:
    """A long curve becomes the means of neighbouring steps."""
    width = ceil(len(points) / MAX_POINTS)
    bins = [points[start : start + width] for start in range(0, len(points), width)]
    means = [float(f"{sum(value for _, value in part) / len(part):.6g}") for part in bins]
    return {"x": [part[-1][0] for part in bins], "y": logs.plain(means), "width": width}
