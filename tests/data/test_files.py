import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.config import Config
from rlhf_reinforce.data import load_data, read_rows
from rlhf_reinforce.errors import UserError

ROWS = [{"question": "Café, 3; or 4?", "answer": "007"}, {"question": 'Say "no"\nnow', "answer": "NA"}]
BODY = '"Café, 3; or 4?",007\n"Say ""no""\nnow",NA\n'
CSV = "question,answer\n" + BODY
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CSV),
        ("UPPER.CSV", CSV),
        ("semicolons.csv", CSV.replace("n,a", "n;a").replace('",', '";')),
        ("announced.csv", "sep=;\n" + CSV.replace("n,a", "n;a").replace('",', '";')),
        ("tabs.tsv", CSV.replace("n,a", "n\ta").replace('",', '"\t')),
        ("spaces.csv", CSV.replace("n,a", "n, a").replace('",', '", ')),
        ("names.csv", " Question ,ANSWER\n" + BODY),
        ("blanks.csv", "\n" + CSV.replace("007\n", "007\n\n,\n") + " \n"),
        ("title.csv", "Sums, week 3\nQuestion\n,\n" + CSV),
        ("index.csv", ',question,answer,\n0,"Café, 3; or 4?",007,\n1,"Say ""no""\nnow",NA,\n'),
        ("joined.csv", CSV.replace("007\n", "007\nquestion,answer\n")),
        ("clean.jsonl", LINES),
        ("blanks.jsonl", "\n" + LINES.replace("}\n", "}\n \n")),
        ("nbsp.jsonl", LINES.replace("}\n", "}\xa0\n")),
        ("names.jsonl", LINES.replace('"question"', '" Question"')),
        ("lines.json", LINES),
        ("array.json", json.dumps(ROWS)),
        ("array.jsonl", json.dumps(ROWS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("indented.json", json.dumps({"data": ROWS}, indent=2)),
    ],
    ids=lambda value: value if len(value) < 16 else "",
)
def test_a_file_as_users_save_it_reads_like_a_clean_one(name, text, saved):
    assert list(read_rows(write(name, saved(text)))) == ROWS


@given(
    st.lists(st.tuples(st.text('a,;\t|"\n é', min_size=1).map("q{}".format), st.text('0,;" \n')), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_table_that_csv_writes_is_read_back_as_typed(cells, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("question", "answer"), *cells])
    assert [tuple(row.values()) for row in read_rows(write("any.csv", text.getvalue()))] == cells


def test_the_named_prompt_column_marks_the_header():
    name = write("t.csv", "Exported 3 May, by Sales\nTask Text,Gold\nwhat?,1\n")
    train, _ = load_data(Config(dataset=name, prompt_column="Task Text", answer_column="gold"))
    assert (train[0]["task_text"], train[0]["answer"]) == ("what?", "1")


@pytest.mark.parametrize(
    "text",
    [
        "task,kind\nadd,sum\nwhy?,question\nlast,problem\n",
        "question,kind\nadd,sum\nproblem,prompt\nlast,sum\n",
        "prompt\nadd\nproblem;question\nlast\n",
        "task\nadd\nquestion\nlast\n",
        'task,kind\nadd,"a table:\nquestion,answer\n1,2"\nwhy?,sum\nlast,sum\n',
    ],
)
def test_a_row_that_looks_like_a_header_stays_a_row_and_so_do_those_above_it(text, caplog):
    header, *body = csv.reader(io.StringIO(text))
    assert list(read_rows(write("t.csv", text))) == [dict(zip(header, cells, strict=True)) for cells in body]
    assert not caplog.text


def test_a_title_that_could_be_the_header_is_named(caplog):
    assert list(read_rows(write("t.csv", "Sums, week 3\n" + CSV))) == ROWS
    assert "line 1 is taken for a title, and line 2 for the header" in caplog.text


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
def test_a_compressed_file_reads_like_the_file_in_it(suffix, library):
    datasets.Dataset.from_list(ROWS).to_parquet("t.parquet")
    for name in (write("t.csv", "\ufeff" + CSV), write("t.jsonl", LINES), "t.parquet"):
        assert list(read_rows(write(name + suffix, library.compress(Path(name).read_bytes())))) == ROWS


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")  # with an empty first sheet
    return "t.xlsx"


def test_a_workbook_reads_like_the_csv_that_it_would_be_saved_as():
    cells = [[], [None, "Sums"], [None, "Question", "Answer"], *([None, *row.values()] for row in ROWS), []]
    rows = read_rows(
        workbook(
            Notes=[["Read me"], ["by", "Ann"]],
            Sums=cells + [[None, "q", value] for value in (7, 2.5, 0.1 + 0.2, 10**14, None)],
        )
    )
    assert list(rows[:2]) == ROWS
    assert rows[2:].column("answer") == ["7", "2.5", "0.3", "100000000000000", ""]
    assert rows.where(2) == "t.xlsx (Sums) line 7"


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"Train": [["prompt"], ["a"]], "Week 2": [["prompt"], ["b"]]}, "prompts in several sheets: Train, Week 2"),
        ({"Sums": [["task"], ["a"]]}, "No sheet of t.xlsx names a prompt's column.*Set `prompt_column`"),
    ],
)
def test_a_workbook_is_refused_unless_one_sheet_has_the_prompts(sheets, message):
    for source in (workbook(**sheets), "*.xlsx"):
        with pytest.raises(UserError, match=message):
            read_rows(source)


