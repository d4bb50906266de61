import csv
import json
from copy import deepcopy
from pathlib import Path

import datasets
import pandas
import pytest

from rlhf_reinforce.config import Config, RewardConfig
from rlhf_reinforce.data import Prompts, load_data, read_rows
from rlhf_reinforce.data.history import PromptHistory
from rlhf_reinforce.data.pairs import read_pairs
from rlhf_reinforce.errors import UserError
from rlhf_reinforce.rewards import RewardSet, TrainerState
from rlhf_reinforce.rollouts import Completion
from tests.support.classifiers import assistant, user
from tests.support.tiny import EOS, tiny_tokenizer

SYSTEM = [{"role": "system", "content": "be"}]
SOLVED = user("6+7?") + assistant("it is 13")
SHAREGPT = [{"from": "human", "value": "6+7?"}, {"from": "gpt", "value": "it is 13"}]
# By data set: a row as it is published, the chat that the model should see, and the gold answer.
PUBLIC = {
    "verl": (
        {"data_source": "s", "prompt": user("6+7?"), "reward_model": {"style": "rule", "ground_truth": "13"}},
        user("6+7?"),
        "13",
    ),
    "openr1": ({"problem": "6+7?", "solution": "so 13", "answer": "13", "messages": SOLVED}, user("6+7?"), "13"),
    "numina": ({"source": "s", "problem": "6+7?", "solution": "so 13", "messages": SOLVED}, user("6+7?"), "so 13"),
    "messages": ({"messages": SYSTEM + SOLVED + SOLVED}, SYSTEM + SOLVED + user("6+7?"), "it is 13"),
    "messages, two replies": ({"messages": SOLVED + assistant("13")}, user("6+7?"), "13"),
    "messages, gold": ({"messages": SOLVED, "ground_truth": "13"}, user("6+7?"), "13"),
    "messages, open": ({"messages": user("6+7?")}, user("6+7?"), None),
    "sharegpt": ({"id": "a", "conversations": SHAREGPT}, user("6+7?"), "it is 13"),
    "sharegpt, system": ({"system": "be", "conversations": SHAREGPT}, SYSTEM + user("6+7?"), "it is 13"),
    "alpaca": ({"instruction": "add", "input": "6, 7", "output": "13"}, user("add\n\n6, 7"), "13"),
    "alpaca, empty input": ({"instruction": "6+7?", "input": "", "output": "13"}, user("6+7?"), "13"),
    "alpaca, no input": ({"instruction": "6+7?", "output": "13"}, user("6+7?"), "13"),
    "svamp": ({"Body": "6 and 7. ", "Question": "sum?", "Answer": "13"}, user("6 and 7. sum?"), "13"),
}


def as_csv(rows):
    with open("t.csv", "w", newline="") as file:
        cells = ([v if isinstance(v, str) else json.dumps(v, indent=1) for v in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    return "t.csv"


def written(name, write):
    write(name)
    return name


CONTAINERS = {
    "list": deepcopy,
    "dataset": datasets.Dataset.from_list,
    "jsonl": lambda rows: written("t.jsonl", lambda name: Path(name).write_text("\n".join(map(json.dumps, rows)))),
    "parquet": lambda rows: written("t.parquet", pandas.DataFrame(rows).to_parquet),
    "csv": as_csv,
    "csv from pandas": lambda rows: written("t.csv", pandas.DataFrame(rows).to_csv),
    "xlsx from pandas": lambda rows: written("t.xlsx", pandas.DataFrame(rows).to_excel),
    "records from pandas": lambda rows: pandas.read_parquet(CONTAINERS["parquet"](rows)).to_dict("records"),
}
TOKENIZER = tiny_tokenizer()


def prompts(source, **settings):
    config = Config(**settings)
    return Prompts(load_data(config, source)[0], TOKENIZER, config, None)


@pytest.mark.parametrize("container", CONTAINERS)
def test_public_layouts_work_as_they_come_in_any_container(container, caplog):
    for name, (row, chat, answer) in PUBLIC.items():
        (prompt, _) = prompts(CONTAINERS[container]([row, row])).first()
        assert (name, prompt.content, prompt.columns.get("answer")) == (name, chat, answer)
        assert prompt.ids == TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", ["verl", "openr1", "numina", "messages", "sharegpt", "alpaca"])
def test_the_maths_reward_grades_public_layouts_with_no_setting(name):
    row = json.loads(json.dumps(PUBLIC[name][0]).replace("so 13", r"so $\\boxed{13}$").replace("it is 13", "#### 13"))
    data, rewards = prompts([row]), RewardSet("math", TOKENIZER)
    rewards.check(data.rows)
    group = [Completion([*TOKENIZER.encode(text)[1:], EOS], [], 0.0, True) for text in ("13", "12")]
    (scores,), _ = rewards.score(data.first(), [group], TrainerState())
    assert [score.total for score in scores] == [1, 0]


@pytest.mark.parametrize("column", ["messages", "conversations", "chosen"])
def test_the_reference_reaches_rewards_and_not_the_model_under_any_name_but_a_prompts(column):
    rows = [{column: SOLVED, "answer": "13"}, {column: user("hi"), "answer": "2"}]
    source = deepcopy(rows)
    solved, unsolved = prompts(source, prompt_column=column).first()
    assert solved.columns == {column: user("6+7?"), "answer": "13", "reference": "it is 13"}
    assert (solved.content, unsolved.content, unsolved.columns["reference"]) == (user("6+7?"), user("hi"), None)
    assert source == rows


def test_sharegpt_tool_turns_become_calls_and_results():
    call = {"name": "add", "arguments": {"a": 6}}
    turns = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "13"}]
    (prompt,) = prompts([{"conversations": [SHAREGPT[0], *turns, SHAREGPT[1]]}]).first()
    assert prompt.content[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "13"},
    ]


