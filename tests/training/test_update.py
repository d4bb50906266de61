"""The trainer's update equals the naive reference, for every algorithm and every part that can be mixed in."""

import math
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlhf_reinforce import Config
from rlhf_reinforce.config.algorithms import ALGORITHMS
from rlhf_reinforce.errors import UserError
from tests.support.reference import Reference, forward
from tests.support.tiny import tiny_model
from tests.support.updates import (
    check_rounded_update,
    check_step_in_its_dtype,
    check_update,
    flat,
    learn,
    make_reference,
    make_trainer,
    nudge,
    outcome,
    path_of,
    per_token,
    stored_in,
    trained,
)


def sampled_groups(**settings):
    return make_trainer(**settings).step().groups


def with_rewards(group, totals):
    scores = [
        replace(score, tokens=None if total is None else [0.0] * (len(completion.ids) - 1) + [total])
        for completion, score, total in zip(group.completions, group.scores, totals, strict=True)
    ]
    return replace(group, scores=scores)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_preset_matches_the_reference(algorithm, dtype, device, request):
    if device == "cuda":
        request.getfixturevalue("trusted_cuda")
    settings = {"algorithm": algorithm, "max_completion_length": 20, "max_grad_norm": 0, "learning_rate": 0.01}
    trainer = make_trainer(stored_in(dtype, tiny_model()), **settings)
    _, groups = check_step_in_its_dtype(trainer)
    assert (trainer.model.device.type, trainer.parts.policy.dtype) == (device, dtype)
    assert path_of(trainer).endswith("fast" if device == "cpu" else "the decode kernel, CUDA graphs, compiling")
    assert {completion.finished for group in groups for completion in group.completions} == {True, False}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_preset_matches_on_reused_samples_where_clipping_bites(algorithm):
    cap = {"ratio_cap": 1.2} if algorithm == "cispo" else {}
    trainer = make_trainer(
        rewards=[per_token], algorithm=algorithm, num_iterations=2, num_minibatches=2, beta=0.2, **cap
    )
    reference = make_reference(trainer)
    metrics, _ = check_update(trainer, reference)
    assert reference.clipped > 0
    assert 0 < metrics["clip_ratio/region_mean"] < 1


MIXTURES = [
    {"baseline": "none", "gamma": 0.9},
    {"baseline": 0.4, "loss_divisor": "own_length"},
    {"baseline": "batch", "num_generations": 1, "gamma": 0.8},
    {"baseline": "greedy", "gamma": 0.8, "normalize_advantages": "batch"},
    {"baseline": "leave_one_out", "normalize_advantages": "group", "gamma": 0.9},
    {"baseline": "group_mean", "normalize_advantages": "batch", "loss_divisor": "max_length"},
    {"baseline": "value", "gamma": 0.9, "critic_learning_rate": 0.05},
    {"algorithm": "actor_critic", "n_steps": 1, "gamma": 0.9, "critic_learning_rate": 0.05},
    {"algorithm": "actor_critic", "n_steps": 3, "mask_truncated_completions": True, "critic_learning_rate": 0.05},
    {"algorithm": "ppo", "gae_lambda": 0.5, "gamma": 0.9, "beta": 0.3, "kl": "loss", "micro_batch_tokens": 1},
    {"algorithm": "grpo", "beta": 0.3, "kl": "reward", "micro_batch_tokens": 40},
    {"algorithm": "reinforce", "importance_sampling_level": "sequence", "epsilon": 0.02, "num_iterations": 2},
    {"algorithm": "rloo", "entropy_coef": 0.5},
    {"algorithm": "gspo", "entropy_coef": 0.5, "mask_truncated_completions": True},
    {"algorithm": "reinforce++", "mask_truncated_completions": True},
    {"algorithm": "grpo", "gradient_checkpointing": True, "beta": 0.3, "num_iterations": 2},
    {"lora_r": 0, "beta": 0.3, "entropy_coef": 0.5, "num_iterations": 2},
    {"lora_r": 0, "algorithm": "ppo", "gradient_checkpointing": True},
    {"lora_r": 4, "lora_alpha": 3, "lora_target_modules": ["q_proj", "down_proj"]},
    {"lora_target_modules": ["v_proj", "lm_head"], "beta": 0.3, "entropy_coef": 0.5},
    {"lora_target_modules": ["lm_head"]},
    {"lora_target_modules": ["embed_tokens", "k_proj"], "beta": 0.3},
]


@pytest.mark.parametrize("settings", MIXTURES, ids=lambda settings: ",".join(f"{k}={v}" for k, v in settings.items()))
def test_parts_mix_freely(settings):
    trainer = make_trainer(rewards=[per_token, outcome], **settings)
    check_update(trainer, make_reference(trainer))
    assert path_of(trainer) == "fast"


