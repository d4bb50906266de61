"""No secret is written, and what is meant for other people holds no text option of a user's reward."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from rlhf_reinforce import UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.sharing import LEFT_OUT, NOT_SHOWN, for_sharing, supplied, without_secrets
from tests.support.stub_wandb import stub_wandb
from tests.support.toy_run import lines, logged_steps, write_recipe

SECRET = "made-up-4711"
JUDGE = f"""
def judge(completions, openai_key, client, url, rubric, scale):
    assert openai_key == client["api_key"] == {SECRET[::-1]!r}[::-1] and openai_key in url
    return [scale * len(chat[0]["content"]) for chat in completions]
"""


def judge(secret=SECRET):
    options = {"openai_key": secret, "client": {"api_key": secret}, "url": f"https://me:{secret}@judge.invalid/v1"}
    return {"use": "judge.py:judge", **options, "rubric": "our private rubric", "scale": 0.125}


def holding(text, folder):
    return sorted(
        str(path) for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()
    )


@pytest.fixture
def recipe(model_dir):
    Path("judge.py").write_text(JUDGE)
    return write_recipe(".", model_dir, rewards=[judge()], max_steps=1, output_dir="out/run")


NAMES = """key api_key apiKey OPENAI_API_KEY openaikey X-Api-Key api_keys key_2 aws_access_key_id token hfToken
access_tokens client_secret password db_pass pwd passphrase credentials auth Authorization cookie headers answer_api_key
"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_value_under_a_secrets_name_is_left_out_at_any_depth(name):
    for options in ({name: SECRET}, {"a": [{"b": {name: SECRET}}]}, {name: ["me", SECRET]}, {name: {"a": 4711}}):
        assert "4711" not in str(without_secrets({"rewards": [{"use": "a.py:f", **options}]}))


@pytest.mark.parametrize(
    "text, kept",
    [
        ("https://me:p@ss/w0rd@a.invalid/v1", "https://me:_@a.invalid/v1"),
        ("redis://:pw@a.invalid:6379/0", "redis://:_@a.invalid:6379/0"),
        ("https://t0ken@a.invalid", "https://_@a.invalid"),
        ("https://a.invalid/?v=2&api-key=abc&sig=d", "https://a.invalid/?v=2&api-key=_&sig=_"),
        ("host=a password=abc user=me", "host=a password=_ user=me"),
        ("Server=a;Pwd=abc;", "Server=a;Pwd=_;"),
        ("Bearer abc123", "Bearer _"),
        ("sk-" + "made-up-" * 3, "_"),
        ("https://${env:USER}:abc@a.invalid", "https://${env:USER}:_@a.invalid"),
    ],
)
def test_a_secret_inside_a_text_is_left_out_whatever_the_options_name(text, kept):
    once = without_secrets({"use": "a.py:f", "where": text})
    assert once == without_secrets(once) == {"use": "a.py:f", "where": kept.replace("_", LEFT_OUT)}


def test_options_that_only_look_like_secrets_are_kept():
    spec = {"use": "a.py:f", "answer_key": "solution", "eos_token": "</s>", "max_tokens": 5, "keywords": ["a"]}
    spec |= {"api_key_env": "KEY", "token_budget": 99, "use_auth": True, "pass_threshold": 3, "author": "me"}
    spec |= {"url": "http://localhost:8000/users/me@home?page=2", "rubric": "The bearer of sorted(x, key=len)."}
    spec |= {"api_key": "${env:KEY}", "db": "sql://${env:USER}:${env:PASSWORD}@a.invalid?token=${env:TOKEN}"}
    settings = {"rewards": ["math", spec], "stop_tokens": ["a"], "system_prompt": "The password=swordfish"}
    assert without_secrets(settings) == settings


def test_sharing_keeps_a_built_in_rewards_options_and_only_the_numbers_of_any_other():
    built_in = {"use": "format", "pattern": "#### 1"}
    own = {"use": "a.py:f", "name": "mine", "weight": 2, "range": [0, 1.5], "strict": True}
    shared = for_sharing({"rewards": [built_in, own | {"odd": SECRET, "deep": {SECRET: 1}, "pin": 4711}]})
    assert shared == {"rewards": [built_in, own | dict.fromkeys(["odd", "deep", "pin"], NOT_SHOWN)]}


