"""A prompt that a model has been trained on never counts as held out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce import Config
from rlhf_reinforce.data import load_data
from rlhf_reinforce.data.history import PromptHistory


def split(numbers, size, earlier=None, draws=None, held_out=None):
    """The numbers on each side, and the history after the first `draws` training rows, or all, were drawn."""
    history = PromptHistory(earlier.trained(), earlier.held_out) if earlier else PromptHistory()
    data, evaluation = (each and [{"prompt": str(n)} for n in each] for each in (numbers, held_out))
    sides = load_data(Config(eval_size=size), data, evaluation, history)
    for row in range(len(sides[0]))[:draws]:
        history.note_drawn(row)
    return *([int(prompt) for prompt in side.column("prompt")] if side else [] for side in sides), history


def test_the_first_split_is_the_one_that_stored_runs_were_made_with():
    assert split(range(20), 5)[1] == [2, 4, 6, 13, 19]


@pytest.mark.parametrize("draws", [10, None])
def test_edited_data_keeps_its_held_out_prompts(draws):
    train, held_out, history = split(range(200), 40, draws=draws)
    edited = [n for n in reversed(range(230)) if n != train[3]]
    assert set(split(edited, 40)[1]) & set(train)  # without the history
    assert sorted(split(edited, 40, history)[1]) == held_out


def test_fewer_rows_are_held_out_when_no_other_is_untrained(caplog):
    _, held_out, history = split(range(20), 5)
    assert split(range(20), 8, history)[1] == held_out and "Only 5 rows are held out, not 8" in caplog.text
    assert set(split(range(20), 2, history)[1]) < set(held_out)
    *_, after_all = split(range(20), 5, split(range(20), None)[2])
    assert after_all.exhausted and after_all.overlaps and not history.exhausted


NUMBERS = st.lists(st.integers(0, 30), max_size=40)


@given(st.lists(st.tuples(NUMBERS, st.integers(1, 6), st.integers(0, 30)), max_size=4))
def test_no_run_of_a_chain_holds_out_what_another_trained_on_and_each_finds_its_split_again(runs):
    trained, history = set(), None
    for index, (numbers, size, draws) in enumerate(runs):
        numbers = numbers + [100 * (index + 1) + n for n in range(50)]
        train, held_out, history = split(numbers, size, history, draws)
        assert len(held_out) >= size and trained.union(train).isdisjoint(held_out)
        assert split(numbers, size, history)[:2] == (train, held_out)
        trained.update(train[:draws])


def test_a_given_evaluation_set_loses_what_is_or_was_trained_on(caplog):
    assert split([1, 2], None, held_out=[3, 4])[1] == [3, 4] and not caplog.text
    *_, earlier = split([5], None)
    _, held_out, history = split([1, 2], None, earlier, held_out=[3, 2, 5])
    assert held_out == [3] and not history.overlaps
    assert "2 of 3 evaluation prompts" in caplog.text and "row 2 of the evaluation set" in caplog.text


def test_a_chat_and_a_text_that_say_the_same_are_one_prompt():
    evaluation = [{"prompt": "new"}, {"prompt": [{"role": "user", "content": "old "}]}]
    assert list(load_data(Config(), [{"prompt": "old"}], evaluation)[1]) == evaluation[:1]


def test_an_evaluation_set_that_is_all_training_data_is_kept_and_called_so(caplog):
    _, evaluated, history = split([1, 2, 3], None, held_out=[1, 2])
    assert evaluated == [1, 2] and history.overlaps and "none of them is held out" in caplog.text
