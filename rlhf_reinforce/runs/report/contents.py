"""Reads run folders, and gathers what the page shows of them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from ...errors import UserError
from ...sharing import for_sharing
from .. import logs
from ..changes import read_changes
from ..diagnosis import Watch
from .charts import choose_charts
from .curves import Curves
from .samples import choose_samples
from .summary import Summary

SAMPLE_BYTES = 4_000_000  # of a page


def contents(folders: list[Path]) -> dict[str, Any]:
    names = [folder.resolve().name for folder in folders]
    names = [name if names.count(name) == 1 else str(folder) for name, folder in zip(names, folders, strict=True)]
    runs, curves = zip(*(_run(folder, SAMPLE_BYTES // len(folders)) for folder in folders), strict=True)
    charts, left_out = choose_charts(names, curves)
    return {
        "runs": [{"name": name} | run for name, run in zip(names, runs, strict=True)],
        "charts": charts,
        "uncharted": left_out,
    }


def _run(folder: Path, sample_bytes: int) -> tuple[dict[str, Any], Curves]:
    settings, changes = _settings(folder), read_changes(folder)
    watch, summary, curves = Watch(settings, changes), Summary(changes), Curves()
    for line in logs.read(folder / logs.METRICS):
        watch.see(line)
        summary.add(line)
        curves.add(line)
    run = {
        "step": curves.last_step,
        "settings": logs.plain(for_sharing(settings)),
        # Their values stay out, since earlier rewards' options may not be for sharing.
        "changes": [
            {"step": each.step, "settings": list(each.settings), "rescaled": each.rescaled} for each in changes
        ],
        "figures": summary.rows(),
        "findings": [asdict(finding) for finding in watch.findings],
        "verdict": watch.verdict(),
        **choose_samples(folder / logs.SAMPLES, sample_bytes),
    }
    return run, curves


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{folder / 'config.yaml'} no longer holds the run's settings as YAML.") from None
