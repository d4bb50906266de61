"""Importing is quick without costing the program anything."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

from rlhf_reinforce.importing import load

PROGRAM = """
import gc
left_open = open("left.txt", "w")
def cycle(): pass  # through this module's globals
from rlhf_reinforce import Trainer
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
            load("missing")
        assert (gc.isenabled(), gc.get_freeze_count()) == before
    finally:
        gc.enable()
