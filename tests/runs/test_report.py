"""What goes into the report. test_report_page.py checks how it is shown."""

from pathlib import Path

import pytest

from rlhf_reinforce import UserError
from rlhf_reinforce.runs import write_report
from rlhf_reinforce.runs.report import charts, contents, curves, samples
from tests.support.curves import constant
from tests.support.groups import group
from tests.support.logged_runs import logged_run, report_data, steps


def small_run():
    return logged_run("run", steps(12, reward=constant(0.5)))


def steps_shown(run, split):
    return sorted({sample["step"] for sample in run["samples"] if sample["split"] == split})


def test_a_long_curve_becomes_means_and_keeps_its_first_step(monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 11)
    (chart,) = report_data(logged_run("run", steps(99, entropy=float)))["charts"]
    (line,) = chart["lines"]
    assert line["x"] == [*range(1, 100, 10), 99]
    assert line["y"] == [1, *(step + 5.5 for step in range(1, 90, 10)), 95.5]


def test_a_curve_far_from_zero_keeps_its_differences():
    (chart,) = report_data(logged_run("run", steps(3, reward=lambda step: 1e6 + step / 8)))["charts"]
    assert chart["lines"][0]["y"] == [1e6 + 0.125, 1e6 + 0.25, 1e6 + 0.375]


def test_samples_are_thinned_and_keep_both_ends_and_every_evaluation(monkeypatch):
    monkeypatch.setattr(contents, "SAMPLE_BYTES", 12_000)
    (run,) = report_data(logged_run("run", steps(99, {"reward": float}, every=7, reward=float)))["runs"]
    trained = steps_shown(run, "train")
    assert 10 <= len(trained) < 30 and (trained[0], trained[-1]) == (1, 99)
    assert steps_shown(run, "eval") == list(range(0, 99, 7))


def test_too_many_evaluations_are_thinned_too(monkeypatch):
    monkeypatch.setattr(contents, "SAMPLE_BYTES", 12_000)
    (run,) = report_data(logged_run("run", steps(500, {"reward": float}, every=1, reward=float)))["runs"]
    evaluated = steps_shown(run, "eval")
    assert (len(evaluated), evaluated[0], evaluated[-1]) == (samples.LEAST_EVALUATIONS, 0, 500)
    assert run["logged"] == {"eval": 501, "train": 500}


def test_huge_texts_lose_their_middles_so_that_the_page_stays_small(monkeypatch):
    monkeypatch.setattr(contents, "SAMPLE_BYTES", 100_000)
    text = f"start {'x' * 50_000} end"
    scored = group([0.0, 1.0], text, [{"role": "user", "content": text}], tests=list(range(10_000)))
    (run,) = report_data(logged_run("run", steps(4, {"reward": float}, 2, reward=float), lambda _: [scored]))["runs"]
    assert len(str(run["samples"])) < 120_000 and len(run["samples"]) == 7
    shown = run["samples"][0]["completions"][0]["text"]
    assert shown.startswith("start x") and shown.endswith("x end") and "more characters are in samples.jsonl" in shown


def test_a_message_with_more_than_text_is_shown_whole():
    chat = [{"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}, {"role": "tool", "content": "é"}]
    (run,) = report_data(logged_run("run", steps(1, reward=float), lambda _: [group([1.0], prompt=chat)]))["runs"]
    assert [turn["text"] for turn in run["samples"][0]["prompt"]] == ['{"tool_calls": [{"name": "add"}]}', "é"]


def test_a_flood_of_logged_names_is_counted_and_does_not_crowd_out_the_rest():
    data = report_data(logged_run("run", ({"step": n, f"task {n}": 1.0, "entropy": 1.0} for n in range(1, 101))))
    titles = [chart["title"] for chart in data["charts"]]
    assert titles[0] == "Entropy per token" and len(titles) == charts.MAX_OTHER_CHARTS + 1
    assert data["uncharted"] == 100 - charts.MAX_OTHER_CHARTS


def test_steps_that_the_first_release_left_unscored_are_shown_as_such():
    lines = [{"step": 1, "reward": 0.5, "completions/mean_length": 3}]
    lines += [{"step": step, "completions/mean_length": 3, "loss": 0.0} for step in range(2, 9)]
    (run,) = report_data(logged_run("run", lines))["runs"]
    (reward,) = run["figures"]
    assert [(end["value"], end["unscored"]) for end in reward["ends"]] == [("0.500", None), ("none", "100% unscored")]
    assert [finding["name"] for finding in run["findings"]] == ["unscored"]


def test_a_run_that_is_writing_its_next_line_can_be_reported():
    folder = small_run()
    for name in ("metrics.jsonl", "samples.jsonl"):
        with (folder / name).open("a") as file:
            file.write('{"step": 13, "rew')
    (run,) = report_data(folder)["runs"]
    assert run["step"] == run["samples"][-1]["step"] == 12


def test_a_run_that_has_logged_nothing_can_be_reported():
    folder = small_run()
    (folder / "metrics.jsonl").write_text("")
    (folder / "samples.jsonl").unlink()
    data = report_data(folder)
    assert data["charts"] == data["runs"][0]["figures"] == data["runs"][0]["samples"] == []


def test_only_run_folders_are_read_and_only_reports_overwritten():
    with pytest.raises(UserError, match="nowhere is not a run folder"):
        write_report([Path("nowhere")])
    folder = small_run()
    for _ in range(2):
        write_report([folder], Path("pages/page.html"))
    Path("report.html").write_text("mine")
    for out in (folder / "metrics.jsonl", Path("report.html"), Path("pages")):
        with pytest.raises(UserError, match="is not a report"):
            write_report([folder], out)
