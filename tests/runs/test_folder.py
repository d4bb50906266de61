import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from rlhf_reinforce import Config, UserError
from rlhf_reinforce.config import Settings
from rlhf_reinforce.recipe import load_recipe
from rlhf_reinforce.runs import Checkpoint, Run, check_folder, printable, read_changes, show_messages, trackers
from tests.support.groups import group

CONFIG = Config(output_dir="run", max_steps=10)


def write_model(folder):
    (folder / "weights").write_text("trained")


@contextmanager
def begun(config, resume=False):
    with Run(config, resume) as run:
        run.begin()
        yield run


def train(steps, config=CONFIG, resume=False, saves=()):
    with Run(config, resume) as run:
        start = run.restore()
        run.begin()
        for step in range(start.step + 1 if start else 1, steps + 1):
            run.log(step, {"reward": step / 8}, [group([0.0, 1.0])], [[-1.0, 1.0]])
            if step in saves:
                run.save(Checkpoint(step, {"w": torch.full((3, 2), step).T}, {"seen": step}), write_model)
    return start


def lines(name):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path("run", name).read_text().splitlines()]


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def saved():
    return sorted(int(path.name.split("-")[1]) for path in Path("run").glob("checkpoint-*"))


def test_runs_without_output_dir_get_a_folder_each():
    with begun(Config()) as first, begun(Config()) as second:
        assert first.folder != second.folder and first.folder.parent == second.folder.parent == Path("runs")


def test_config_yaml_gives_the_same_settings_from_another_folder(tmp_path, monkeypatch):
    Path("data.jsonl").touch()
    config = CONFIG.replace(dataset="data.jsonl", algorithm="dapo", learning_rate=1e-5, system_prompt="é\x1b: no")
    train(1, config)
    monkeypatch.chdir("run")
    absolute = config.replace(dataset=str(tmp_path / "data.jsonl"), output_dir=str(tmp_path / "run"))
    assert load_recipe("config.yaml", Config) == absolute


def test_presets_follow_an_algorithm_that_is_edited_in_a_runs_config():
    train(1, CONFIG.replace(algorithm="dapo", epsilon=0.1))
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("algorithm: dapo", "algorithm: rloo"))
    assert load_recipe(path, Config, output_dir="run") == CONFIG.replace(algorithm="rloo", epsilon=0.1)


def test_a_run_is_never_overwritten():
    train(2)
    before = contents()
    for attempt in (lambda: check_folder(CONFIG, False), lambda: train(1)):
        with pytest.raises(UserError, match="already holds a run.*--resume"):
            attempt()
    assert contents() == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "final/model", "checkpoint-500/optimizer.pt"])
def test_the_users_own_files_are_never_overwritten(name, resume):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        train(1, resume=resume)
    assert contents() == {Path("run", name): b"mine"}


def test_unusable_folders_are_refused_and_checking_writes_nothing():
    check_folder(CONFIG, True)
    assert not list(Path().iterdir())
    with pytest.raises(UserError, match="needs `output_dir`"):
        check_folder(Config(), True)
    Path("file").touch()
    with pytest.raises(UserError, match="file is not a folder"):
        check_folder(Config(output_dir="file/run"), False)


def test_two_runs_cannot_share_a_folder():
    with Run(CONFIG):
        for attempt in (lambda: check_folder(CONFIG, True), lambda: train(1, resume=True)):
            with pytest.raises(UserError, match="Another run is using"):
                attempt()
    train(1, resume=True)


def test_a_resume_restores_the_checkpoint_and_logs_each_step_once():
    train(5, saves=[3])
    for name in ("metrics.jsonl", "samples.jsonl"):
        with Path("run", name).open("a") as file:
            file.write('{"step": 1')  # torn from step 10 or more
    start = train(6, resume=True)
    assert (start.step, start.state, start.folder.name) == (3, {"seen": 3}, "checkpoint-3")
    assert torch.equal(start.tensors["w"], torch.full((2, 3), 3))
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert [line["step"] for line in lines(name)] == [1, 2, 3, 4, 5, 6]


