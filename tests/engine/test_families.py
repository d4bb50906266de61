"""Sampling and the update are right on many architectures, each on the path that it should take."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlhf_reinforce.errors import UserError
from tests.support.families import FAST, MODELS
from tests.support.reference import forward
from tests.support.tiny import tiny_model
from tests.support.updates import check_update, make_reference, make_trainer, path_of, per_token, stored_in


def check_step(trainer, path):
    assert path_of(trainer).partition(",")[0] == path, path_of(trainer)
    metrics, groups = check_update(trainer, make_reference(trainer))
    assert metrics["sampler_gap"] < 1e-5
    return groups


@pytest.mark.parametrize(("algorithm", "tokens"), [("reinforce", None), ("rloo", 1), ("grpo", 70)])
@pytest.mark.parametrize("kind", MODELS)
def test_one_step_matches_the_reference(kind, algorithm, tokens):
    trainer = make_trainer(
        tiny_model(kind, **MODELS[kind]),
        algorithm=algorithm,
        micro_batch_tokens=tokens,
        max_completion_length=30 if tokens is None else 6,
        learning_rate=0.5,
    )
    check_step(trainer, "fast" if kind in FAST else "general")


@pytest.mark.parametrize("lora_r", [0, 16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "cohere", "granite", "mixtral", "bloom", "lfm2"])
def test_critic_kl_entropy_and_checkpointing_match_the_reference(kind, lora_r):
    settings = {"algorithm": "actor_critic", "beta": 0.2, "entropy_coef": 0.5, "gradient_checkpointing": True}
    trainer = make_trainer(tiny_model(kind, **MODELS[kind]), [per_token], lora_r=lora_r, learning_rate=0.5, **settings)
    check_step(trainer, "fast" if kind in FAST else "general")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", MODELS)
def test_bfloat16_takes_the_same_path_and_stays_near(kind, stored):
    trainer = make_trainer(stored_in(stored, tiny_model(kind, **MODELS[kind])), dtype="bfloat16")
    metrics = trainer.step().metrics
    assert path_of(trainer).partition(",")[0] == ("fast" if kind in FAST else "general")
    assert metrics["sampler_gap"] < 0.1
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("lora_r", [0, 16])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_llama_family_is_sampled_without_its_own_mlp_and_matches_the_reference(kind, lora_r, monkeypatch):
    model = tiny_model(kind, **MODELS[kind], attention_bias=True, mlp_bias=True, rms_norm_eps=0.01)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide them
            weight.data += 0.3 * torch.randn_like(weight)
    trainer = make_trainer(model, lora_r=lora_r, learning_rate=0.5, max_completion_length=20)
    check_step(trainer, "fast")
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", None)
    assert len(trainer.evaluate().groups) > 1


@pytest.mark.parametrize("change", ["hook", "backward hook", "forward", "activation", "dora"])
def test_a_llama_that_is_not_stock_runs_its_own_modules(change):
    model = tiny_model(hidden_act="gelu" if change == "activation" else "silu")
    mlp = model.model.layers[1].mlp
    if change == "hook":
        mlp.register_forward_hook(lambda _, args, out: 2 * out)
    elif change == "backward hook":
        mlp.register_full_backward_hook(lambda _, of_inputs, __: (2 * of_inputs[0],))
    elif change == "forward":
        mlp.act_fn.forward = torch.tanh
    elif change == "dora":
        model = get_peft_model(model, LoraConfig(target_modules=["up_proj"], use_dora=True))
    check_step(make_trainer(model), "fast")


def test_logits_far_beyond_the_cap_match_the_models_own():
    model = tiny_model("gemma2", final_logit_softcapping=3.0, tie_word_embeddings=False)
    model.lm_head.weight.data *= 20
    assert model.lm_head(model.model(torch.tensor([[1, 5, 9]])).last_hidden_state).abs().max() > 30
    check_step(make_trainer(model, entropy_coef=0.1), "fast")


def test_the_attention_cap_holds_in_a_model_loaded_by_name(tmp_path):
    """transformers loads it with SDPA, which drops the cap."""
    model = tiny_model("gemma2", **MODELS["gemma2"])
    model.save_pretrained(tmp_path)
    trainer = make_trainer(str(tmp_path), nudged=False)
    assert path_of(trainer) == "fast"
    for group in trainer.step().groups:
        expected = forward(model, group.prompt.ids, group.completions[0].ids, 0.7)[0]
        assert group.completions[0].logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "phi3"])
def test_long_prompts_and_completions_cross_pages_and_blocks(kind):
    text = "".join(f"{n * n % 97} " for n in range(100))
    prompts = [text[:127], text[:200], text[:70] + "else", text[:63]]  # with BOS, two end on a page's last token
    model = tiny_model(kind, **MODELS[kind], max_position_embeddings=512, vocab_size=150)
    trainer = make_trainer(
        model, prompts=prompts, prompts_per_step=4, max_completion_length=140, stop_tokens=[], temperature=1.5
    )
    lengths = [len(c.ids) for group in check_step(trainer, "fast") for c in group.completions]
    assert min(lengths) < 64 and max(lengths) > 128


def test_a_prompt_of_thousands_of_tokens_matches_the_reference():
    prompt = "".join(f"{n * n % 997} " for n in range(600))
    model = tiny_model(max_position_embeddings=4096, num_attention_heads=2, num_key_value_heads=1)
    trainer = make_trainer(model, prompts=[prompt], prompts_per_step=1, num_generations=2, max_completion_length=4)
    assert len(check_step(trainer, "fast")[0].prompt.ids) > 2048


@pytest.mark.parametrize("length", [1, 2, 8])
@pytest.mark.parametrize(("kind", "path"), [("gpt2", "fast"), ("bloom", "general")])
def test_prompts_may_repeat_or_begin_each_other_and_completions_be_one_token(kind, path, length):
    prompts = ["one", "one two", "one two", "one two three", "<bos><bos>", "o"]
    check_step(make_trainer(tiny_model(kind), prompts=prompts, prompts_per_step=6, max_completion_length=length), path)


def test_a_long_prompt_does_not_change_the_rotary_positions_of_short_ones():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=24, rope_parameters=rope)
    groups = check_step(make_trainer(model), "fast")
    assert max(len(group.prompt.ids) for group in groups) == 24 - 10


def test_a_model_that_ignores_position_ids_is_caught():
    model = tiny_model("gpt2")
    model.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    trainer = make_trainer(model)
    assert "differed from the model's plain pass" in path_of(trainer)
    check_step(trainer, "general")


def test_a_model_that_mixes_tokens_outside_attention_is_caught():
    model = tiny_model()
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: out + 0.01 * out.cumsum(1))
    trainer = make_trainer(model)
    assert "differed from the model's plain pass" in path_of(trainer)
    check_step(trainer, "general")


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_still_right():
    def bend(_, args, output):
        output.logits = output.logits + output.logits.sin()

    model = tiny_model()
    model.register_forward_hook(bend)
    check_step(make_trainer(model, entropy_coef=0.1), "fast")


def test_a_model_that_sees_later_tokens_is_refused():
    model = tiny_model()
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: out + out.mean(1, keepdim=True))
    with pytest.raises(UserError, match="cannot be trained as a causal language model"):
        make_trainer(model)
