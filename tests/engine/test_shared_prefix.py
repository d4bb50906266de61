"""A prefix that several passes share is computed once, and the gradient stays as it was."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.families import FAST
from tests.support.tiny import tiny_model
from tests.support.updates import check_rounded_update, check_update, make_reference, make_trainer, stored_in

OPENING = "a long opening that all of them have. " * 2
LONG = [f"{OPENING}{ending}" for ending in ("2+2=", "what is the sum of 17 and 25? " * 2, "what is a cat")]


def check_step_and_count_tokens(trainer, check=lambda trainer: check_update(trainer, make_reference(trainer))):
    """Checks a step. Returns its metrics, and the share of its sequences' tokens that it ran with gradients."""
    counts, embedding = [], trainer.model.get_input_embeddings()

    def count(module, args, _):
        counts.append(args[0].numel() * (module is embedding and torch.is_grad_enabled()))

    with embedding.register_forward_hook(count):
        metrics, groups = check(trainer)
    whole = sum(len(group.prompt.ids) + len(c.ids) for group in groups for c in group.completions)
    return metrics, sum(counts) / whole / trainer.config.num_iterations


@pytest.mark.parametrize("kind", FAST)
def test_a_prompt_shared_by_several_passes_gets_the_gradient_of_all(kind):
    trainer = make_trainer(tiny_model(kind, **FAST[kind]), prompts=LONG[:2], micro_batch_tokens=1, num_iterations=2)
    assert 0 < check_step_and_count_tokens(trainer)[1] < 0.5


@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["down_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "modules_to_save": ["embed_tokens"]},
    ],
    ids=lambda lora: lora["target_modules"][0],
)
def test_few_trained_weights_get_their_gradient(lora, checkpointing):
    model = get_peft_model(tiny_model(num_hidden_layers=3), LoraConfig(**lora))
    trainer = make_trainer(model, prompts=LONG, micro_batch_tokens=1, gradient_checkpointing=checkpointing)
    assert 0 < check_step_and_count_tokens(trainer)[1] < 0.5


@pytest.mark.parametrize("settings", [{"lora_r": 0}, {"kl": "loss"}, {"kl": "reward"}, {"algorithm": "ppo"}], ids=str)
def test_a_shared_prompt_serves_the_reference_and_the_critic_too(settings):
    trainer = make_trainer(prompts=LONG, micro_batch_tokens=1, beta=0.2, **settings)
    assert 0 < check_step_and_count_tokens(trainer)[1] < 0.5


@pytest.mark.parametrize("kl", ["loss", "reward"])
def test_the_kl_starts_at_exactly_zero_after_a_shared_prompt(kl):
    trainer = make_trainer(prompts=LONG, nudged=False, micro_batch_tokens=1, beta=0.2, kl=kl)
    metrics, share = check_step_and_count_tokens(trainer, lambda _: ((step := trainer.step()).metrics, step.groups))
    assert metrics["kl"] == 0 < share < 0.5


def test_an_opening_shared_by_different_prompts_is_computed_once():
    prompts = [f"{OPENING}{n} and {n} make" for n in range(8)]
    settings = {"prompts_per_step": 8, "num_generations": 2, "stop_tokens": [], "max_completion_length": 4}
    trainer = make_trainer(prompts=prompts, micro_batch_tokens=120, gradient_checkpointing=True, **settings)
    assert 0 < check_step_and_count_tokens(trainer)[1] < 0.25


def test_in_bfloat16_a_shared_prompt_changes_the_gradient_only_by_rounding():
    trainer = make_trainer(stored_in(torch.bfloat16, tiny_model()), prompts=LONG, micro_batch_tokens=1)
    assert 0 < check_step_and_count_tokens(trainer, check_rounded_update)[1] < 0.5
