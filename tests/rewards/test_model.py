import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce import Config, Trainer, UserError
from rlhf_reinforce.data.exchanges import Exchanges
from rlhf_reinforce.rewards.model import RewardModel
from tests.support.classifiers import assistant, classifier, directly, user
from tests.support.tiny import BOS, CHARACTERS, EOS, tiny_tokenizer

OWN_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}={{ m.content }}{{ eos_token }}{% endfor %}"
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3, "pad_token_id": 2}


@pytest.mark.parametrize(
    ("kind", "changes", "packed"),
    [
        ("llama", {}, True),
        ("llama", {"pad_token_id": None}, True),
        ("gpt2", {"head_dim": ...}, True),
        ("mistral", {"sliding_window": 8}, True),
        ("gemma2", {"attn_logit_softcapping": 2.0, "sliding_window": 8}, True),
        ("bloom", {"pad_token_id": None, "head_dim": ...}, False),
        ("bert", {}, False),
        ("roberta", {"pad_token_id": 2}, False),
        ("bart", BART, False),
    ],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_batch_scores_as_each_chat_does_alone_when_pad_is_eos(kind, changes, packed, side):
    model, tokenizer = classifier(kind, **changes), tiny_tokenizer()
    tokenizer.padding_side = side
    long = user("hello") + assistant("hi") + user("what is 2 + 2?")
    prompts = [long, long, user("why"), long, user("why"), long]
    replies = [assistant(text) for text in ("it is 4", "5", "", "it is 4", "a much longer reply " * 5, "it is")]
    reward = RewardModel(model, tokenizer=tokenizer, micro_batch_tokens=120 if side == "left" else None)
    scores = reward(prompts, replies)
    expected = [float(directly(model, tokenizer, p + r)) for p, r in zip(prompts, replies, strict=True)]
    assert scores == pytest.approx(expected, abs=1e-4)
    assert abs(scores[0] - scores[1]) > 1e-3
    assert reward._classifier.packs == packed
    assert model.config.pad_token_id == changes.get("pad_token_id", EOS)


def test_a_run_scores_with_the_reward_models_own_vocabulary_and_template(model_dir, tmp_path):
    model, tokenizer = classifier(seed=1), tiny_tokenizer(CHARACTERS[::-1], OWN_TEMPLATE)
    model.save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    config = Config(prompts_per_step=1, num_generations=4, max_completion_length=6)
    step = Trainer(model_dir, [{"prompt": user("say")}], [{"use": "model", "model": "judge"}], config).step()
    scores = step.groups[0].scores
    expected = [float(directly(model, tokenizer, user("say") + assistant(score.text))) for score in scores]
    assert [score.parts["judge"] for score in scores] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("prompt", ["abc", "<bos>abc", user("abc")])
def test_the_ids_start_with_exactly_one_bos(prompt):
    ids = Exchanges(tiny_tokenizer(), classifier().config, None, None).encode(prompt, "d")
    assert ids[0] == BOS and ids.count(BOS) == 1


def test_a_model_with_no_template_reads_the_turns_as_paragraphs():
    model, tokenizer = classifier("bert"), tiny_tokenizer(chat_template=None)
    scores = RewardModel(model, tokenizer=tokenizer)([user("ab"), "ab"], [assistant("cd"), "cd"])
    assert scores == pytest.approx([float(directly(model, tokenizer, t)) for t in ("ab\n\ncd", "abcd")], abs=1e-4)
    alone = RewardModel(model, tokenizer=tokenizer, with_prompt=False)([user("ab")], [assistant("cd")])
    assert alone == pytest.approx([float(directly(model, tokenizer, "cd"))], abs=1e-4)


def test_label_and_output_choose_the_value():
    model, tokenizer = classifier("bert", num_labels=2, id2label={0: "BAD", 1: "GOOD"}), tiny_tokenizer()
    logits = directly(model, tokenizer, "ab")

    def score(**options):
        return RewardModel(model, tokenizer=tokenizer, **options)(["a"], ["b"])[0]

    assert score(label="GOOD") == score(label="good") == pytest.approx(float(logits.softmax(0)[1]), abs=1e-5)
    assert score(label=0, output="logit") == pytest.approx(float(logits[0]), abs=1e-5)
    assert [score(label=i, output="verdict") for i in (0, 1)] == (logits == logits.max()).tolist()
    model.config.problem_type = "multi_label_classification"
    assert score(label="GOOD") == pytest.approx(float(logits.sigmoid()[1]), abs=1e-5)
    for options, message in [
        ({}, "several outputs. Set `label` to one of BAD, GOOD"),
        ({"label": "GOD"}, "Did you mean `GOOD`"),
        ({"label": 0, "output": "odds"}, "`output` is 'odds'"),
        ({"label": 0, "max_length": 300}, "holds only 256 tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            score(**options)


def test_a_language_model_is_refused_rather_than_given_a_random_head(model_dir):
    with pytest.raises(UserError, match="not a sequence classifier"):
        RewardModel(model_dir)


TOKENIZER, CONFIG = tiny_tokenizer(), classifier().config
words = st.text("ab :", max_size=40)


@given(words, words, st.integers(9, 60), st.booleans())
def test_truncation_takes_the_prompts_start_then_the_replys_end_and_never_the_template(prompt, reply, limit, chat):
    form = "<bos><turn>u:{}<eos><turn>a:{}<eos>" if chat else "<bos>{}{}"
    room = limit - (9 if chat else 1)
    ids = Exchanges(TOKENIZER, CONFIG, limit, False).encode(user(prompt) if chat else prompt, reply)
    kept = max(0, min(len(prompt), room - len(reply)))
    assert TOKENIZER.decode(ids) == form.format(prompt[len(prompt) - kept :], reply[:room])


def test_a_long_chat_loses_its_oldest_exchange_and_keeps_its_system_message():
    chat = [{"role": "system", "content": "s"}, *user("old"), *assistant("older"), *user("new")]
    ids = Exchanges(TOKENIZER, CONFIG, 24, None).encode(chat, assistant("ok"))
    assert TOKENIZER.decode(ids) == "<bos><turn>s:s<eos><turn>u:new<eos><turn>a:ok<eos>"


def test_a_completion_longer_than_the_model_holds_is_scored_with_one_warning(caplog):
    model = classifier("gpt2", head_dim=...)
    reward = RewardModel(model, tokenizer=TOKENIZER, use_chat_template=False)
    scores = [reward(["ab"], ["c" * length])[0] for length in (5000, 300)]
    assert scores == pytest.approx([float(directly(model, TOKENIZER, "c" * 255))] * 2, abs=1e-4)
    assert caplog.text.count("reads only 256 tokens") == 1
