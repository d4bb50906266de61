"""Runs that earlier code stored still open. Never make a fixture anew: a new format gets a fixture of its own.

format_1_split was stored by release 0.1.0. It and format_2 trained on the model and data of format_1, with `eval_size`.
"""

import hashlib
import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rlhf_reinforce import Config, Trainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.recipe import load_recipe
from rlhf_reinforce.runs import checkpoints, export, read_changes
from tests.support.toy_run import ROWS, flat, lines, logged_steps, saved_state, state

FIXTURES = Path(__file__).parents[1] / "fixtures"
HERE = {"model": "model", "dataset": "train.jsonl", "rewards": ["rewards.py:vowels"], "output_dir": "run"}
each_format = pytest.mark.parametrize("run", ["format_1_split", "format_2"], indirect=True)


@pytest.fixture
def run(request):
    """Copies the fixture to run/, with what it was trained on beside it, and returns its settings."""
    shutil.copytree(FIXTURES / "format_1", ".", ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    shutil.copytree(FIXTURES / getattr(request, "param", "format_1_split"), "run")
    return load_recipe("run/config.yaml", Config, **HERE)


def held_out(trainer):
    return [prompt.content for prompt in trainer.parts.eval_prompts.first()]


def logged_held_out():
    return [line["prompt"] for line in lines("run", "samples.jsonl") if line["step"] == 0]


@each_format
def test_a_stored_run_resumes_on_its_own_split_and_goes_on_in_todays_format(run):
    trainer = Trainer(config=run)
    trainer.train(resume=True)
    assert torch.equal(state(trainer), saved_state("run", 2)) and held_out(trainer) == logged_held_out()
    Trainer(config=run.replace(max_steps=3)).train(resume=True)
    assert logged_steps("run") == [1, 2, 3] and not any(change.rescaled for change in read_changes(Path("run")))
    provenance = checkpoints.read_provenance(Path("run/final"))
    assert (provenance.format, len(provenance.trained), len(provenance.held_out)) == (2, 6 * 8, 3 * 8)


@each_format
def test_a_stored_run_is_evaluated_reported_and_exported(run, capsys):
    words = [f"--{name}={value}" for name, value in (HERE | {"rewards": "rewards.py:vowels"}).items()]
    main(["eval", "run/config.yaml", *words, "--adapter", "run/checkpoint-2"])
    assert f"{lines('run')[-1]['eval_reward']:.3f}" in capsys.readouterr().out
    main(["report", "run"])
    assert Path("run/report.html").is_file()
    merged = AutoModelForCausalLM.from_pretrained(export("run/checkpoint-2", "merged", model="model"))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "run/checkpoint-2")
    ids = torch.tensor([[1, 9, 17, 30]])
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)


@each_format
def test_a_stored_run_knows_its_base_in_any_dtype_and_refuses_another(run):
    further = run.replace(adapter="run/checkpoint-2")
    assert Trainer(config=further.replace(dtype="bfloat16")).steps == 0
    weights = {name: weight * 2 for name, weight in load_file("model/model.safetensors").items()}
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    for attempt in (lambda: Trainer(config=further), lambda: Trainer(config=run).train(resume=True)):
        with pytest.raises(UserError, match="trained on other weights"):
            attempt()


@each_format
def test_the_prompts_of_a_stored_run_stay_out_of_a_larger_split(run):
    trained = [line["prompt"] for line in lines("run", "samples.jsonl") if line["split"] == "train"]
    found = held_out(Trainer(config=run.replace(adapter="run/checkpoint-2", eval_size=9)))
    assert len(trained) == 4 and len(found) == 6 and not any(prompt in trained for prompt in found)


def test_a_stored_run_resumes_though_its_adapter_had_been_trained_on_all_its_prompts(run, caplog):
    Trainer(config=run.replace(eval_size=None, prompts_per_step=10, max_steps=1, output_dir="first")).train()
    folder = Path("run/checkpoint-2")
    record = json.loads((folder / "run.json").read_text())
    record["settings"]["adapter"] = os.path.abspath("first/final")
    (folder / "run.json").write_text(json.dumps(record))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["sha256"]["run.json"] = hashlib.sha256((folder / "run.json").read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    trainer = Trainer(config=run.replace(adapter="first/final", max_steps=3))
    assert trainer.train(resume=True).steps == 3 and held_out(trainer) == logged_held_out()
    assert trainer.lineage.data.history.overlaps and "none of them is held out" in caplog.text


def test_edited_data_is_not_split_for_a_run_that_did_not_record_its_prompts(run):
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[1:]))
    further = run.replace(adapter="run", output_dir="next")
    for attempt in (Trainer.evaluate, Trainer.train):
        with pytest.raises(UserError, match="data has changed since.*name an `eval_dataset`"):
            attempt(Trainer(config=further))


def test_other_data_is_split_with_a_warning_that_later_runs_repeat(run, caplog):
    Path("train.jsonl").rename("gone")
    Path("other.jsonl").write_text("".join(json.dumps({"question": f"{n}?"}) + "\n" for n in range(9)))
    other = run.replace(dataset="other.jsonl", max_steps=1)
    Trainer(config=other.replace(adapter="run", output_dir="next")).train()
    Trainer(config=other.replace(adapter="next"))
    assert caplog.text.count("did not record its prompts") == 2


def test_the_export_of_a_run_that_did_not_record_its_prompts_says_so(run, caplog):
    Trainer(config=run.replace(model=export("run/checkpoint-2", "merged", model="model")))
    assert "did not record its prompts" in caplog.text


def test_format_1_takes_the_day_of_its_checkpoint_and_the_rules_that_it_had(run):
    saved = datetime(2026, 3, 4, 5, 6)
    os.utime("run/checkpoint-2/run.json", (saved.timestamp(),) * 2)
    settings = checkpoints.read_record(Path("run/checkpoint-2"))["settings"]
    assert settings.keys() == Config.model_fields.keys() and settings["missing_reward"] == "zero"
    with pytest.raises(UserError, match="`shuffle_dataset` was True"):
        Trainer(config=run.replace(shuffle_dataset=False)).train(resume=True)
    Trainer(config=run).train(resume=True)
    assert checkpoints.read_provenance(Path("run/final")).date == saved


@pytest.mark.parametrize("run", ["format_2"], indirect=True)
def test_a_checkpoints_tensors_may_come_in_shards_and_its_provenance_with_further_keys(run):
    folder = Path("run/checkpoint-2")
    whole = checkpoints.read(folder)
    (folder / "state.safetensors").unlink()
    for shard in range(2):
        save_file(dict(list(whole.tensors.items())[shard::2]), folder / f"state-{shard}.safetensors")
    path = folder / "provenance.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"teacher": 1}))
    sharded = checkpoints.read(folder)
    assert torch.equal(flat(sharded.tensors), flat(whole.tensors)) and sharded.provenance == whole.provenance