def test_the_named_prompt_column_marks_the_sheet():
    name = workbook(Notes=[["Read me"], ["by", "Sales"]], Sums=[["Task"], ["a"]])
    assert load_data(Config(dataset=name, prompt_column="task"))[0].column("task") == ["a"]


def test_a_cell_may_be_very_long():
    assert read_rows(write("t.csv", "prompt\n" + "a" * 200_000)).column("prompt") == ["a" * 200_000]


def test_json_values_keep_their_types_and_absent_keys_are_none():
    text = '{"prompt": "a\u2028b", "answer": 7}\n{"prompt": "b", "answer": "007"}\n{"prompt": "c"}'
    assert read_rows(write("t.jsonl", text)).column("answer") == [7, "007", None]


def test_a_key_may_first_or_last_appear_anywhere_in_a_long_file():
    records = [{"prompt": "a", "early": 1}, *[{"prompt": "b"}] * 1500, {"prompt": "c", "late": 2}, {"prompt": "d"}]
    rows = read_rows(write("t.jsonl", "\n\n".join(map(json.dumps, records))))
    assert list(rows) == [{"early": None, "late": None} | record for record in records]
    assert rows.where(1501) == "t.jsonl line 3003"
    with pytest.raises(UserError, match="row 1504 of the data set is 7"):
        read_rows([*records, 7])


