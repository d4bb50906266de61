"""Run folders written straight from made-up logs, and the data of their reports."""

import json
import re
from pathlib import Path

from rlhf_reinforce import Config
from rlhf_reinforce.runs import logs, write_report
from rlhf_reinforce.runs.folder import write_config
from tests.support.groups import group


def logged_run(name, lines, groups=lambda line: [group([0.0, 1.0])], config=Config, **settings):
    """`groups` gives the scored groups of a line of metrics."""
    folder, lines = Path(name), logs.plain(list(lines))
    folder.mkdir(parents=True)
    write_config(folder, config(**{"max_steps": max(lines[-1]["step"], 1)} | settings).model_dump(mode="json"))
    logs.append(folder / logs.METRICS, lines)
    logs.append(folder / logs.SAMPLES, [each for line in lines for each in logs.sample_lines(line, groups(line), ())])
    return folder


def steps(count, evaluated=None, every=10, **curves):
    """Lines of metrics from functions of the step. `evaluated` maps the names of an evaluation to such functions."""
    for step in range(count + 1):
        if step:
            yield {"step": step} | {name: curve(step) for name, curve in curves.items()}
        if evaluated and step % every == 0:
            yield {"step": step} | {f"eval_{name}": curve(step) for name, curve in evaluated.items()}


def report_data(*folders):
    page = write_report(list(folders)).read_text("utf-8")
    return json.loads(re.search('<script id="data" type="application/json">(.*?)</script>', page)[1])