@pytest.mark.parametrize("kl", ["loss", "reward"])
@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "actor_critic"])
def test_the_kl_and_the_entropy_bonus_match_in_bfloat16(algorithm, kl):
    model, settings = stored_in(torch.bfloat16, tiny_model()), {"beta": 0.3, "kl": kl, "entropy_coef": 0.5}
    check_rounded_update(make_trainer(model, [per_token, outcome], algorithm=algorithm, **settings))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"baseline": "moving_average", "baseline_momentum": 0.6, "warmup_steps": 3, "beta": 0.2}, 1e-4),
        ({"algorithm": "ppo", "num_iterations": 1, "critic_learning_rate": 0.05, "warmup_steps": 2}, 1e-4),
        # AdamW divides each entry by its own size, which magnifies the rounding of the smallest.
        ({"optimizer": "adamw", "learning_rate": 2e-3, "weight_decay": 0.5}, 1e-3),
    ],
    ids=["moving_average", "critic", "adamw"],
)
def test_state_carries_from_step_to_step(settings, tolerance):
    trainer = make_trainer(**settings)
    reference = make_reference(trainer)
    for _ in range(3):
        check_update(trainer, reference, tolerance=tolerance)


@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3, 0]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25, 0]),
    ],
)
def test_the_schedule_sets_the_size_of_each_step_and_never_turns_back(kind, shares):
    trainer = make_trainer(lr_scheduler_type=kind, warmup_steps=2, max_steps=5, max_grad_norm=0.1, num_generations=2)
    for share in [*shares, shares[-1]]:
        before = flat(trainer.model)
        assert trainer.step().metrics["learning_rate"] == pytest.approx(0.05 * share)
        assert float((flat(trainer.model) - before).norm()) == pytest.approx(0.05 * share * 0.1, rel=1e-3)


def test_the_gradient_norm_is_exact_over_millions_of_weights():
    trainer = make_trainer(tiny_model(intermediate_size=30_000), max_grad_norm=0, learning_rate=0)
    norm = trainer.step().metrics["grad_norm"]
    exact = torch.cat([weight.grad.flatten() for weight in trained(trainer.model)]).double().norm()
    assert norm == pytest.approx(exact.item(), rel=1e-6)


@pytest.mark.parametrize("tokens", [1, 35, 60, 10_000])
def test_micro_batches_change_neither_samples_nor_update(tokens):
    trainer = make_trainer(algorithm="grpo", micro_batch_tokens=tokens)
    _, groups = check_update(trainer, make_reference(trainer))
    expected = sampled_groups(algorithm="grpo")
    assert [c.ids for g in groups for c in g.completions] == [c.ids for g in expected for c in g.completions]


@pytest.mark.parametrize(
    "settings",
    [{"algorithm": name} for name in ("reinforce", "rloo", "grpo", "reinforce++", "ppo")]
    + [{"algorithm": "grpo", "beta": 0.3}, {"algorithm": "rloo", "beta": 0.3}, {"entropy_coef": 0.5}]
    + [{"normalize_advantages": "batch"}],
    ids=str,
)
def test_unscored_completions_and_equal_groups_stay_in_the_divisor(settings):
    totals = [[-1, -3, None], [0.35, 0.35, 0.35], [None, 2, None]]
    groups = [with_rewards(group, each) for group, each in zip(sampled_groups(), totals, strict=True)]
    trainer = make_trainer(**settings)
    check_update(trainer, make_reference(trainer), groups)


@pytest.mark.parametrize("missing", [None, math.nan])
def test_an_unscored_completion_stays_out_of_its_groups_baseline(missing):
    trainer = make_trainer(rewards=[lambda completions: [-1, -3, missing]], algorithm="dr_grpo", prompts_per_step=1)
    assert trainer.step().advantages == [[1, -1, 0]]


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_a_group_of_one_is_refused_or_gets_no_advantage(algorithm):
    with pytest.raises(UserError, match="`num_generations` must be at least 2"):
        Config(algorithm=algorithm, num_generations=1)
    trainer = make_trainer(rewards=[lambda completions: [None, 5, None]], algorithm=algorithm, prompts_per_step=1)
    assert trainer.step().advantages == [[0, 0, 0]]


def test_groups_without_a_gradient_are_not_run_and_no_reference_is_at_beta_0():
    groups = sampled_groups()
    groups[1:] = [with_rewards(group, [1, 1, 1]) for group in groups[1:]]
    trainer, seen = make_trainer(), []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, args, out: seen.append(args[0].numel()))
    learn(trainer, groups, 1)
    assert 0 < sum(seen) <= len(groups[0].prompt.ids) + sum(len(c.ids) for c in groups[0].completions)


