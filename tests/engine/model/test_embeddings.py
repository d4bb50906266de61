"""Added tokens and their embeddings are sampled, saved, resumed and exported with the adapter."""

import os
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_reinforce import Config, RewardConfig, RewardTrainer, Trainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.runs import export
from tests.support.classifiers import classifier
from tests.support.launching import ranks
from tests.support.tiny import VOCAB, tiny_model, tiny_tokenizer
from tests.support.toy_run import SETTINGS, lines, state, toy, write_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ADDED = ["<plan>", "<act>"]
ROWS = [{"question": f"<plan>{number}+1?"} for number in range(8)]
IDS = torch.tensor([[1, VOCAB, 9, VOCAB + 1, 17]])
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}

CASES = {
    "grown": {},
    "tied": {"tied": True},
    "padded": {"rows": 64},
    "shrunk": {"spare": 9},  # Qwen has more rows than tokens
    "spare rows": {"spare": 9, "rows": VOCAB + 9},
    "head with an adapter": {"lora": {"target_modules": ["q_proj", "lm_head"]}},
    "trained whole": {"lora": {"modules_to_save": ["embed_tokens", "lm_head"]}},
    "tied, trained in part": {"tied": True, "lora": {"modules_to_save": ["embed_tokens"]}},
    "trained rows": {"lora": {"trainable_token_indices": [VOCAB, VOCAB + 1]}},
    "tied, trained rows": {"tied": True, "lora": {"trainable_token_indices": [VOCAB, VOCAB + 1]}},
    "unfrozen by hand": {"lora": {}, "unfrozen": True},
    "all weights": {"lora_r": 0},
}


def save_base(tied=False, spare=0, **_):
    tiny_model(tie_word_embeddings=tied, vocab_size=VOCAB + spare).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")


def added_tokens(completion_ids, **_):
    return [sum(token in (VOCAB, VOCAB + 1) for token in ids) + len(ids) / 10 for ids in completion_ids]


