"""Work that the update does not repeat, the sampler's and a shared prompt's, leaves the gradient as it was."""

from collections import Counter

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlhf_reinforce.engine import network, policy, replay, stem
from rlhf_reinforce.engine.packing import Family

from .test_engine_models import FAST
from .test_update import check_update, flat, make_reference, make_trainer, outcome, relative_error
from .tiny import tiny_model

OPENING = "a long opening that all of them have. " * 2
LONG = [f"{OPENING}{ending}" for ending in ("2+2=", "what is the sum of 17 and 25? " * 2, "what is a cat")]


@pytest.fixture
def used(monkeypatch):
    """Counts the passes that were replayed, and those that went on from a stem."""
    counts = Counter()

    def count(owner, method, name):
        own = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args: counts.update([name]) or own(*args))

    count(replay.Trace, "replaying", "replay")
    count(stem.Stem, "states", "stem")
    return counts


def check_steps(trainer, steps=2):
    reference = make_reference(trainer)
    return [check_update(trainer, reference)[0] for _ in range(steps)]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("lora_r", [16, 0])
def test_a_replayed_update_matches_the_reference(kind, lora_r, used):
    check_steps(make_trainer(tiny_model(kind, **FAST[kind]), lora_r=lora_r))
    assert used == {"replay": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"max_completion_length": 1},
        {"micro_batch_tokens": 1, "prompts": LONG},
        {"prompts": ["2+2="] * 3, "temperature": 0.3},
        {"algorithm": "remax"},
        {"algorithm": "actor_critic", "entropy_coef": 0.1},
        {"algorithm": "dapo", "rewards": [lambda completion_ids: [float(ids[0] % 4 == 0) for ids in completion_ids]]},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_replay_holds_however_the_tokens_were_sampled(settings, used):
    check_steps(make_trainer(**settings))
    assert used["replay"] >= 2 and not used["stem"]


def test_replay_follows_rows_that_move_and_are_refilled(used):
    trainer = make_trainer(prompts=LONG, prompts_per_step=6, max_completion_length=20)
    trainer.parts.sample.max_rows = 4
    check_steps(trainer)
    assert used["replay"] >= 2


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["down_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "modules_to_save": ["embed_tokens"]},
    ],
    ids=lambda lora: lora["target_modules"][0],
)
def test_few_trained_weights_get_their_gradient(lora, traced, used):
    model = get_peft_model(tiny_model(num_hidden_layers=3), LoraConfig(**lora))
    check_steps(make_trainer(model, prompts=LONG, micro_batch_tokens=1, gradient_checkpointing=not traced), 1)
    assert set(used) == {"replay" if traced else "stem"}


@pytest.mark.parametrize(
    "settings",
    [{"num_iterations": 2}, {"num_minibatches": 2}, {"beta": 0.1}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_steps_that_cannot_be_replayed_are_not(settings, used):
    check_steps(make_trainer(**settings))
    assert not used


def test_a_step_too_large_to_record_is_computed_afresh(monkeypatch, used):
    monkeypatch.setattr(policy, "trace_memory", lambda *_: 100 * 2 * 32 * 4)  # 100 tokens
    check_steps(make_trainer())
    assert not used


def test_the_memory_that_is_free_does_not_change_how_a_step_rounds(monkeypatch):
    roomy, tight = make_trainer(), make_trainer()
    roomy.step()
    memory = psutil.virtual_memory()._replace(available=2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    tight.step()
    assert tight.parts.policy._trace.slots == roomy.parts.policy._trace.slots
    assert torch.equal(flat(tight.model), flat(roomy.model))


def test_a_replayed_pass_grows_to_hold_a_group_only_as_far_as_memory_allows(monkeypatch):
    monkeypatch.setattr(network, "best_batch_tokens", lambda device: 100)
    own, family = make_trainer().parts.policy, Family([1, 5], [[n] * 51 for n in range(6, 12)])  # 302 tokens
    monkeypatch.setattr(own, "_is_traced", lambda family: True)
    assert own.passes([family]) == [[family]]
    own._fits = 256
    assert [len(part.completions) for (part,) in own.passes([family])] == [5, 1]


def test_groups_that_were_not_recorded_are_computed_beside_those_that_were(used):
    trainer = make_trainer()
    older = trainer.step().groups
    with trainer.learner.expecting():
        fresh, *_ = trainer.actor.collect(trainer.parts.prompts, 0, trainer.parts.rewards, trainer.state)
        trainer.config = trainer.learner.config = trainer.config.replace(sampler_correction=None)
        check_update(trainer, make_reference(trainer), [fresh[0], older[1], fresh[2]])
    assert used == {"replay": 3}


def test_a_step_that_failed_leaves_no_states_for_weights_that_have_changed(used):
    calls = iter([lambda _: 1 / 0, outcome])
    trainer = make_trainer(rewards=[lambda completion_ids: next(calls)(completion_ids)])
    with pytest.raises(ZeroDivisionError):
        trainer.step()
    assert trainer.parts.policy.trace is None
    for weight in trainer.parts.policy.weights.values():
        weight.data *= 1.5
    check_steps(trainer, 1)


@pytest.mark.parametrize("kind", FAST)
def test_a_prompt_shared_by_several_passes_gets_the_gradient_of_all(kind, used):
    model = tiny_model(kind, **FAST[kind])
    check_steps(make_trainer(model, prompts=LONG[:2], micro_batch_tokens=1, num_iterations=2), 1)
    assert used["stem"] >= 12


@pytest.mark.parametrize("settings", [{"lora_r": 0}, {"kl": "loss"}, {"kl": "reward"}, {"algorithm": "ppo"}], ids=str)
def test_a_shared_prompt_serves_the_reference_and_the_critic_too(settings, used):
    check_steps(make_trainer(prompts=LONG, micro_batch_tokens=1, beta=0.2, **settings), 1)
    assert used["stem"]


@pytest.mark.parametrize("kl", ["loss", "reward"])
def test_the_kl_starts_at_exactly_zero_after_a_shared_prompt(kl, used):
    assert make_trainer(prompts=LONG, nudged=False, micro_batch_tokens=1, beta=0.2, kl=kl).step().metrics["kl"] == 0
    assert used["stem"]


def test_an_opening_shared_by_different_prompts_is_computed_once(used):
    prompts = [f"{OPENING}{n} and {n} make" for n in range(8)]
    settings = {"prompts_per_step": 8, "num_generations": 2, "stop_tokens": [], "max_completion_length": 4}
    check_steps(make_trainer(prompts=prompts, micro_batch_tokens=120, gradient_checkpointing=True, **settings), 1)
    assert used["stem"] >= 3


def test_in_bfloat16_a_shared_prompt_changes_the_gradient_only_by_rounding(used):
    groups, changes = make_trainer(prompts=LONG).step().groups, []
    for tokens in (1, 1000):
        trainer = make_trainer(prompts=LONG, dtype="bfloat16", sampler_correction=None, micro_batch_tokens=tokens)
        before = flat(trainer.model)
        trainer.learner.update(groups, 1)
        changes.append(flat(trainer.model) - before)
    assert relative_error(*changes) < 0.05
    assert used["stem"] == 9