@pytest.mark.parametrize(
    "text", ['[{"name": "Ann", "role": "admin"}]', '[{"from": "Oslo"}] is JSON?', '{"role": "user"}', "[]", "[{1}]"]
)
def test_text_that_only_resembles_a_chat_stays_text(text):
    assert prompts([{"question": text}]).first()[0].content == user(text)


@pytest.mark.parametrize("container", CONTAINERS)
def test_dotted_names_reach_nested_fields(container):
    source = CONTAINERS[container]([{"Task Info": {"Text": "q", "gold": {"value": "13"}}, "n": 1}])
    (prompt,) = prompts(source, prompt_column="Task Info.Text", answer_column="task_info.gold.value").first()
    assert (prompt.content, prompt.columns["answer"]) == (user("q"), "13")
    with pytest.raises(UserError, match="`answer_column`.*Did you mean `task_info.gold`"):
        prompts(source, prompt_column="task_info.Text", answer_column="task_info.gld")


def test_a_gold_that_is_found_by_its_name_leaves_the_fingerprint_as_it_was_stored():
    assert prompts([PUBLIC["verl"][0]]).fingerprint() == "94b37ea84902769f"
    assert prompts([PUBLIC["numina"][0]]).fingerprint() == "36c864a2bbda2bb1"
    assert prompts([PUBLIC["svamp"][0]]).fingerprint() == "4302ecf47875fb7b"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ Topic }}: {{ prompt }} Put it in \\boxed{}.\n", "sums: 6+7? Put it in \\boxed{}."),
        ("{{ prompt }}{% for c in choices %}\n{{ 'AB'[loop.index0] }}) {{ c }}{% endfor %}", "6+7?\nA) 13\nB) {{ a }}"),
        ("{% if hint %}{{ hint }}{% endif %}{% if info.other %}?{% endif %}{{ info.level }}", "0"),
    ],
)
def test_a_template_builds_a_users_message_from_any_columns(template, text):
    row = {"topic": "sums", "prompt": "6+7?", "choices": [13, "{{ a }}"], "hint": float("nan"), "info": {"level": 0}}
    (prompt,) = prompts([row], prompt_template=template).first()
    assert (prompt.content, prompt.columns["topic"]) == (user(text), "sums")
    assert prompts([row], prompt_template=template, use_chat_template=False).first()[0].content == text


def test_a_question_that_was_trained_on_is_not_held_out_under_other_words():
    rows, earlier = [{"question": f"q{i}"} for i in range(4)], PromptHistory()
    load_data(Config(), rows, history=earlier)
    for row in range(3):
        earlier.note_drawn(row)
    config = Config(prompt_template="Solve {{ question }}", eval_size=2)
    assert load_data(config, rows, history=PromptHistory(earlier.trained()))[1].column("prompt") == ["Solve q3"]