def extended(seed, rows=VOCAB + 2, lora=None, unfrozen=False, tied=False, spare=0, **settings):
    """A trainer for a model whose new embeddings are as random as a user's script makes them."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(ADDED)
    torch.manual_seed(seed)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[VOCAB : VOCAB + 2].normal_(std=0.2)
    if lora is not None:
        model = get_peft_model(model, LoraConfig(**LORA | lora))
        if unfrozen:
            model.get_input_embeddings().weight.requires_grad_(True)
    return Trainer(model, ROWS, added_tokens, Config(**SETTINGS | settings), tokenizer=tokenizer)


def assert_same_function(model, trainer):
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(IDS).logits, trainer.model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_an_extended_model_is_resumed_loaded_and_exported_whole(name):
    case = CASES[name]
    save_base(**case)
    unbroken = extended(0, max_steps=2, output_dir="unbroken", **case)
    unbroken.train()
    assert any(token in Path("unbroken/samples.jsonl").read_text().partition('"completions"')[2] for token in ADDED)
    extended(0, max_steps=1, output_dir="run", **case).train()
    resumed = extended(1, max_steps=2, output_dir="run", **case)
    resumed.train(resume=True)
    assert lines("run") == lines("unbroken") and torch.equal(state(resumed), state(unbroken))

    merged, loading = AutoModelForCausalLM.from_pretrained(export("run", "merged"), output_loading_info=True)
    assert not any(loading.values()) and AutoTokenizer.from_pretrained("merged").encode("<act>") == [1, VOCAB + 1]
    assert_same_function(merged, unbroken)
    if name == "all weights":
        return
    base = AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(merged.config.vocab_size)
    assert_same_function(PeftModel.from_pretrained(base, "run/final"), unbroken)
    if name not in ("padded", "shrunk"):  # it sizes the embeddings by the tokenizer, and never cuts them
        assert_same_function(AutoPeftModelForCausalLM.from_pretrained("run/final"), unbroken)

    further = toy("base", added_tokens, ROWS, adapter="run", max_steps=1, output_dir="further")
    assert_same_function(further.model, unbroken)
    further.train()
    assert_same_function(AutoModelForCausalLM.from_pretrained(export("further", "again")), further)


@pytest.mark.parametrize("name", ["grown", "shrunk"])
def test_the_commands_take_such_an_adapter_and_print_code_that_loads_it(capsys, name):
    save_base(**CASES[name])
    extended(0, max_steps=1, output_dir="first").train()
    recipe = write_recipe("task", "../base", adapter="../first", output_dir="run")
    main(["eval", recipe])
    main(["train", recipe, "--max_steps", "1"])
    main(["train", recipe, "--max_steps", "2", "--resume"])
    code = capsys.readouterr().out.rpartition("Load the result with:")[2]
    exec("\n".join(line.strip() for line in code.splitlines()), names := {})
    assert_same_function(names["model"], toy("base", adapter="run"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_embeddings_that_are_the_bases_own_are_not_saved(model_dir, dtype):
    toy(AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype)).save_model("adapter")
    assert all("lora_" in name for name in load_file("adapter/adapter_model.safetensors"))


def test_a_resume_without_the_added_tokens_is_refused():
    save_base(spare=9)
    extended(0, rows=VOCAB + 9, max_steps=1, output_dir="run").train()
    with pytest.raises(UserError, match="other tokens or embeddings.*pass both"):
        toy("base", added_tokens, ROWS, output_dir="run").train(resume=True)


def test_added_tokens_without_embeddings_are_refused_unless_they_pad_or_came_with_the_base():
    def start(tokenizer):
        return Trainer("base", [{"question": "1?"}], added_tokens, Config(**SETTINGS), tokenizer=tokenizer)

    save_base()
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    start(tokenizer)
    tokenizer.add_tokens(ADDED)
    with pytest.raises(UserError, match="'<act>'.*resize_token_embeddings"):
        start(tokenizer)
    tokenizer.save_pretrained("base")
    start(tokenizer)


def test_another_weight_that_was_unfrozen_by_hand_is_refused(model_dir):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(**LORA))
    model.get_base_model().model.norm.weight.requires_grad_(True)
    with pytest.raises(UserError, match="norm.weight` would be trained, but not saved"):
        toy(model)


def test_an_adapter_with_a_name_of_its_own_is_saved_where_it_is_looked_for(model_dir):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(**LORA), adapter_name="mine")
    trainer = toy(model, max_steps=1, output_dir="run")
    trainer.train()
    ids = torch.tensor([[1, 9, 17]])
    for loaded in (
        AutoPeftModelForCausalLM.from_pretrained("run/final"),
        AutoModelForCausalLM.from_pretrained(export("run", "merged")),
    ):
        torch.testing.assert_close(loaded(ids).logits, trainer.model(ids).logits, atol=1e-4, rtol=0)
    assert not Path("merged/mine").exists()


def test_a_reward_model_with_added_tokens_resumes():
    def start(seed, **settings):
        model, tokenizer = type(classifier()).from_pretrained("base"), tiny_tokenizer()
        tokenizer.add_tokens(ADDED)
        torch.manual_seed(seed)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        pairs = [row | {"chosen": "<act>", "rejected": "o"} for row in ROWS]
        return RewardTrainer(model, pairs, RewardConfig(eval_size=None, **settings), tokenizer=tokenizer)

    classifier().save_pretrained("base")
    start(0, max_steps=2, output_dir="unbroken").train()
    start(0, max_steps=1, output_dir="run").train()
    start(1, max_steps=2, output_dir="run").train(resume=True)
    assert lines("run") == lines("unbroken")


def train_in_two_legs():
    rank = int(os.environ["RANK"])
    extended(rank, max_steps=1, output_dir="run").train()
    trainer = extended(rank + 2, max_steps=2, output_dir="run")
    trainer.train(resume=True)
    return trainer.model.get_input_embeddings().weight.detach()


def test_all_processes_get_the_first_ones_new_embeddings():
    save_base()
    expected = extended(0, max_steps=2, output_dir="alone")
    expected.train()
    with ranks(2, train_in_two_legs) as jobs:
        assert all(torch.equal(job.result(), expected.model.get_input_embeddings().weight) for job in jobs)
    assert [line["reward"] for line in lines("run")] == [line["reward"] for line in lines("alone")]
