import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rlhf_reinforce import Config, UserError
from rlhf_reinforce.runs import Run, report, write_report
from tests.support.groups import group

MARKUP = '</script><script>document.title="ran"</script><img src=x><!--<script> /*INSERT*/ &amp;'


def make(name, steps=12, **settings):
    with Run(Config(output_dir=name, **settings)) as run:
        run.begin()
        run.log(0, {"eval_reward": 0.2, "eval_reward_low": 0.1, "eval_reward_high": 0.3})
        for step in range(1, steps + 1):
            metrics = {"reward": 0.5, "frac_reward_zero_std": 1.0, "entropy": step, "kl": float("nan")}
            metrics |= {"rewards/<b>x</b>/mean": 0.5, "rewards/y/mean": 0.1, "time/sampling": 1.0}
            chat = [{"role": "user", "content": f"asked {MARKUP}"}]
            run.log(step, metrics, [group([0.25, 0.75], f"said {step} \x1b[31m{MARKUP}", chat)], [[-0.5, 0.5]])
    return Path(name)


def data(page):
    return json.loads(re.search('<script id="data" type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_draws_both_runs_and_shows_all_text_as_text(tmp_path):
    page = write_report([make("first"), make("second", system_prompt=MARKUP)])
    with page.open("a") as file:  # as a reader would, drag the slider
        file.write("<script>step.value = 2; step.dispatchEvent(new Event('input'))</script>")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=2000 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    dom = re.sub("(?s)<script.*?</script>", "", dom)
    charts = dict(re.findall('(?s)>([^<]*)</h3><div class="js-plotly-plot"(.*?)(?=<h3|<section)', dom))
    assert {"Reward", "Evaluation", "Entropy per token", "Seconds by stage"} <= set(charts)
    assert "KL per token" not in charts and charts["Reward"].count('class="js-line"') == 2
    assert "<title>2 runs compared</title>" in dom and "<img" not in dom
    shown = html.unescape(re.sub('<(?:[^>"]|"[^"]*")*>', "|", dom))
    for text in (f"user: asked {MARKUP}", f"said 3 \\x1b[31m{MARKUP}", "|0.25||-0.5|", "|<b>x</b>|"):
        assert text in shown
    assert "Rewards do not vary" in shown and f"|system_prompt||null||{MARKUP}|" in shown


def test_a_long_run_is_thinned_and_keeps_both_ends(monkeypatch):
    monkeypatch.setattr(report, "MAX_POINTS", 10)
    monkeypatch.setattr(report, "SAMPLE_BYTES", 7000)
    (run,) = data(make("run", steps=99) / "report.html")
    assert run["curves"]["entropy"]["x"] == [*range(10, 100, 10), 99]
    assert run["curves"]["entropy"]["y"][:2] == [5.5, 15.5]
    steps = [sample["step"] for sample in run["samples"]]
    assert len(steps) < 15 and (steps[0], steps[-1]) == (1, 99)


def test_a_run_that_is_writing_its_next_line_can_be_reported():
    with (make("run") / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "rew')
    assert data(write_report([Path("run")]))[0]["step"] == 12


def test_only_run_folders_are_read_and_only_reports_overwritten():
    with pytest.raises(UserError, match="nowhere is not a run folder"):
        write_report([Path("nowhere")])
    folder = make("run")
    for _ in range(2):
        write_report([folder], Path("pages/page.html"))
    Path("report.html").write_text("mine")
    for out in (folder / "metrics.jsonl", Path("report.html"), Path("pages")):
        with pytest.raises(UserError, match="is not a report"):
            write_report([folder], out)
