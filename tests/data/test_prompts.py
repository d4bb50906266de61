from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rlhf_reinforce.config import Config
from rlhf_reinforce.data import Prompts, load_data, load_tokenizer, stop_ids
from rlhf_reinforce.errors import UserError
from tests.support.tiny import BOS, EOS, VOCAB, tiny_model, tiny_tokenizer

CHAT, BASE = tiny_tokenizer(), tiny_tokenizer(chat_template=None)
USER = {"role": "user", "content": "hi"}
SYSTEM = {"role": "system", "content": "be"}
NUMBERED = [{"prompt": "a" * (1 + i % 5), "n": i} for i in range(10)]


def prompts(rows, tokenizer=CHAT, max_length=None, **settings):
    config = Config(**settings)
    return Prompts(load_data(config, rows)[0], tokenizer, config, max_length)


def numbers(drawn):
    return [prompt.columns["n"] for prompt in drawn]


@pytest.mark.parametrize(
    ("row", "tokenizer", "settings", "content", "text"),
    [
        ({"prompt": "hi"}, CHAT, {}, "hi", "<bos>hi"),
        ({"prompt": "<bos>hi"}, BASE, {}, "<bos>hi", "<bos>hi"),
        ({"prompt": [USER]}, CHAT, {}, [USER], "<bos><turn>u:hi<eos><turn>a:"),
        ({"question": "hi"}, CHAT, {}, [USER], "<bos><turn>u:hi<eos><turn>a:"),
        ({"task": "hi"}, CHAT, {"prompt_column": "task"}, [USER], "<bos><turn>u:hi<eos><turn>a:"),
        ({"question": "hi"}, BASE, {}, "hi", "<bos>hi"),
        ({"question": "hi"}, CHAT, {"use_chat_template": False}, "hi", "<bos>hi"),
        ({"prompt": "hi"}, CHAT, {"use_chat_template": True}, [USER], "<bos><turn>u:hi<eos><turn>a:"),
        (
            {"prompt": "hi"},
            CHAT,
            {"system_prompt": "be"},
            [SYSTEM, USER],
            "<bos><turn>s:be<eos><turn>u:hi<eos><turn>a:",
        ),
        ({"prompt": [SYSTEM]}, CHAT, {"system_prompt": "other"}, [SYSTEM], "<bos><turn>s:be<eos><turn>a:"),
        ({"prompt": "hi"}, BASE, {"system_prompt": "be"}, "be\n\nhi", "<bos>be\n\nhi"),
    ],
)
def test_a_prompt_takes_its_documented_form_with_exactly_one_bos(row, tokenizer, settings, content, text):
    data = prompts([row], tokenizer, **settings)
    (prompt,) = data.first(None)
    assert (prompt.content, tokenizer.decode(prompt.ids)) == (content, text)
    assert prompt.ids.count(BOS) == 1
    assert data.draw(0, 1) == ([prompt], 1)


def test_plain_text_gets_its_default_encoding_and_a_chat_model_is_mentioned_once(caplog):
    prompts(NUMBERED, BASE)
    assert not caplog.text
    tokenizer = tiny_tokenizer()
    for _ in ("training", "evaluation"):
        assert prompts(NUMBERED, tokenizer).first(1)[0].ids == tokenizer("a").input_ids
    assert caplog.text.count("use_chat_template") == 1


def test_a_last_assistant_message_is_continued():
    (prompt,) = prompts([{"prompt": [USER, {"role": "assistant", "content": "so"}]}]).first(None)
    assert CHAT.decode(prompt.ids) == "<bos><turn>u:hi<eos><turn>a:so"


def test_content_in_parts_reaches_the_template_as_text():
    parts = [{"role": "user", "content": [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]}]
    assert prompts([{"prompt": parts}]).first(1)[0].ids == prompts([{"prompt": [USER]}]).first(1)[0].ids


def test_keys_that_arrow_fills_in_do_not_reach_the_template():
    data = datasets.Dataset.from_list([{"prompt": [USER]}, {"prompt": [USER | {"name": "x"}]}])
    assert prompts(data).first(1)[0].content == [USER]


def test_template_arguments_reach_the_template_and_an_unread_one_is_reported(caplog):
    template = "{{ messages[0].content }}{% if enable_thinking %}?{% endif %}"
    config = Config(chat_template=template, chat_template_kwargs={"enable_thinking": True, "efort": 1})
    data = Prompts(load_data(config, [{"question": "hi"}])[0], load_tokenizer(config, BASE), config, None)
    assert BASE.decode(data.first(1)[0].ids) == "hi?"
    assert "`efort`" in caplog.text and "enable_thinking" not in caplog.text


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('no users') }}", "no users"), ("{{ '' }}", "no tokens")],
)
def test_a_chat_that_cannot_be_encoded_is_refused_at_the_start(template, message):
    with pytest.raises(UserError, match=f"row 1 of the data set.*{message}"):
        prompts([{"prompt": [USER]}], tiny_tokenizer(chat_template=template))


def test_each_prompt_carries_its_own_rows_columns_in_training_and_evaluation():
    data = prompts([{"question": f"q{i}", "gold": i, "tags": [i]} for i in range(6)], BASE, answer_column="gold")
    for prompt in data.draw(0, 6)[0] + data.first(None):
        i = int(prompt.content[1:])
        assert prompt.columns == {"question": f"q{i}", "gold": i, "answer": i, "tags": [i]}