def test_rows_know_their_line_after_selection():
    rows = read_rows(write("t.csv", "Title\n\n" + CSV + "\nlast,1\n")).select([2, 1])
    assert [rows.where(0), rows.where(1)] == ["t.csv line 8", "t.csv line 5"]
    assert rows[0] == {"question": "last", "answer": "1"}
    assert read_rows(ROWS)[1:].where(0) == "row 2 of the data set"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "question,answer\na,1\nis 1,000 big?,2\n", "t.csv line 3 has 3 cells"),
        ("t.csv", "question,answer\na,1\nb\n", "t.csv line 3 has 1 cell"),
        ("t.csv", 'question,answer\na,1\n"b,2\nc,3\n', "t.csv line 3 has a misplaced quote"),
        ("t.csv", "question,answer,Answer\na,1,2\n", "two columns named alike"),
        ("t.csv", "question,answer\n", "no rows in t.csv"),
        ("t.csv", "", "no rows in t.csv"),
        ("t.csv", CSV.encode("cp1252"), "t.csv line 2 is not UTF-8"),
        ("t.tsv", CSV.encode("utf-16"), "t.tsv line 1 is not UTF-8"),
        ("t.jsonl", LINES + '\n{"question": "cut\n', "t.jsonl line 4 is not valid JSON"),
        ("t.jsonl", LINES + '"text"\n', "t.jsonl line 3 is 'text'"),
        ("t.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "t.json line 3 is not valid JSON"),
        ("t.json", b"[\n" + b'{"prompt": "a"},\n' * 2000 + b'{"prompt": "\xe9"}]', "line 2002 is not UTF-8"),
        ("t.jsonl", b'{"prompt": "a"}\n' * 2000 + b'{"prompt": "\xe9"}', "line 2001 is not UTF-8"),
        ("t.json", "[]", "no rows in t.json"),
        ("t.json", '["a", "b"]', "a row needs named columns"),
        ("t.parquet", "text", "not a readable Parquet file"),
        ("t.xlsx", "PK", "not a readable workbook"),
        ("t.docx", "PK", "Save it as one of"),
        ("t.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot read t.jsonl.gz"),
        ("t.csv.xz", CSV, "Cannot read t.csv.xz"),
        ("t.csv.gz", gzip.compress(CSV.encode("cp1252")), "t.csv.gz line 2 is not UTF-8"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_refused_with_its_place(name, content, message):
    with pytest.raises(UserError, match=message):
        read_rows(write(name, content))


def test_a_missing_file_is_not_taken_for_a_hub_name():
    write("train.csv", CSV)
    with pytest.raises(UserError, match="no data file trian.csv. Did you mean `train.csv`"):
        read_rows("trian.csv")
    with pytest.raises(UserError, match="no data file or folder"):
        read_rows("./data")
    with pytest.raises(UserError, match="name of the data set is empty"):
        read_rows("")


def test_every_form_of_a_datasets_object_gives_the_same_rows():
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet("t.parquet")
    data.save_to_disk("one")
    splits = datasets.DatasetDict(test=data.select([0]), train=data)
    splits.save_to_disk("several")
    transformed = datasets.Dataset.from_dict({"i": [0, 1]}).with_transform(lambda batch: data[batch["i"]])
    reordered = datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]).with_format("numpy")
    for source in [data, splits, Path("t.parquet"), "one", "several", transformed, reordered]:
        rows = read_rows(source)
        assert list(rows) == [rows[0], rows[1]] == ROWS
    assert list(read_rows("several", split="test")) == ROWS[:1]
    with pytest.raises(UserError, match="no split `tset` in several, only test, train"):
        read_rows("several", split="tset")


def test_a_hub_name_is_loaded_with_its_configuration_and_split(monkeypatch):
    calls = []

    def load_dataset(name, config, split):
        calls.append((name, config, split))
        if name != "org/sums":
            raise FileNotFoundError("not on the Hub")
        data = datasets.Dataset.from_list(ROWS)
        return data if split else datasets.DatasetDict(test=data)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    load_data(Config(dataset="org/sums", dataset_config="main", dataset_split="train[:2]", eval_split="test"))
    assert read_rows("org/sums:hard").where(1) == "row 2 of org/sums:hard (test)"
    assert calls == [("org/sums", "main", "train[:2]"), ("org/sums", "main", "test"), ("org/sums", "hard", None)]
    with pytest.raises(UserError, match="Did you mean `word_problems`"):
        read_rows("word_problem")


def test_a_slice_of_a_file_is_refused_and_not_ignored():
    with pytest.raises(UserError, match="only with a source that has splits"):
        read_rows(write("t.csv", CSV), split="train[:1]")


def test_text_files_are_read_without_heavy_imports():
    code = (
        "import sys; from rlhf_reinforce.data import read_rows; [read_rows(name) for name in sys.argv[1:]];"
        "assert not {'datasets', 'pandas', 'pyarrow', 'torch', 'transformers'} & set(sys.modules)"
    )
    names = [str(Path(name).resolve()) for name in (write("t.csv", CSV), write("t.jsonl", LINES))]
    subprocess.run([sys.executable, "-c", code, *names, "word_problems"], check=True, cwd=Path(__file__).parents[2])
