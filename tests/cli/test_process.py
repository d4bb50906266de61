"""The command line tunes its own process, and the library leaves its caller's as it was."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlhf_reinforce.cli.process import import_frozen

PROGRAM = """
import gc
left_open = open("left.txt", "w")
def cycle(): pass  # through this module's globals
from rlhf_reinforce.cli.process import import_frozen
import_frozen("rlhf_reinforce.trainer")
left_open.write(f"{gc.isenabled()} {gc.get_freeze_count() > 0}")
"""


def test_the_collector_runs_afterwards_and_a_file_left_open_is_flushed():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    assert Path("left.txt").read_text() == "True True"


@pytest.mark.parametrize("models", [True, False])
@pytest.mark.parametrize("prepare", [gc.enable, gc.disable])
def test_a_failed_import_leaves_the_collector_as_it_was(prepare, models, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.modeling_utils", sys.modules.get("transformers.modeling_utils"))
    if not models:
        monkeypatch.delitem(sys.modules, "transformers.modeling_utils")
    try:
        prepare()
        before = gc.isenabled(), gc.get_freeze_count()
        with pytest.raises(ModuleNotFoundError):
            import_frozen("rlhf_reinforce.missing")
        assert (gc.isenabled(), gc.get_freeze_count()) == before
    finally:
        gc.enable()


WATCHED = """
import ctypes, gc, json, os, signal, sys
import accelerate, datasets, peft, torch, transformers
import tensorboard.compat, torch.utils.tensorboard, torch._dynamo

def state():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(2**25 - 2**16)  # unless its thresholds were raised, glibc maps so large a block by itself
    return {
        "mapped": bool(ctypes.c_size_t.from_address(block - 8).value & 2),
        "environment": dict(os.environ),
        "frozen": gc.get_freeze_count(),
        "accelerate": [accelerate.PartialState._shared_state != {}, accelerate.state.is_initialized()],
        "torch": [torch.are_deterministic_algorithms_enabled(), torch.get_num_threads(), torch.is_grad_enabled()],
        "random": torch.get_rng_state().sum().item(),
        "signals": repr([signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]),
    }

before = state()
open("prompts.jsonl", "w").write('{"prompt": "a"}')
open("recipe.yaml", "w").write(f"{{model: {sys.argv[2]}, dataset: prompts.jsonl, rewards: [finished], max_steps: 1, "
    "max_completion_length: 4, report_to: tensorboard}")
if sys.argv[1] == "library":
    from rlhf_reinforce import Config, Trainer
    from rlhf_reinforce.recipe import load_recipe
    Trainer(config=load_recipe("recipe.yaml", Config)).train()
else:
    from rlhf_reinforce.cli import main
    main(["train", "recipe.yaml"])
json.dump([before, state()], open("states.json", "w"))
assert accelerate.Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
"""


@pytest.mark.parametrize(("through", "changed"), [("library", set()), ("command", {"mapped", "environment"})])
def test_only_the_command_changes_its_process(through, changed, model_dir):
    # Earlier tests have run the command in this process.
    clean = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name and "MPS" not in name}
    subprocess.run([sys.executable, "-c", WATCHED, through, model_dir], check=True, env=clean)
    before, after = json.loads(Path("states.json").read_text())
    assert {name for name in before if before[name] != after[name]} == changed