@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "gspo", "reinforce++", "ppo"])
def test_a_step_with_every_completion_masked_changes_nothing_and_says_so(algorithm, caplog):
    trainer = make_trainer(algorithm=algorithm, beta=0.1, mask_truncated_completions=True)
    groups = [replace(g, completions=[replace(c, finished=False) for c in g.completions]) for g in sampled_groups()]
    before = flat(trainer.model)
    metrics, _ = learn(trainer, groups, 1)
    assert torch.equal(flat(trainer.model), before)
    assert metrics["grad_norm"] == 0
    assert all(map(math.isfinite, metrics.values()))
    assert "trains on nothing" in caplog.text


def test_a_masked_completion_does_not_lower_the_kl():
    group, kls = sampled_groups()[0], []
    completions = [replace(c, finished=index < 2) for index, c in enumerate(group.completions)]
    for size in (3, 2):
        trainer = make_trainer(algorithm="grpo", beta=0.1, mask_truncated_completions=True)
        make_reference(trainer)
        part = replace(group, completions=completions[:size], scores=group.scores[:size])
        kls.append(learn(trainer, [part], 1)[0]["kl"])
    assert kls[0] == pytest.approx(kls[1], rel=1e-4)
    assert kls[0] > 1e-3


@pytest.mark.parametrize("settings", [{}, {"sampler_correction": None}, {"algorithm": "gspo", "beta": 0.3}], ids=str)
def test_the_gap_to_the_sampler_is_logged_and_corrected_for(settings):
    def shifted(completion):
        return replace(completion, logprobs=[x + (-1.5, 0.5, -0.3)[t % 3] for t, x in enumerate(completion.logprobs)])

    groups = [replace(group, completions=[*map(shifted, group.completions)]) for group in sampled_groups()]
    trainer = make_trainer(num_iterations=2, **settings)
    metrics, _ = check_update(trainer, make_reference(trainer), groups)
    if not trainer.config.beta:
        gaps = [(1.5, 0.5, 0.3)[t % 3] for g in groups for c in g.completions for t in range(len(c.ids))]
        assert metrics["sampler_gap"] == pytest.approx(sum(gaps) / len(gaps), abs=1e-4)


def test_dynamic_sampling_replaces_groups_of_equal_rewards():
    calls = []

    def reward(prompts, completion_ids):
        calls.append(len(prompts))
        return [x if "vary" in prompt else 0 for prompt, x in zip(prompts, outcome(completion_ids), strict=True)]

    prompts = [f"{word} {n}" for word in ("vary", "same") for n in range(8)]
    trainer = make_trainer(
        rewards=[reward], prompts=prompts, algorithm="dapo", prompts_per_step=6, max_sampling_rounds=9
    )
    _, groups = check_update(trainer, make_reference(trainer))
    assert len({group.prompt.content for group in groups}) == 6
    assert all("vary" in group.prompt.content for group in groups)
    assert 1 < len(calls) < 9
    assert calls == sorted(calls, reverse=True)


@pytest.mark.parametrize("varying", [0, 1])
def test_dynamic_sampling_goes_on_with_what_it_has_at_the_cap(varying):
    calls = []

    def reward(completions):
        calls.append(len(completions))
        return [float(varying and len(calls) == 2 and index == 0) for index in range(len(completions))]

    trainer = make_trainer(rewards=[reward], algorithm="dapo", max_sampling_rounds=3, num_minibatches=2)
    before = flat(trainer.model)
    if varying:
        assert len(check_update(trainer, make_reference(trainer))[1]) == 1
    else:
        assert trainer.step().metrics["frac_reward_zero_std"] == 1
        assert torch.equal(flat(trainer.model), before)
    assert calls == [9, 9, 9 - 3 * varying]


def test_the_overlong_penalty_falls_to_minus_1_over_the_buffer():
    trainer = make_trainer(
        rewards=[lambda completions: [2.0] * len(completions)], overlong_buffer=4, num_generations=12
    )
    _, groups = check_update(trainer, make_reference(trainer))
    totals = {len(c.ids): s.total for g in groups for c, s in zip(g.completions, g.scores, strict=True)}
    assert totals == {length: {7: 1.75, 8: 1.5, 9: 1.25, 10: 1.0}.get(length, 2.0) for length in totals}
    assert len(totals.keys() & {7, 8, 9, 10}) > 1


