import re
from pathlib import Path

import pytest

from rlhf_reinforce import recipe
from rlhf_reinforce.cli import main
from rlhf_reinforce.config import Config
from rlhf_reinforce.errors import UserError
from rlhf_reinforce.recipe import load_recipe

TEXT = "learning_rate: 1e-5\nsystem_prompt: |\n  Café.\n  Be brief.\nrewards:\n  - math\n"


def load(content, name="recipe.yaml", **overrides):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(name, Config, **overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_recipe_reads_the_same_however_it_was_saved(encoding, line_end):
    expected = Config(learning_rate=1e-5, system_prompt="Café.\nBe brief.\n", rewards=["math"])
    assert load(TEXT.replace("\n", line_end).encode(encoding)) == expected


def test_paths_are_relative_to_the_recipe_except_the_output_and_overrides():
    Path("sub").mkdir()
    for name in ("sub/train.csv", "sub/test.csv", "sub/out"):
        Path(name).touch()
    text = "model: org/name\ndataset: train.csv\noutput_dir: out\nrewards: [mine.py:short, {use: 'mine.py:long'}]\n"
    config = load(text, "sub/recipe.yaml", eval_dataset="test.csv")
    folder = Path("sub").resolve()
    assert (config.model, config.dataset) == ("org/name", str(folder / "train.csv"))
    assert config.rewards == [f"{folder / 'mine.py'}:short", {"use": f"{folder / 'mine.py'}:long"}]
    assert (config.output_dir, config.eval_dataset) == ("out", "test.csv")


def test_a_file_missing_beside_the_recipe_is_not_taken_from_the_working_folder():
    Path("train.csv").touch()
    assert load("dataset: train.csv", "sub/recipe.yaml").dataset == str(Path("sub/train.csv").resolve())


def test_a_template_given_as_text_stays_text():
    template = "{{ messages[0].content }}" + " and/or" * 1000 + ".json"
    assert load(f"chat_template: '{template}'").chat_template == template


def test_a_bundled_recipe_is_found_by_name(monkeypatch):
    load("max_steps: 7", "bundled/sums.yaml")
    monkeypatch.setattr(recipe, "BUNDLED", Path("bundled"))
    assert load_recipe("sums", Config).max_steps == 7
    with pytest.raises(UserError, match="Did you mean `sums`"):
        load_recipe("sum", Config)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "recipe.yaml must hold settings"),
        ("- a", "recipe.yaml must hold settings"),
        ("seed: 1\nseed: 2", "recipe.yaml line 2 .*`seed` is set twice"),
        ("seed: 1\n\tmodel: a", "recipe.yaml line 2 is not valid YAML"),
        ("seed: 1\nmodel: é".encode("cp1252"), "recipe.yaml .*UTF-8"),
        ("learning_rat: 1", "Did you mean `learning_rate`"),
    ],
)
def test_a_broken_recipe_is_refused_with_the_cause(content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def nested_aliases(first="[a, a, a, a, a, a, a, a, a]", form="[{}]"):
    """Nine levels of nine aliases each: a few hundred bytes that stand for billions of values."""
    levels = [f"l{n}: &l{n} " + form.format(", ".join([f"*l{n - 1}"] * 9)) for n in range(1, 10)]
    return "{" + ", ".join([f"l0: &l0 {first}", *levels]) + "}"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (nested_aliases(), "more than 100,000 characters"),
        (nested_aliases("{a: 1}", "{{<<: [{}]}}"), "more than 100,000 characters"),
        (nested_aliases("[]"), "more than 100,000 characters"),
        (nested_aliases()[:-1] + ", *l9 : 1}", "more than 100,000 characters"),
        (f"{{a: &a {'x' * 10_000}, b: [{'*a, ' * 20}]}}", "more than 100,000 characters"),
        ("&a {a: *a}", "more than 32 deep"),
        ("[" * 40 + "]" * 40, "more than 32 deep"),
        ("[" * 600 + "]" * 600, "more than 32 deep"),
    ],
    ids=["lists", "merges", "empty", "key", "text", "circle", "deep", "deeper"],
)
def test_yaml_that_expands_past_the_limit_is_refused_in_a_recipe_and_on_the_command_line(value, message, capsys):
    with pytest.raises(UserError, match=message):
        load(f"chat_template_kwargs: {value}")
    with pytest.raises(SystemExit):
        main(["train", "quickstart", "--chat_template_kwargs", value])
    assert message in capsys.readouterr().err


def test_aliases_and_merges_within_the_limit_work():
    config = load("rewards: [&short {use: length, target: 5}]\neval_rewards: [*short, {<<: *short, target: 9}]")
    assert config.eval_rewards == [{"use": "length", "target": 5}, {"use": "length", "target": 9}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'system_prompt: "Put it in \boxed{}."', r"`system_prompt` has `\boxed` in double quotes"),
        (r'system_prompt: "Write \\\frac{1}{2}."', r"has `\frac`"),
        (r'system_prompt: "Use \text{cm} and 2 \times 3."', r"has `\text`"),
        (r'system_prompt: "Assume x \neq 0."', r"has `\neq`"),
        (r'system_prompt: "Use \sqrt{2}."', "unknown escape"),
        (r'rewards: [{use: format, pattern: "\bdone"}]', r"`pattern` has `\bdone`"),
        ("system_prompt: End with #### and the number.", "ends before `#### and the number.`"),
        ("system_prompt: End with\n  #### and the number.", "ends before `#### and the number.`"),
        ("system_prompt: #### comes last", "ends before `#### comes last`"),
        ("rewards:\n- use: judge.py:grade\n  rubric: See rule #2", "`rubric` ends before `#2`"),
        ("system_prompt: End with Answer: and the number.", "mapping values"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_text_that_yaml_would_change_is_refused_with_the_cause_and_the_fix(line, message, line_end):
    with pytest.raises(UserError, match=rf"(?s)recipe.yaml line \d.*{re.escape(message)}.*single quotes"):
        load(f"seed: 1\n{line}\nmax_steps: 2\n".replace("\n", line_end))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"'Put it in \boxed{}, after ####.'", r"Put it in \boxed{}, after ####."),
        (r"Put it in \boxed{}.", r"Put it in \boxed{}."),
        (r'"Put it in \\boxed{}.\nbe\tbrief\ntoo" #why', "Put it in \\boxed{}.\nbe\tbrief\ntoo"),
        ("|-\n  End with #### and \\boxed{}.", r"End with #### and \boxed{}."),
        ("Write C# code.  # a comment", "Write C# code."),
        ("Be brief.\n## Training", "Be brief."),
    ],
)
def test_text_that_yaml_keeps_passes_without_a_word(written, meant, caplog):
    assert load(f"seed: 1 #a comment\nsystem_prompt: {written}\n").system_prompt == meant
    assert not caplog.text


def test_what_may_be_a_comment_or_part_of_the_text_is_named(caplog):
    assert load("system_prompt: Use # for titles.").system_prompt == "Use"
    assert "ends before `# for titles.`" in caplog.text


def test_a_runs_own_settings_are_read_as_they_were_written():
    assert load(recipe.RUN_HEADER + r'system_prompt: "\boxed"').system_prompt == "\boxed"
