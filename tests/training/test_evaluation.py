"""Evaluation gives the right figures, and leaves training alone."""

import random
from itertools import combinations
from math import comb
from statistics import NormalDist, fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.rollouts import Completion, Group, Prompt, Rollouts, Score
from rlhf_reinforce.training.metrics import evaluation, pass_at_k, wilson
from tests.support.toy_run import HELD_OUT, ROWS, SETTINGS, has_vowel, lines, logged_steps, state, toy, vowels

Z = NormalDist().inv_cdf(0.975)


def figures(rewards):
    """The metrics of groups with these rewards."""
    groups = [
        Group(
            Prompt([1], "?"),
            [Completion([2], [0.0], 0.0, True) for _ in own],
            [Score("", None if reward is None else [reward]) for reward in own],
        )
        for own in rewards
    ]
    return evaluation(Rollouts(groups)).metrics


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_right_answer(answers, data):
    k = data.draw(st.integers(1, len(answers)))
    assert pass_at_k(len(answers), sum(answers), k) == pytest.approx(fmean(map(any, combinations(answers, k))))


@given(st.floats(0, 1), st.integers(1, 8))
def test_pass_at_k_is_unbiased(p, k):
    expected = sum(comb(8, right) * p**right * (1 - p) ** (8 - right) * pass_at_k(8, right, k) for right in range(9))
    assert expected == pytest.approx(1 - (1 - p) ** k, abs=1e-12)


@given(st.integers(0, 200), st.integers(1, 200))
def test_the_ends_of_an_accuracys_interval_are_where_the_score_test_rejects(right, wrong):
    n = right + wrong
    low, high = wilson([1] * right + [0] * wrong)
    assert low <= right / n + 1e-12 < high
    for end in (low, high):
        assert (right / n - end) ** 2 == pytest.approx(Z**2 * end * (1 - end) / n, abs=1e-7)


def test_the_interval_covers_the_truth_although_a_prompts_completions_are_alike():
    chance, covered = random.Random(0), []
    for _ in range(300):
        ease = [chance.choice([0.05, 0.95]) for _ in range(30)]
        found = figures([[float(chance.random() < p) for _ in range(4)] for p in ease])
        covered.append(found["eval_reward_low"] < 0.5 < found["eval_reward_high"])
    assert fmean(covered) > 0.93


def test_other_rewards_get_a_normal_interval_over_prompts_and_no_pass_at_k():
    found, means = figures([[0.5, 1.5], [2.0, None], [4.0, 8.0], [None, None]]), [1, 2, 6]
    assert found["eval_reward"] == 3
    assert 3 - found["eval_reward_low"] == pytest.approx(Z * stdev(means) / 3**0.5)
    assert found["eval_reward_high"] - 3 == pytest.approx(Z * stdev(means) / 3**0.5)
    assert not any("pass@" in name for name in found)


def test_an_evaluation_that_scored_nothing_claims_no_reward():
    assert "eval_reward" not in figures([[None], [None]])


def test_greedy_evaluation_of_a_trained_model_equals_plain_generate(model_dir):
    trainer = toy(model_dir, has_vowel, held_out=HELD_OUT, temperature=0.7, eval_max_completion_length=12)
    trainer.step()
    found, stops, expected = trainer.evaluate(), trainer.parts.stop_ids, []
    for row in HELD_OUT:
        chat = [{"role": "user", "content": row["question"]}]
        inputs = trainer.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = trainer.model.generate(**inputs, do_sample=False, max_new_tokens=12, eos_token_id=stops)
        expected.append(ids[0, inputs["input_ids"].shape[1] :].tolist())
    assert [group.completions[0].ids for group in found.groups] == expected
    right = [any(letter in "aeiou" for letter in trainer.tokenizer.decode(ids, True)) for ids in expected]
    assert found.metrics["eval_reward"] == fmean(right)
    assert found.metrics["eval_completions/clipped_ratio"] == fmean(ids[-1] not in stops for ids in expected)


def test_sampled_evaluation_has_its_own_rewards_and_settings_and_repeats_exactly(model_dir):
    config = Config(**SETTINGS, eval_num_generations=6, eval_max_completion_length=3, max_eval_prompts=4)
    trainer = Trainer(model_dir, ROWS, vowels, config, eval_dataset=HELD_OUT, eval_rewards=has_vowel)
    found = trainer.evaluate()
    assert found == trainer.evaluate() and [len(group.completions) for group in found.groups] == [6] * 4
    assert found.metrics["eval_completions/max_length"] == 3 and "eval_rewards/vowels/mean" not in found.metrics
    expected = {
        f"eval_pass@{k}": fmean(fmean(map(any, combinations(group.totals, k))) for group in found.groups)
        for k in (1, 2, 4, 6)
    }
    assert {name: value for name, value in found.metrics.items() if "pass@" in name} == pytest.approx(expected)
    assert 0 < expected["eval_pass@1"] < expected["eval_pass@6"]


def test_evaluating_never_changes_the_training_result(model_dir):
    settings = {"algorithm": "ppo", "beta": 0.1, "max_steps": 5}
    plain = toy(model_dir, output_dir="plain", **settings)
    watched = toy(
        model_dir,
        held_out=HELD_OUT,
        callbacks=[lambda trainer, _: trainer.evaluate()],
        **settings | {"output_dir": "watched", "eval_steps": 2, "eval_num_generations": 3, "eval_temperature": 2},
    )
    results = plain.train(), watched.train()
    assert torch.equal(state(plain), state(watched))
    assert lines("plain") == [line for line in lines("watched") if "reward" in line]
    assert logged_steps("watched", "eval_reward") == [0, 2, 4, 5]
    assert (results[0].before, results[0].after) == (None, None) and results[1].after == watched.evaluate()


def test_tensorboards_reader_gets_back_what_was_logged_once_each_across_a_resume(model_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"held_out": HELD_OUT, "report_to": "tensorboard", "output_dir": "run", "eval_steps": 2}
    toy(model_dir, callbacks=[lambda trainer, _: trainer.steps == 2], **settings).train()
    toy(model_dir, **settings).train(resume=True)
    reader = EventAccumulator("run/tensorboard/rlhf-reinforce").Reload()
    for name in ("reward", "eval_reward", "grad_norm", "completions/mean_length"):
        logged = [(line["step"], pytest.approx(line[name])) for line in lines("run") if name in line]
        assert [(event.step, event.value) for event in reader.Scalars(name)] == logged
