"""The README and the docs stay true to the code."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml

from rlhf_reinforce import Config, RewardConfig
from rlhf_reinforce.cli.parsing import _parser
from rlhf_reinforce.recipe import BUNDLED, load_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("reward_models/*.md")]
LANGUAGE_MODELS = r"HuggingFaceTB/SmolLM2-\d+M-Instruct|distilbert/distilgpt2"


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, model_dir):
    exec(re.sub(LANGUAGE_MODELS, model_dir, code), {"__name__": "example"})


@pytest.mark.parametrize("code", blocks("yaml"))
def test_yaml_examples_are_valid_settings(code):
    values = yaml.safe_load(code)
    kind = Config if values.keys() <= Config.model_fields.keys() else RewardConfig
    assert kind(**values).model_fields_set >= values.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    pattern = r"(?:rlhf-reinforce|-m rlhf_reinforce) ((?:train|train-reward|check|eval|export|report) [^`\n]*)"
    for command in re.findall(pattern, text.replace("\\\n", " ")):
        if "[" not in command:  # not a summary of the syntax
            assert _parser().parse_known_args(shlex.split(command, comments=True))[1] == []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("recipe", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_recipes_load(recipe):
    assert load_recipe(recipe.stem, Config).rewards


def test_the_settings_page_is_up_to_date():
    render = runpy.run_path(str(ROOT / "docs/make_settings.py"))["render"]
    assert (ROOT / "docs/settings.md").read_text("utf-8") == render(), "run python docs/make_settings.py"
