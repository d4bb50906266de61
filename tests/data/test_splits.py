import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.config import Config
from rlhf_reinforce.data import load_data, word_problems
from rlhf_reinforce.errors import UserError

ROWS = [{"prompt": f"p{i}", "answer": i} for i in range(20)]


def fact(row):
    """The operation and its numbers, with a sum or product in either order."""
    a, b = map(int, re.findall(r"\d+", row["question"]))
    results = {("+", min(a, b), max(a, b)): a + b, ("*", min(a, b), max(a, b)): a * b}
    results |= {("-", a, b): a - b, ("/", a, b): a / b}
    wordings = {"/": "equally|into bags", "-": "left", "*": "each|Each|every", "+": ""}
    operation = next(sign for sign, words in wordings.items() if re.search(words, row["question"]))
    key = next(key for key in results if key[0] == operation)
    assert results[key] == int(row["answer"])
    return key


def test_word_problems_are_right_and_share_no_fact_between_splits():
    train, test = load_data(Config(dataset="word_problems", eval_split="test"))
    assert (len(set(train.column("question"))), len(set(test.column("question")))) == (4000, 200)
    assert not set(map(fact, train)) & set(map(fact, test))
    assert {key[0] for key in map(fact, test)} == set("+-*/")
    assert list(test) == word_problems("test")


@pytest.mark.parametrize(
    ("row", "settings", "column", "prompt", "answer"),
    [
        ({"question": "q", "answer": "a #### 1"}, {}, "question", "q", "a #### 1"),
        ({"problem": "q", "solution": "s", "answer": "1"}, {}, "problem", "q", "1"),
        ({"Body": "b. ", "Question": "q?", "Equation": "1", "Answer": 1.0}, {}, "question", "b. q?", 1.0),
        ({"Body": "b.", "Question": "q?", "Answer": 1}, {"prompt_column": "Question"}, "question", "q?", 1),
        ({"prompt": "q", "answer": "long", "Final Answer": "1"}, {"answer_column": "Final Answer"}, "prompt", "q", "1"),
    ],
)
def test_prompt_and_answer_are_found(row, settings, column, prompt, answer):
    train, held_out = load_data(Config(**settings), [row])
    assert (train[0][column], train[0]["answer"], held_out) == (prompt, answer, None)


def test_a_column_also_keeps_the_spelling_that_a_reward_may_name():
    train, _ = load_data(Config(), [{"prompt": "p", "testCases": 1, "Max Score": 2}])
    assert train[0] == {"prompt": "p", "testCases": 1, "testcases": 1, "max_score": 2}


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "is missing"),
        (" \n", "is empty"),
        ([], "is empty"),
        ([{"role": "user", "content": ""}], "is empty"),
        (12, "is 12"),
        ({"text": "a"}, "is {"),
        (["a"], "has the message 'a'"),
        ([{"from": "Ann", "value": "a"}], "has a turn from 'Ann'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "has the message"),
        ('[{"role": "user", "content": "a"}', "starts like a list of messages, but is not valid JSON"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_row(prompt, message):
    with pytest.raises(UserError, match=f"row 2 of the evaluation set: `prompt` {message}"):
        load_data(Config(), ROWS, [{"prompt": "fine"}, {"prompt": prompt}])


@pytest.mark.parametrize(
    ("settings", "dataset", "message"),
    [
        ({}, None, "Set `dataset`"),
        ({}, [], "no rows"),
        ({}, iter(ROWS), "not a list_iterator"),
        ({}, [{"text": "a"}], "only: text. Set `prompt_column`"),
        ({"prompt_column": "promt"}, ROWS, "Did you mean `prompt`"),
        ({"answer_column": "gold"}, ROWS, "no column `gold`.*`answer_column`"),
        ({"eval_split": "test"}, ROWS, "would evaluate on the training rows"),
        ({"eval_split": "train"}, "word_problems", "would evaluate on the training rows"),
        ({"eval_size": 20}, ROWS, "leaves nothing to train on"),
    ],
)
def test_unusable_data_is_refused_with_the_setting_to_change(settings, dataset, message):
    with pytest.raises(UserError, match=message):
        load_data(Config(**settings), dataset)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (5, 5), (0.25, 5), (0.001, 1)])
def test_eval_size_is_a_count_or_a_share(size, count):
    train, held_out = load_data(Config(eval_size=size), ROWS)
    assert len(held_out) == count
    assert sorted(train.column("answer") + held_out.column("answer")) == list(range(20))


def test_the_split_is_the_same_for_every_seed():
    first, again, other = (list(load_data(Config(eval_size=5, seed=seed), ROWS)[1]) for seed in (1, 1, 2))
    assert first == again == other != ROWS[:5]


@given(st.lists(st.integers(0, 9)), st.integers(0, 99))
def test_rows_with_one_key_stay_on_one_side(keys, seed):
    rows = [{" Prompt": [{"role": "user", "content": str(key)}], "Chosen": i} for i, key in enumerate([10, 11, *keys])]
    train, held_out = load_data(Config(eval_size=1, seed=seed), rows)
    assert sorted(train.column("chosen") + held_out.column("chosen")) == list(range(len(rows)))
    assert len(held_out) and not any(prompt in train.column("prompt") for prompt in held_out.column("prompt"))


@pytest.mark.parametrize(
    ("settings", "held_out", "named"),
    [
        ({"dataset_split": "test"}, None, "`test`"),
        ({"dataset_config": "main"}, None, "`main`"),
        ({"eval_split": "dev"}, ROWS[3:], "`dev`"),
        ({"eval_steps": 2}, None, "`eval_steps`"),
        ({"eval_size": 2}, ROWS[3:], "`eval_size`"),
    ],
)
def test_a_setting_that_the_data_leaves_idle_is_named(caplog, settings, held_out, named):
    load_data(Config(**settings), ROWS[:3], held_out)
    assert named in caplog.text


def test_arguments_override_the_settings_sources():
    train, held_out = load_data(Config(dataset="absent.csv", eval_dataset="absent.csv"), ROWS[:3], ROWS[3:])
    assert (list(train), list(held_out)) == (ROWS[:3], ROWS[3:])


def test_an_evaluation_source_with_splits_gives_its_test_split():
    assert list(load_data(Config(eval_dataset="word_problems"), ROWS)[1]) == word_problems("test")
