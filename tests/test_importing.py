"""Importing leaves the garbage collector as the program had it."""

import gc

import pytest

from rlhf_reinforce.importing import load


@pytest.mark.parametrize("prepare", [gc.enable, gc.disable, gc.freeze])
def test_the_collector_is_left_as_it_was_even_if_the_import_fails(prepare):
    try:
        prepare()
        before = gc.isenabled(), gc.get_freeze_count() > 0
        with pytest.raises(ModuleNotFoundError):
            load("missing")
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == before
    finally:
        gc.unfreeze()
        gc.enable()