def test_a_resume_with_no_checkpoint_starts_afresh():
    with begun(CONFIG, True) as run:
        run.log(0, {"eval_reward": 0.1})
    assert train(1, CONFIG.replace(seed=3), resume=True) is None
    assert lines("metrics.jsonl") == [{"step": 1, "reward": 0.125}]


def test_a_finished_run_without_checkpoints_is_not_started_afresh():
    with begun(CONFIG) as run:
        run.finish(write_model)
    with pytest.raises(UserError, match="finished run"):
        train(1, resume=True)


@pytest.mark.parametrize("name", ["state.safetensors", "run.json", "manifest.json", "weights"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!")])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, harm, caplog):
    train(4, saves=[2, 4])
    harm(Path("run/checkpoint-4", name))
    assert train(4, resume=True, saves=[3]).step == 2
    assert f"checkpoint-4 is damaged: {name}" in caplog.text
    assert saved() == [2, 3] and len(list(Path("run").glob("damaged-checkpoint-4*"))) == 1


def test_a_leftover_copy_of_a_damaged_checkpoint_does_not_outlive_the_cut_logs():
    train(4, saves=[2, 4])
    shutil.copytree("run/checkpoint-4", "run/.replaced-checkpoint-4")
    Path("run/checkpoint-4/run.json").write_text("")
    assert train(4, resume=True, saves=[3]).step == 2
    assert saved() == [2, 3]


@pytest.mark.parametrize(("manifest", "message"), [("", "Every checkpoint"), ('{"format": 3}', "format 3.*Upgrade")])
def test_nothing_is_destroyed_when_no_checkpoint_can_be_read(manifest, message):
    train(5, saves=[2, 4])
    for path in Path("run").glob("*/manifest.json"):
        path.write_text(manifest)
    before = contents()
    with pytest.raises(UserError, match=message):
        train(6, CONFIG.replace(max_steps=20), resume=True)
    assert contents() == before


@pytest.mark.parametrize(
    "change",
    [{"adapter": "x"}, {"lora_r": 4}, {"optimizer": "sgd"}, {"seed": 1}, {"baseline": "value"}, {"dataset": "x"}]
    + [{"max_steps": 1}],
)
def test_a_change_that_would_corrupt_the_run_is_refused(change):
    train(2, saves=[2])
    with pytest.raises(UserError, match=f"`{next(iter(change))}` was .* and is now .*, but "):
        check_folder(CONFIG.replace(**change), True)


def test_a_run_from_an_adapter_resumes_although_its_recipe_has_another_shape():
    recipe = CONFIG.replace(adapter="someone/adapter")
    train(2, recipe.replace(lora_r=4), saves=[2])
    assert train(3, recipe, resume=True).step == 2 and read_changes(Path("run")) == []


def test_an_edit_to_the_runs_own_config_is_noticed():
    train(2, saves=[2])
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(UserError, match="`seed` was 0"):
        check_folder(load_recipe(path, Config), True)


def test_harmless_changes_and_moved_files_are_named_and_allowed(caplog):
    Path("old").mkdir()
    Path("old/data.jsonl").touch()
    train(2, CONFIG.replace(dataset="old/data.jsonl"), saves=[2])
    shutil.copytree("old", "new")
    moved = CONFIG.replace(dataset="new/data.jsonl", max_steps=20)
    with pytest.raises(UserError, match="`dataset`"):  # two files, which may differ
        check_folder(moved, True)
    shutil.rmtree("old")
    assert train(3, moved, resume=True).step == 2
    assert "`max_steps` was 10 and is now 20" in caplog.text and "`dataset` was" in caplog.text


def test_the_last_few_checkpoints_and_the_best_are_kept_across_a_resume():
    best = []
    for leg in ({0: 0.1, 1: 0.9, 2: 0.5}, {3: 0.9, 4: None, 5: 0.2}):
        with begun(CONFIG, True) as run:
            for step, score in leg.items():
                run.log(step, {"eval_reward": score})
                best += [step] * run.is_best(step)
                run.save(Checkpoint(step, {}, {}), write_model)
    assert best == [0, 1] and saved() == [1, 4, 5]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), Exception("No space left on device (os error 28)")]
)
def test_a_full_disk_leaves_the_last_good_state(error):
    def fail(folder):
        write_model(folder)
        raise error

    train(2, saves=[1, 2])
    before = contents()
    with pytest.raises(UserError, match="(?s)No space left.*--resume"), begun(CONFIG, True) as run:
        run.save(Checkpoint(3, {}, {}), fail)
    assert contents() == before


