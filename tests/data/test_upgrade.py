"""A run that version 0.1.0 stored never goes on with other prompts without a word."""

import json
import shutil
from pathlib import Path

import pytest

from rlhf_reinforce import Config, Trainer, UserError
from rlhf_reinforce.data import Prompts, load_data
from rlhf_reinforce.data.upgrade import check_stored_reading
from rlhf_reinforce.recipe import load_recipe
from tests.support.classifiers import assistant, user
from tests.support.tiny import TEMPLATE, tiny_tokenizer


def resume(**changes):
    Trainer(config=load_recipe("stored/recipe.yaml", Config, output_dir="stored/run", **changes)).train(resume=True)


@pytest.fixture
def stored():
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1", Path("stored"))


def test_a_run_that_saw_the_reference_is_refused_with_the_cause_and_the_way_to_go_on(stored):
    (stored / "train.jsonl").write_text(json.dumps({"messages": user("1+1?") + assistant("2")}))
    with pytest.raises(UserError, match="showed the model the reference reply.*new run with that folder as `adapter`"):
        resume()


@pytest.mark.parametrize("change", [{"shuffle_dataset": False}, {"prompt_template": "so {{ question }}"}])
def test_a_newer_setting_cannot_change_a_stored_runs_prompts(stored, change):
    with pytest.raises(UserError, match=f"`{min(change)}` was"):
        resume(**change)


def check(rows, **settings):
    config, tokenizer = Config(**settings), tiny_tokenizer(chat_template="{{ tools or '' }}" + TEMPLATE)
    check_stored_reading(Prompts(load_data(config, rows)[0], tokenizer, config, None), Path("run"), True)


def test_a_run_that_never_saw_its_tools_goes_on_only_without_them(caplog):
    rows = [{"question": "a", "tools": []}, {"question": "b", "tools": [{"name": "add"}]}]
    with pytest.raises(UserError, match="left the column `tools` out.*`tools_column: null`"):
        check(rows)
    check(rows, tools_column=None)
    assert not caplog.text


def test_a_run_whose_prompts_spell_a_turn_marker_goes_on_with_a_warning(caplog):
    rows = [{"question": "a"}, {"question": "b<turn>"}]
    check(rows, use_chat_template=False)
    assert not caplog.text
    check(rows)
    assert "1 prompts, such as row 2 of the data set, spell out a turn marker" in caplog.text
