import gzip
import json
import logging
from pathlib import Path

import datasets
import pytest

from rlhf_reinforce.config import Config
from rlhf_reinforce.data import load_data, read_rows
from rlhf_reinforce.errors import UserError
from rlhf_reinforce.recipe import load_recipe


def folder(*names, root="data"):
    """Each file has two rows, whose answers are its name."""
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"prompt": f"{name} {i}", "answer": name}) + "\n" for i in range(2)))
    return root


def files_in(rows):
    return rows.column("answer")[::2]


@pytest.mark.parametrize("source", ["data", "data/", "./data", "data/*", "data/*.jsonl", "*/*.jsonl", "data/**/*"])
def test_every_file_counts_whether_or_not_another_is_named_for_training(source):
    names = ["batch1.jsonl", "batch2.jsonl", "extra_train.jsonl", "latest_contest.jsonl"]
    folder(*names[::-1])
    assert files_in(read_rows(source)) == names


def test_files_of_any_format_read_together_as_they_do_singly():
    Path("data").mkdir()
    Path("data/a.csv").write_text("Sums\n\nQuestion;Answer\nq;007\nr;NA\n")
    Path("data/b.jsonl.gz").write_bytes(gzip.compress(b'{"question": "s", "answer": 7, "day": "2020-01-01"}'))
    datasets.Dataset.from_list([{"answer": 2.5, "question": "t"}]).to_parquet("data/c.parquet")
    Path("data/empty.csv").touch()
    singly = [{"day": None} | row for name in ("a.csv", "b.jsonl.gz", "c.parquet") for row in read_rows(f"data/{name}")]
    rows = read_rows("data")
    assert list(rows) == [rows[i] for i in range(4)] == singly
    assert rows.column("answer") == ["007", "NA", 7, 2.5]
    places = ["row 1 of data/c.parquet", "data/a.csv line 5", "data/b.jsonl.gz line 1"]
    assert [rows.select([3, 1, 2]).where(i) for i in range(3)] == places


@pytest.mark.parametrize(
    ("train", "split", "held_out"),
    [
        (["more.jsonl", "train.jsonl"], "test", ["Sums_Test2.jsonl", "held_out.jsonl", "test.jsonl"]),
        (["train/a.jsonl", "train/test_cases.jsonl"], "validation", ["dev/a.jsonl", "val.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], "train_rl", ["data/train_rl-00000-of-00001.jsonl"]),
    ],
)
def test_a_file_that_is_named_for_another_split_is_never_trained_on(train, split, held_out):
    rows, eval_rows = load_data(Config(dataset=folder(*train, *held_out), eval_split=split))
    assert (files_in(rows), files_in(eval_rows)) == (train, held_out)


def test_a_split_may_be_a_slice():
    config = Config(dataset=folder("a.jsonl", "b.jsonl"), dataset_split="train[:3]", eval_split="train[-25%:]")
    rows, eval_rows = load_data(config)
    assert (rows.column("prompt"), eval_rows.column("prompt")) == (
        ["a.jsonl 0", "a.jsonl 1", "b.jsonl 0"],
        ["b.jsonl 1"],
    )
    assert eval_rows.where(0) == "data/b.jsonl line 2"
    with pytest.raises(UserError, match="is no slice"):
        read_rows("data", split="train[a]")


def test_a_folder_without_the_evaluation_split_is_refused():
    with pytest.raises(UserError, match="no split `test` in data, only train"):
        load_data(Config(dataset=folder("a.jsonl"), eval_split="test"))


def test_files_that_are_left_out_are_named_unless_they_are_clearly_no_data(caplog):
    caplog.set_level(logging.INFO)
    clutter = [".ipynb_checkpoints/a.jsonl", "._a.jsonl", "~$a.xlsx", "dataset_info.json", "README.md"]
    assert files_in(read_rows(folder("a.jsonl", "b.jsonl.zst", "test.jsonl", *clutter))) == ["a.jsonl"]
    assert caplog.messages == ["data (train) is 1 of its files, without b.jsonl.zst, test.jsonl."]


def test_a_copy_of_a_hub_repository_follows_its_card(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("easy", "hard"))
    Path(folder("easy.jsonl", "hard.jsonl"), "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert files_in(read_rows("data", config_name="hard")) == ["hard.jsonl"]


def test_a_pattern_is_relative_to_its_recipe_and_only_its_stars_are_wild():
    root = folder("v[1]/a.jsonl", "v1/b.jsonl", root="task [2]")
    Path(root, "recipe.yaml").write_text("dataset: v[1]/*\neval_dataset: absent/*.csv.gz")
    config = load_recipe(Path(root, "recipe.yaml"), Config)
    assert files_in(read_rows(config.dataset)) == ["v[1]/a.jsonl"]
    with pytest.raises(UserError, match=r"No data file matches `.*task \[2\]/absent/\*.csv.gz`"):
        load_data(config)