def test_an_option_can_name_an_environment_variable(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", r"a\1")
    cache, options = {}, {"client": {"headers": ["Bearer ${env:JUDGE_KEY}"]}, "template": "${answer} $HOME"}
    found = supplied(options | {"cache": cache}, "reward `r`")
    assert found.pop("cache") is cache and found == options | {"client": {"headers": [r"Bearer a\1"]}}
    monkeypatch.delenv("JUDGE_KEY")
    with pytest.raises(UserError, match="`client.headers` of reward `r` names .* JUDGE_KEY, which is not set"):
        supplied(options, "reward `r`")


def test_a_run_writes_no_secret_and_resumes_from_its_recipe(recipe, monkeypatch, caplog):
    wandb = stub_wandb(monkeypatch)
    main(["train", recipe, "--report_to", "wandb,tensorboard"])
    main(["train", recipe, "--resume", "--max_steps", "2"])
    assert "`rewards` was" not in caplog.text
    main(["train", recipe, "--resume", "--max_steps", "3", "--rewards", json.dumps(judge() | {"scale": 1})])
    main(["export", "out/run", "out/model"])
    assert logged_steps("out/run") == [1, 2, 3] and "`rewards` was" in caplog.text
    assert not holding(SECRET, "out") and SECRET not in caplog.text
    assert {Path(path).name for path in holding("private rubric", "out")} == {
        "config.yaml",
        "changes.jsonl",
        "run.json",
    }
    assert not holding("private rubric", "out/run/final")
    assert "0.125" in wandb.settings["rewards"] and not re.search(f"{SECRET}|private", str(wandb.settings))


def test_a_runs_config_says_what_to_supply_and_then_loads(recipe, monkeypatch, capsys):
    main(["train", recipe])
    config = Path("out/run/config.yaml")
    assert "${env:NAME}" in config.read_text().splitlines()[1]
    with pytest.raises(SystemExit):
        main(["train", str(config), "--resume", "--max_steps", "2"])
    assert re.search(r"`client.api_key` of reward `.*judge` is a secret.*\$\{env:NAME\}", capsys.readouterr().err)
    monkeypatch.setenv("JUDGE_KEY", SECRET)
    config.write_text(config.read_text().replace(LEFT_OUT, "${env:JUDGE_KEY}"))
    for steps in "23":
        main(["train", str(config), "--resume", "--max_steps", steps])
    assert len(lines("out/run")) == 3 and not holding(SECRET, "out")


def test_secrets_that_the_first_release_stored_reach_no_report_export_or_message(caplog):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format_1", ".", dirs_exist_ok=True)
    Path("judge.py").write_text(JUDGE)
    stored = {
        "rewards": [judge() | {"use": f"{Path('judge.py').resolve()}:judge"}],
        "model": str(Path("model").resolve()),
    }
    for path in (Path("recipe.yaml"), Path("run/config.yaml")):
        header = path.read_text().splitlines(True)[0] if path.parent.name else ""
        path.write_text(header + yaml.safe_dump(yaml.safe_load(path.read_text()) | stored))
    paths = [Path("run/checkpoint-2", name) for name in ("run.json", "manifest.json")]
    record, manifest = (json.loads(path.read_text()) for path in paths)
    paths[0].write_text(json.dumps(record | {"settings": record["settings"] | stored}))
    manifest["sha256"]["run.json"] = hashlib.sha256(paths[0].read_bytes()).hexdigest()
    paths[1].write_text(json.dumps(manifest))

    main(["report", "run", "--out", "shared/report.html"])
    main(["export", "run/checkpoint-2", "shared/model"])
    assert len(holding(NOT_SHOWN[1:], "shared")) == 2
    assert not holding(SECRET, "shared") and not holding("private rubric", "shared")
    main(["train", "recipe.yaml", "--output_dir", "run", "--resume", "--max_steps", "3"])
    assert "`max_steps` was" in caplog.text and "`rewards` was" not in caplog.text
    assert holding(SECRET, "run") == [str(paths[0])]  # a stored checkpoint is never rewritten


@pytest.mark.parametrize("use", ["</home/judge.py:judge>", "/working/folder/</home/judge.py:judge>"])
def test_the_first_releases_mark_for_a_secret_reads_as_todays(use):
    stored = {"use": use, "api_key": "hidden"}
    assert without_secrets(stored) == without_secrets({"use": "/home/judge.py:judge", "api_key": SECRET})
