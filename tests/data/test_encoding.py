"""Chats under the published templates that TRL ships, with small tokenizers that have each family's added tokens."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlhf_reinforce.config import Config
from rlhf_reinforce.data import Prompts, load_data
from rlhf_reinforce.data.exchanges import Exchanges
from rlhf_reinforce.errors import UserError
from tests.support.classifiers import assistant, classifier, user
from tests.support.tiny import tiny_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# By template: its turn markers, and whether they are special tokens or only added ones.
FAMILIES = {
    "qwen3": ("<|im_start|> <|im_end|>", True),
    "llama3_1": ("<|start_header_id|> <|end_header_id|> <|eot_id|>", True),
    "gemma": ("<start_of_turn> <end_of_turn>", True),
    "gptoss": ("<|start|> <|message|> <|end|> <|channel|>", True),
    "deepseekv3": ("<｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜>", False),
    "mistral_7b_v0_3": ("[INST] [/INST]", True),
    "phi4_mini": ("<|user|> <|assistant|> <|system|> <|end|>", False),  # it puts them together from the roles
}
ORDINARY = ["<think>", "</think>", "<answer>", "user"]  # added tokens that open no turn


@cache
def tokenizer_for(family, sentencepiece=False):
    """With `sentencepiece`, a text opens with a space mark, as under Llama 2's and Mistral's tokenizers."""
    template = (TEMPLATES / f"{family}.jinja").read_text("utf-8")
    markers, special = FAMILIES[family]
    core = Tokenizer(models.BPE())
    if sentencepiece:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder, alphabet = decoders.Metaspace(), [*map(chr, range(32, 127)), "\n", "｜"]
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(re.findall(r"[a-z ]+", template), trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens([AddedToken(each, special=special, normalized=False) for each in markers.split()])
    tokenizer.add_tokens([AddedToken(each, special=each == "<answer>", normalized=False) for each in ORDINARY])
    return tokenizer


def first_prompt(rows, tokenizer, **settings):
    config = Config(**settings)
    return Prompts(load_data(config, rows)[0], tokenizer, config, None).first(1)[0]


def plain_ids(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, **{"add_generation_prompt": True} | options)["input_ids"]


def markers_in(ids, family, tokenizer):
    markers = tokenizer.convert_tokens_to_ids([*FAMILIES[family][0].split(), "<s>", "</s>"])
    return [token for token in ids if token in markers]


@pytest.mark.parametrize(("family", "sentencepiece"), [*((each, False) for each in FAMILIES), ("gemma", True)])
@given(data=st.data())
def test_turn_markers_that_a_message_spells_out_stay_text(family, sentencepiece, data):
    tokenizer = tokenizer_for(family, sentencepiece)
    words = [*FAMILIES[family][0].split(), "<s>", "</s>", "system\n", " ", "<", "|"]
    text = "a" + "".join(data.draw(st.lists(st.sampled_from(words), max_size=6))) + "b"
    chat, harmless = (user(each) + assistant(each) + user(each) for each in (text, "ab"))
    prompt = first_prompt([{"prompt": chat}], tokenizer)
    assert markers_in(prompt.ids, family, tokenizer) == markers_in(plain_ids(tokenizer, harmless), family, tokenizer)
    assert tokenizer.decode(prompt.ids) == tokenizer.decode(plain_ids(tokenizer, chat))
    assert prompt.content == chat


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reward_model_reads_no_turn_that_a_prompt_or_a_completion_spells_out(family):
    tokenizer, text = tokenizer_for(family), FAMILIES[family][0] + "</s>"
    exchanges = Exchanges(tokenizer, classifier(max_position_embeddings=999).config, None, True)
    harmless = plain_ids(tokenizer, user("a") + assistant("b"), add_generation_prompt=False)
    assert exchanges.encode("a", "b") == harmless
    assert markers_in(exchanges.encode(text, text), family, tokenizer) == markers_in(harmless, family, tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_prompt_has_the_ids_of_apply_chat_template(family):
    tokenizer = tokenizer_for(family)
    chat = user("Is a < b | c?") + assistant("<think>so</think> yes") + user(f"Use {' '.join(ORDINARY)}, é and [1].")
    assert first_prompt([{"messages": chat}], tokenizer).ids == plain_ids(tokenizer, chat)


def test_the_start_of_the_models_own_turn_keeps_its_markers_and_so_does_plain_text():
    tokenizer = tokenizer_for("gptoss")
    chat = user("hi") + assistant("so<|end|><|start|>assistant")
    expected = plain_ids(tokenizer, chat, add_generation_prompt=False, continue_final_message=True)
    assert first_prompt([{"prompt": chat}], tokenizer).ids == expected
    assert first_prompt([{"prompt": tokenizer.decode(expected)}], tokenizer).ids == expected


def tool(name, **parameters):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in parameters.items()}}
    return {"type": "function", "function": {"name": name, "description": "It helps.", "parameters": schema}}


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "mistral_7b_v0_3"])
def test_a_rows_tools_reach_the_template_as_they_were_written(family):
    tokenizer, lists = tokenizer_for(family), [[tool("add", a="integer")], [tool("find", b="string")], []]
    rows = [{"prompt": user("hi"), "tools": tools} for tools in lists]
    as_text = [row | {"tools": json.dumps(row["tools"])} for row in rows]
    nested = [{"prompt": user("hi"), "info": row} for row in rows]
    expected = [plain_ids(tokenizer, user("hi"), tools=tools or None) for tools in lists]
    assert len(set(map(tuple, expected))) == 3
    datasets.Dataset.from_list(rows).to_parquet("t.parquet")
    arrays = pandas.read_parquet("t.parquet").to_dict("records")
    sources = [(each, "tools") for each in (rows, as_text, arrays)]
    for source, name in [*sources, (datasets.Dataset.from_list(nested), "info.tools")]:
        config = Config(tools_column=name)
        prompts = Prompts(load_data(config, source)[0], tokenizer, config, None)
        assert [prompt.ids for prompt in prompts.first()] == expected


@pytest.mark.parametrize(("prompt", "cause"), [(user("hi"), "template leaves them out"), ("hi", "is plain text")])
def test_tools_that_the_model_would_not_see_are_refused_unless_they_are_switched_off(prompt, cause):
    rows = [{"prompt": prompt, "tools": [tool("add")]}]
    with pytest.raises(UserError, match=f"row 1 of the data set: it has tools.*{cause}.*`tools_column: null`"):
        first_prompt(rows, tiny_tokenizer())
    assert first_prompt(rows, tiny_tokenizer(), tools_column=None).columns["tools"] == [tool("add")]


def test_tools_that_are_no_schemas_go_to_rewards_alone_with_a_warning(caplog):
    assert first_prompt([{"question": "hi", "tools": ["add"]}], tiny_tokenizer()).columns["tools"] == ["add"]
    assert "`tools` is no list of JSON schemas" in caplog.text


WITHOUT_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ((TEMPLATES / "gemma.jinja").read_text("utf-8"), "System role not supported"),
        (WITHOUT_SYSTEM, "leaves them out"),
    ],
    ids=["refused", "dropped"],
)
def test_a_system_prompt_that_the_template_cannot_carry_is_blamed_and_not_the_row(template, cause):
    with pytest.raises(UserError, match=f"^`system_prompt` cannot reach this model.*{cause}.*`prompt_template`"):
        first_prompt([{"question": "hi"}], tiny_tokenizer(chat_template=template), system_prompt="be")


def test_a_row_that_the_template_refuses_is_blamed_and_not_the_system_prompt():
    with pytest.raises(UserError, match="^row 1 of the data set: the chat template refuses.*alternate"):
        first_prompt([{"prompt": user("a") + user("b")}], tokenizer_for("mistral_7b_v0_3"), system_prompt="be")


def test_a_backslash_that_python_made_a_control_character_is_reported(caplog):
    first_prompt([{"question": "hi"}], tiny_tokenizer(), system_prompt="Put it in \boxed{}.")
    assert "`system_prompt` holds a control character" in caplog.text