def test_the_greedy_baseline_is_the_reward_of_the_greedy_completion():
    trainer = make_trainer(algorithm="remax", learning_rate=0)
    for group in trainer.step().groups:
        ids = trainer.model.generate(
            torch.tensor([group.prompt.ids]), max_new_tokens=10, eos_token_id=trainer.parts.stop_ids
        )
        assert len(group.completions) == 3
        assert group.greedy.total == outcome([ids[0, len(group.prompt.ids) :].tolist()])[0]


ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 20}},
    "bias": {"lora_bias": True, "bias": "all"},
    "whole head": {"modules_to_save": ["lm_head"]},
}


def saved_adapter(folder, **options):
    lora = LoraConfig(r=4, lora_alpha=6, lora_dropout=0.5, target_modules="all-linear", **options)
    model = nudge(get_peft_model(tiny_model(attention_bias=True, mlp_bias=True), lora), 0.05).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_existing_adapter_goes_on_training_and_stays_the_reference(kind, tmp_path):
    start = saved_adapter(tmp_path, **ADAPTERS[kind])
    base = tiny_model(attention_bias=True, mlp_bias=True)
    trainer = make_trainer(base, nudged=False, adapter=tmp_path, algorithm="grpo", beta=0.5)
    assert (path_of(trainer), trainer.config.lora_r, trainer.config.lora_alpha) == ("fast", 4, 6)
    reference = Reference(start, trainer.config)
    first, second = (check_update(trainer, reference)[0] for _ in range(2))
    assert first["kl"] == 0 < second["kl"]
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-5


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_existing_adapter_trains_in_float32_on_a_bfloat16_model(kind, tmp_path):
    start = saved_adapter(tmp_path, **ADAPTERS[kind])
    base = tiny_model(attention_bias=True, mlp_bias=True)
    trainer = make_trainer(base, nudged=False, adapter=tmp_path, dtype="bfloat16")
    assert path_of(trainer) == "fast"
    assert torch.equal(flat(trainer.model), flat(start))
    check_update(trainer, Reference(start, trainer.config.replace(sampler_correction=None)), tolerance=0.15)


@pytest.mark.parametrize("kl", ["loss", "reward"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora_r", [0, 16])
def test_the_kl_starts_at_exactly_0_even_with_dropout(kl, dtype, lora_r):
    model = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    if lora_r:
        model = get_peft_model(model, LoraConfig(lora_dropout=0.5, fan_in_fan_out=True))
    trainer = make_trainer(
        model.train(), beta=0.1, kl=kl, dtype=dtype, lora_r=lora_r, num_iterations=2, learning_rate=0, epsilon=1e-6
    )
    trainer.model.train()
    metrics = trainer.step().metrics
    assert path_of(trainer) == "fast"
    assert metrics["kl"] == metrics["clip_ratio/region_mean"] == 0
    assert metrics["sampler_gap"] < (1e-5 if dtype == "float32" else 0.05)


def test_small_updates_of_all_weights_survive_bfloat16():
    exact = make_trainer(lora_r=0, nudged=False, learning_rate=0, max_grad_norm=0)
    trainer = make_trainer(lora_r=0, nudged=False, dtype="bfloat16", learning_rate=1e-5, max_grad_norm=0)
    before = flat(trainer.model)
    check_update(trainer, Reference(exact.model, trainer.config.replace(sampler_correction=None)), tolerance=0.15)
    assert path_of(trainer) == "fast"
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
    after = flat(trainer.model)
    assert (after != before).float().mean() > 0.9 > 0.1 > (after.bfloat16() != before.bfloat16()).float().mean()


def test_a_value_sees_only_the_tokens_before_the_one_it_judges():
    """With one token each and no reward, the advantage is −V, which must not depend on the token."""
    trainer = make_trainer(
        rewards=[lambda completions: [0.0] * len(completions)], baseline="value", max_completion_length=1, temperature=3
    )
    nudge(trainer.learner.critic, 0.05)
    step = trainer.step()
    assert all(len({c.ids[0] for c in group.completions}) > 1 for group in step.groups)
    assert all(group == pytest.approx([group[0]] * 3, abs=1e-6) for group in step.advantages)
    assert len({round(group[0], 4) for group in step.advantages}) == 3


def test_sampler_and_learner_use_the_tempered_softmax():
    trainer = make_trainer(temperature=0.5, learning_rate=0)
    step = trainer.step()
    assert step.metrics["sampler_gap"] < 1e-5
    for group in step.groups:
        for completion in group.completions:
            logprobs, entropy, _ = forward(trainer.model, group.prompt.ids, completion.ids, 0.5)
            assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=2e-5)
            assert completion.entropy == pytest.approx(entropy.mean().item(), abs=2e-5)
