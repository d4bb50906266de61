"""A run outlives the renaming or deletion of its folder."""

import shutil
from pathlib import Path

import pytest
import torch

from rlhf_reinforce import UserError
from tests.support.toy_run import lines, logged_steps, saved_state, saved_steps, snapshot, toy


def after_step(step, act):
    return [lambda trainer, _: act() and None if trainer.steps == step else None]


def empty():
    for path in Path("out/run").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


MISHAPS = {
    "renamed": (lambda: Path("out/run").rename("out/better"), "out/better"),
    "parent renamed": (lambda: Path("out").rename("old"), "old/run"),
    "renamed and made anew": (lambda: (Path("out/run").rename("old"), Path("out/run").mkdir()), "old"),
    "deleted": (lambda: shutil.rmtree("out/run"), "out/run"),
    "parent deleted": (lambda: shutil.rmtree("out"), "out/run"),
    "emptied": (empty, "out/run"),
    "lock deleted": (lambda: Path("out/run/.lock").unlink(), "out/run"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_checkpoint_is_saved_at_once_and_the_run_ends_whole(model_dir, caplog, mishap):
    act, place = MISHAPS[mishap]
    toy(model_dir, output_dir="unbroken").train()
    trainer = toy(model_dir, output_dir="out/run", callbacks=after_step(2, act))
    assert trainer.train().folder == Path(place).resolve() == Path(trainer.config.output_dir)
    assert f"Step 2 is saved in {Path(place, 'checkpoint-2').resolve()}" in caplog.text
    assert saved_steps(place) == [2, 4] and torch.equal(saved_state(place, 4), saved_state("unbroken", 4))
    assert all(lines(place, log) == lines("unbroken", log) for log in ("metrics.jsonl", "samples.jsonl"))
    assert toy(model_dir, output_dir=place, max_steps=5).train(resume=True).steps == 5


@pytest.mark.parametrize("mishap", ["renamed", "deleted"])
def test_the_folder_may_go_in_the_middle_of_a_save(model_dir, mishap):
    act, place = MISHAPS[mishap]
    trainer, pending = toy(model_dir, output_dir="out/run", save_steps=2), [act]
    save_model = trainer.save_model

    def interrupted(folder):
        save_model(folder)
        if pending and trainer.steps == 2:
            pending.pop()()

    trainer.save_model = interrupted
    trainer.train()
    assert saved_steps(place) == [2, 4] and not list(Path().rglob(".partial*"))


def test_a_run_that_has_taken_the_deleted_folders_name_is_left_alone(model_dir):
    def replace():
        shutil.rmtree("out/run")
        toy(model_dir, output_dir="out/run", max_steps=1).train()
        newcomer.update(snapshot("out/run"))

    newcomer = {}
    folder = toy(model_dir, output_dir="out/run", callbacks=after_step(2, replace)).train().folder
    assert snapshot("out/run") == newcomer
    assert folder.parent.name == "out" and logged_steps(folder) == [1, 2, 3, 4]


def test_a_crash_after_the_last_checkpoint_was_deleted_saves_it_again(model_dir):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 2:
            shutil.rmtree("run")
            raise ZeroDivisionError
        return list(range(len(completions)))

    with pytest.raises(ZeroDivisionError):
        toy(model_dir, reward, output_dir="run", save_steps=2).train()
    assert saved_steps("run") == [2]


def test_a_folder_that_was_made_anew_is_locked(model_dir):
    def intrude():
        with pytest.raises(UserError, match="Another run is using"):
            toy(model_dir, output_dir="run").train(resume=True)

    callbacks = after_step(1, lambda: shutil.rmtree("run")) + after_step(3, intrude)
    assert toy(model_dir, output_dir="run", callbacks=callbacks).train().steps == 4


@pytest.mark.parametrize("mishap", ["renamed", "deleted"])
def test_a_tracker_follows_the_folder(model_dir, mishap):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    act, place = MISHAPS[mishap]
    toy(model_dir, output_dir="out/run", report_to="tensorboard", callbacks=after_step(2, act)).train()
    events = EventAccumulator(f"{place}/tensorboard/rlhf-reinforce").Reload().Scalars("reward")
    assert {3, 4} <= {event.step for event in events}