def test_the_columns_of_a_template_mark_the_header():
    Path("t.csv").write_text("Sums\nA,B\n6,7\n")
    assert prompts("t.csv", prompt_template="{{ a }}+{{ b }}").first()[0].content == user("6+7")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_template": "{task}"}, "names no column"),
        ({"prompt_template": "{{ task }}\n{% fi %}"}, "not valid Jinja, at its line 2"),
        ({"prompt_template": "{{ tsak }}"}, "no column `tsak`.*`prompt_template`.*Did you mean `task`"),
        ({"prompt_template": "{{ task }} {{ hint }}"}, "row 2 of the data set.*`hint` is empty"),
        ({"prompt_template": "{{ chat }}"}, "row 1 of the data set.*is no text or number"),
        ({"prompt_template": "{{ task }}", "prompt_column": "task"}, "Remove one"),
    ],
)
def test_a_template_that_cannot_give_a_whole_prompt_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        prompts([{"task": "a", "hint": "b", "chat": SOLVED}, {"task": "c"}], **settings)


def test_an_input_that_a_named_prompt_column_leaves_out_is_reported(caplog):
    assert prompts([PUBLIC["alpaca"][0]], prompt_column="instruction").first()[0].content == user("add")
    assert "leave out its column `input`" in caplog.text and "{{ instruction }} {{ input }}" in caplog.text


def test_a_selection_of_rows_keeps_its_own_prompts_answers_and_places():
    rows = read_rows([{"instruction": f"q{i}", "input": "x", "output": i} for i in range(4)]).select([3, 1])
    train, _ = load_data(Config(), rows)
    assert [(row["instruction"], row["answer"]) for row in train] == [("q3\n\nx", 3), ("q1\n\nx", 1)]
    assert train.where(0) == "row 4 of the data set"


COMMAS = {"2,5": "2.5", "1,250": "1.250", "-1.234,5": "-1234.5", "1.250": "1250", "1\xa0250,5 kg": "1250.5 kg"}
COMMAS |= {"1,5E+03": "1.5E+03", "€ 0,50": "€ 0.50"}
PLAIN = ["7", "007", "2.5", "0.125", "(1,2)", "1, 2", "1,2,3", "yes, 2"]


def answers(values, name="t.csv", delimiter=";", **settings):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *(("2,5?", each) for each in values)])
    train, _ = load_data(Config(dataset=name, **settings))
    assert set(train.column("question")) == {"2,5?"}
    return train.column("answer")


@pytest.mark.parametrize("value", COMMAS)
def test_an_answer_that_may_have_a_decimal_comma_is_refused_between_semicolons(value):
    with pytest.raises(UserError, match="t.csv line 3: the answer .* Set `decimal_comma`"):
        answers(["7", value])
    with pytest.raises(UserError, match="decimal_comma"):
        load_data(Config(dataset="*.csv"))


def test_in_another_spreadsheet_only_a_comma_that_cannot_mark_thousands_is_reported(caplog):
    assert answers(["1,250", "3.142"], delimiter=",") == ["1,250", "3.142"] and not caplog.text
    assert answers(["1,250", "2,5"], delimiter=",") == ["1,250", "2,5"]
    assert "t.csv line 3: the answer '2,5' is 2.5 if" in caplog.text


def test_a_workbooks_numbers_keep_their_decimal_point():
    source = CONTAINERS["xlsx from pandas"]([{"question": "q", "answer": each} for each in (1.125, "1.125", "2,5")])
    assert load_data(Config(decimal_comma=True), source)[0].column("answer") == ["1.125", "1125", "2.5"]


def test_the_setting_decides_what_a_comma_in_an_answer_means():
    values = [*COMMAS, *PLAIN]
    assert answers(values, decimal_comma=True) == [*COMMAS.values(), *PLAIN]
    assert answers(values, "t.tsv", "\t", decimal_comma=True) == [*COMMAS.values(), *PLAIN]
    assert answers(values, decimal_comma=False) == answers(values, delimiter=",") == values
    assert answers(PLAIN) == PLAIN


@pytest.mark.parametrize("container", ["list", "parquet", "csv"])
def test_pairs_go_through_the_same_reader(container):
    def pair(row, **settings):
        rows, _ = read_pairs(RewardConfig(eval_size=None, **settings), CONTAINERS[container]([row]))
        return rows[0]

    replies = {"chosen": assistant("13"), "rejected": assistant("12")}
    assert pair({"prompt": user("6+7?")} | replies) == {"prompt": user("6+7?")} | replies
    assert pair({"messages": SOLVED} | replies)["messages"] == user("6+7?")
    assert pair({"conversations": SHAREGPT[:1]} | replies)["conversations"] == user("6+7?")
    assert pair({"instruction": "add", "input": "6, 7"} | replies)["instruction"] == "add\n\n6, 7"
    assert pair({"a": "6", "b": "7"} | replies, prompt_template="{{ a }}+{{ b }}")["prompt"] == "6+7"