def test_each_epoch_is_a_new_shuffle_without_replacement():
    drawn, position = prompts(NUMBERED, BASE).draw(0, 20)
    first, second = numbers(drawn[:10]), numbers(drawn[10:])
    assert sorted(first) == sorted(second) == list(range(10)) != first != second
    assert position == 20
    assert numbers(prompts(NUMBERED, BASE, seed=1).draw(0, 10)[0]) != first


def test_without_shuffling_every_epoch_has_the_given_order_less_the_dropped_rows():
    assert numbers(prompts(NUMBERED, BASE, 4, shuffle_dataset=False).draw(1, 8)[0]) == [1, 2, 5, 6, 7, 0, 1, 2]


@given(st.lists(st.integers(0, 12), max_size=5))
def test_drawing_in_pieces_from_fresh_objects_equals_one_draw(counts):
    pieces, position = [], 0
    for count in counts:
        drawn, position = prompts(NUMBERED, BASE, 4).draw(position, count)
        pieces += drawn
    assert (pieces, position) == prompts(NUMBERED, BASE, 4).draw(0, sum(counts))


def test_long_prompts_are_dropped_with_a_count_and_the_rest_are_unchanged(caplog):
    rows = [{"question": row["prompt"], "n": row["n"]} for row in NUMBERED]
    whole = prompts(rows).first(None)
    limited = prompts(rows, max_length=len(whole[2].ids))
    assert limited.first(None) == [prompt for prompt in whole if prompt.columns["n"] % 5 <= 2]
    assert numbers(limited.first(4)) == [0, 1, 2, 5]
    assert sorted(numbers(limited.draw(0, 6)[0])) == [0, 1, 2, 5, 6, 7]
    assert caplog.text.count("Dropped 4 of the 10 prompts") == 1


def test_the_count_of_a_large_set_is_complete_after_an_epoch(caplog):
    prompts(NUMBERED * 100, BASE, 4).draw(0, 601)
    assert "Dropped 400 of the 1,000 prompts" in caplog.messages[-1]


def test_it_is_an_error_only_if_no_prompt_fits():
    rows = [{"prompt": "long"}] * 999
    with pytest.raises(UserError, match="No prompt .* fits in 3 tokens.* has 5"):
        prompts(rows, BASE, 3)
    assert prompts([*rows, {"prompt": "a"}], BASE, 3).draw(0, 1)[0][0].content == "a"


def test_the_work_at_the_start_does_not_grow_with_the_data(monkeypatch):
    def encodings(count):
        calls = []
        monkeypatch.setattr(type(BASE), "encode", lambda *_, **__: calls.append(1) or [BOS])
        prompts(NUMBERED * count, BASE).draw(0, 8)
        return len(calls)

    assert encodings(5000) == encodings(50)


def test_the_fingerprint_notices_one_changed_row_and_not_the_format():
    rows = [{"prompt": f"p{i}", "answer": str(i), "level": 1} for i in range(1000)]
    changes = [rows[:-1], rows[::-1], [row | {"level": 2} for row in rows]]
    changes += [[*rows[:777], rows[777] | {column: "x"}, *rows[778:]] for column in ("prompt", "answer")]
    original = prompts(rows, BASE).fingerprint()
    assert prompts(datasets.Dataset.from_list(rows), BASE).fingerprint() == original
    assert original not in [prompts(changed, BASE).fingerprint() for changed in changes]


def test_a_custom_template_is_saved_with_the_tokenizer_and_leaves_the_callers_alone():
    template = "{{ messages[0].content }}\n="
    Path("t.jinja").write_bytes(("\ufeff" + template.replace("\n", "\r\n")).encode())
    load_tokenizer(Config(chat_template="t.jinja"), BASE).save_pretrained("saved")
    assert AutoTokenizer.from_pretrained("saved").chat_template == template
    assert BASE.chat_template is None


def test_an_adapters_own_tokenizer_wins(model_dir):
    Path("bare").mkdir()
    tiny_tokenizer(chat_template="{{ 1 }}").save_pretrained("adapter")
    assert load_tokenizer(Config(model=model_dir, adapter="adapter")).chat_template == "{{ 1 }}"
    assert load_tokenizer(Config(model=model_dir, adapter="bare")).chat_template == CHAT.chat_template


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set `model`"),
        ({"model": "./no/such/model"}, "Cannot load the tokenizer of `./no/such/model`"),
        ({"chat_template": "absent.jinja"}, "neither a Jinja template nor a file"),
    ],
)
def test_a_tokenizer_that_cannot_be_made_is_a_short_error(settings, message):
    with pytest.raises(UserError, match=message) as error:
        load_tokenizer(Config(**settings))
    assert str(error.value).count("\n") <= 1


def test_a_template_with_bad_syntax_is_refused():
    with pytest.raises(UserError, match="not valid Jinja, at its line 2"):
        load_tokenizer(Config(chat_template="{{ 1 }}\n{% fi %}"), BASE)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2"])
def test_a_model_folder_without_a_tokenizer_is_refused(kind):
    tiny_model(kind).config.save_pretrained("model")
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(Config(model="model"))


def test_stop_tokens_are_text_or_ids_beside_eos():
    ids = stop_ids(Config(stop_tokens=["<turn>", "\n", 5, "<eos>"]), CHAT)
    assert ids == [EOS, *CHAT.convert_tokens_to_ids(["<turn>", "\n"]), 5]


@pytest.mark.parametrize("token", ["ab", "", "€", -1, VOCAB])
def test_a_stop_token_that_is_not_one_token_is_refused(token):
    with pytest.raises(UserError, match="stop_tokens"):
        stop_ids(Config(stop_tokens=[token]), CHAT)
