"""A resume from a named checkpoint goes on from that one, and loses none that came later."""

import shutil
from pathlib import Path

import pytest
import torch

from rlhf_reinforce import UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.runs import export
from tests.support.toy_run import lines, logged_steps, saved_state, saved_steps, snapshot, toy, write_recipe

KEEP_ALL = {"save_steps": 1, "save_total_limit": 9}


@pytest.fixture
def finished(model_dir):
    """Leaves four steps in run/, and returns its log and its last state."""
    toy(model_dir, output_dir="run", **KEEP_ALL).train()
    return lines("run"), saved_state("run", 4)


@pytest.mark.parametrize("folder", ["run", None])
def test_later_checkpoints_become_a_run_of_their_own(model_dir, finished, folder, caplog):
    log, end = finished
    result = toy(model_dir, output_dir=folder, learning_rate=0.01, **KEEP_ALL).train(resume="run/checkpoint-2")
    assert result.folder.resolve() == Path("run").resolve() and not Path("runs").exists()
    assert lines("run")[:2] == log[:2] and [line["learning_rate"] for line in lines("run")[2:]] == [0.01, 0.01]

    (aside,) = Path("run").glob("superseded-*")
    assert aside.name in caplog.text and saved_steps(aside) == [3, 4] and lines(aside) == log
    assert torch.equal(saved_state(aside, 4), end) and not torch.equal(saved_state("run", 4), end)
    assert export(aside, "merged").is_dir()
    assert toy(model_dir, max_steps=5).train(resume=aside).steps == 5 and saved_steps("run") == [1, 2, 3, 4]


@pytest.mark.parametrize("source", ["run/checkpoint-2", "run"])
def test_with_another_output_dir_the_first_run_is_only_read(model_dir, finished, source):
    before = snapshot("run")
    toy(model_dir, output_dir="fork", **KEEP_ALL).train(resume=Path(source))
    assert snapshot("run") == before
    assert lines("fork") == finished[0] and torch.equal(saved_state("fork", 4), finished[1])


def test_a_checkpoint_that_was_taken_out_of_its_run_goes_on_in_a_fresh_folder(model_dir, finished):
    shutil.copytree("run/checkpoint-2", "kept")
    folder = toy(model_dir).train(resume="kept").folder
    assert folder.parent == Path("runs") and logged_steps(folder) == [3, 4]
    assert torch.equal(saved_state(folder, 4), finished[1])


@pytest.mark.parametrize(
    "path, settings, message",
    [
        ("run/checkpoint-7", {}, "no checkpoint at run/checkpoint-7.*run holds checkpoint-4, checkpoint-3"),
        ("absent", {}, "no checkpoint at absent"),
        ("run/final", {}, "without its optimizer state"),
        ("run/checkpoint-1", {}, "checkpoint-1 is damaged"),
        ("run/checkpoint-2", {"seed": 1}, "`seed` was 0"),
        ("run/checkpoint-2", {"output_dir": "other"}, "other already holds a run"),
    ],
)
def test_a_path_that_cannot_be_gone_on_from_starts_nothing(model_dir, finished, path, settings, message):
    Path("run/checkpoint-1/state.safetensors").write_bytes(b"")
    shutil.copytree("run", "other")
    before = snapshot(".")
    with pytest.raises(UserError, match=message):
        toy(model_dir, **{"output_dir": "run"} | settings).train(resume=path)
    assert snapshot(".") == before


def test_the_command_line_takes_a_path_and_still_takes_the_recipe_last(model_dir):
    recipe = write_recipe("task", model_dir, output_dir="run", **KEEP_ALL)
    main(["train", "--max_steps", "3", "--resume", recipe])
    main(["train", "--resume", "run/checkpoint-1", recipe, "--max_steps", "2"])
    assert saved_steps("run") == [1, 2] and len(list(Path("run").glob("superseded-*/checkpoint-3"))) == 1