def test_final_is_replaced_whole_by_a_longer_leg():
    train(1, saves=[1])
    for name in ("first", "second"):
        with begun(CONFIG, True) as run:
            run.finish(lambda folder, name=name: (folder / name).touch())
    assert {path.name for path in Path("run/final").iterdir()} == {"second", "run.json", "manifest.json"}


def test_a_kill_between_the_renames_of_a_replacement_loses_nothing():
    train(2, saves=[2])
    Path("run/checkpoint-2").rename("run/.replaced-checkpoint-2")
    assert train(2, resume=True).step == 2


# Resumes a copy of run/ in folder N and kills it before its Nth file operation, for each N, until a copy ends unharmed.
KILLED = """
import itertools, os, shutil, signal, sys
from rlhf_reinforce import Config
from rlhf_reinforce.runs import Checkpoint, Run, files
assert not {"torch", "plotly"} & set(sys.modules)
files.sync = lambda path: None  # it guards against a power cut, which this is not

def resume(fatal):
    operations = itertools.count(1)

    def hook(event, _):
        if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir") and next(operations) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    with Run(Config(output_dir="run", max_steps=10, save_total_limit=1), True) as run:
        sys.addaudithook(hook)
        run.begin()
        run.log(2, {"reward": 2})
        for _ in range(2):  # the second replaces the first
            run.save(Checkpoint(2, {}, {}), lambda folder: (folder / "weights").write_text("2"))
        os._exit(0)

for fatal in itertools.count(1):
    shutil.copytree("run", f"{fatal}/run")
    if not os.fork():
        os.chdir(str(fatal))
        resume(fatal)
    if (ending := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(ending)
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint_and_no_lock(caplog, monkeypatch):
    with begun(CONFIG) as run:
        run.log(1, {"reward": 1})
        run.save(Checkpoint(1, {}, {}), lambda folder: (folder / "weights").write_text("1"))
    subprocess.run([sys.executable, "-c", KILLED], check=True)
    steps, names = [], set()
    for folder in sorted(Path.cwd().glob("[0-9]*"), key=lambda path: int(path.name)):
        monkeypatch.chdir(folder)
        with Run(CONFIG, True) as run:
            start = run.restore()
            assert (start.folder / "weights").read_text() == str(start.step)
            run.begin()
        assert Path(f"run/checkpoint-{start.step}/weights").read_text() == str(start.step)
        assert [line["step"] for line in lines("metrics.jsonl")] == list(range(1, start.step + 1))
        assert not list(Path("run").glob(".*-*")) and "damaged" not in caplog.text
        steps.append(start.step)
        names.add(start.folder.name)
    assert steps == sorted(steps) and names == {"checkpoint-1", "checkpoint-2", ".replaced-checkpoint-2"}


def test_any_value_is_logged_as_strict_json():
    odd = group([1.0, None], text="\ud83d", array=np.array([np.inf, 2.0]), kind={1})
    with begun(CONFIG) as run:
        run.log(1, {"reward": np.float32(0.5), "loss": float("nan"), "kl": torch.tensor(2.0)}, [odd], [[0.5, 0.0]])
    assert lines("metrics.jsonl") == [{"step": 1, "reward": 0.5, "loss": None, "kl": 2.0}]
    first, second = lines("samples.jsonl")[0]["completions"]
    assert (first["text"], first["reward"], first["advantage"], second["reward"]) == ("\ud83d", 1.0, 0.5, None)
    assert first["extra"] == {"array": [None, 2.0], "kind": "{1}"}


def test_samples_are_a_few_whole_groups_of_which_one_has_a_signal():
    rewards = [[0.0] * 4] * 5 + [[0.0, 1.0, 0.0, 0.0]] * 3
    with begun(CONFIG) as run:
        run.log(1, {"reward": 0.1}, [group(r) for r in rewards], [[r - 0.25 for r in row] for row in rewards])
    logged = [[(c["reward"], c["advantage"]) for c in line["completions"]] for line in lines("samples.jsonl")]
    assert logged == [[(r, r - 0.25) for r in row] for row in (rewards[0], rewards[1], rewards[5])]


def test_a_mostly_unscored_evaluation_is_not_the_best():
    with begun(CONFIG) as run:
        for step, (reward, unscored) in enumerate([(0.5, 0.0), (1.0, 28 / 30), (0.6, 0.1)]):
            run.log(step, {"eval_reward": reward, "eval_unscored_ratio": unscored})
            assert run.is_best(step) == (step != 1)


def test_a_finding_is_said_once_even_across_a_resume(caplog):
    for steps in (range(1, 30), range(30, 40)):
        with begun(CONFIG.replace(max_steps=40), True) as run:
            for step in steps:
                run.log(step, {"reward": 0.0, "frac_reward_zero_std": 1.0})
            run.save(Checkpoint(step, {}, {}))
    assert caplog.text.count("Rewards do not vary") == 1


def test_the_report_is_refreshed_during_the_run(monkeypatch):
    with begun(CONFIG) as run:
        run.log(1, {"reward": 0.0})
        assert not Path("run/report.html").exists()
        later = time.monotonic() + 11
        monkeypatch.setattr(time, "monotonic", lambda: later)
        run.log(2, {"reward": 0.0})
        assert '"step":2' in Path("run/report.html").read_text("utf-8")


def test_tensorboard_reads_back_each_value_once_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = CONFIG.replace(report_to="tensorboard")
    train(4, config, saves=[2])
    time.sleep(1.01 - time.time() % 1)  # its files are read in the order of their names, which hold the second
    train(5, config, resume=True)
    events = EventAccumulator("run/tensorboard/rlhf-reinforce").Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [(step, step / 8) for step in range(1, 6)]


def test_a_missing_tracker_names_its_extra(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install \".\[wandb\]\""):
        check_folder(Config(report_to="wandb"), False)


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_shows_reward_speed_and_time_left(terminal, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for name, value in {
        "TTY_COMPATIBLE": terminal,
        "TTY_INTERACTIVE": terminal,
        "TERM": "xterm",
        "COLUMNS": "80",
    }.items():
        monkeypatch.setenv(name, value)
    with begun(CONFIG) as run:
        clock[0] = 100
        run.log(0, {"eval_reward": 0.1})
        clock[0] = 108
        run.log(1, {"reward": 0.25, "loss": 0.1, "tokens_per_second": 1234.5})
    shown = capsys.readouterr().err
    assert "step 1/10  reward 0.250  1,234 tokens/s  0:01:12 left" in shown
    assert ("\x1b" in shown) == (terminal == "1")


def test_progress_of_a_reward_model_shows_its_own_metrics(capsys):
    with begun(Settings(max_steps=1)) as run:
        run.log(1, {"loss": 0.5, "accuracy": 0.75})
        run.finish(write_model)
    assert "accuracy 0.750  loss 0.500" in capsys.readouterr().err


def test_messages_show_once_and_as_text_unless_the_user_set_up_logging(monkeypatch, capsys):
    logger = logging.getLogger("rlhf_reinforce")
    monkeypatch.setattr(logger, "handlers", [])
    show_messages()
    assert not logger.handlers  # pytest has set up logging
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        show_messages()
        show_messages()
        logger.getChild("data").info("[red]a\x1b[2J")
    logger.setLevel(logging.NOTSET)
    assert capsys.readouterr().err == "[red]a\\x1b[2J\n"


def test_printable_spells_out_control_codes_and_keeps_the_rest():
    assert printable("\x1b]0;x\x07\r\x9b\u202e\ud83d") == r"\x1b]0;x\x07\r\x9b\u202e\ud83d"
    assert printable("é 数\n\t\\boxed{[b]}") == "é 数\n\t\\boxed{[b]}"
