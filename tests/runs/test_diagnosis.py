import numpy as np
import pytest

from rlhf_reinforce import Config
from rlhf_reinforce.runs import diagnose

CONFIG = Config(max_completion_length=40)


def ramp(start, end, steps):
    return lambda step: start + (end - start) * min((step - 1) / steps, 1)


def history(accuracy, cut=lambda _: 0.1, entropy=lambda _: 1.0, kl=None, held_out=None, steps=120, seed=0, group=8):
    """Steps of 8 prompts that differ in difficulty, with 0/1 rewards, and 100 evaluation prompts every 10 steps."""
    rng, lines = np.random.default_rng(seed), []
    for step in range(steps + 1):
        p = accuracy(max(step, 1))
        chances = rng.beta(2 * p, 2 * (1 - p), (8, 1)) if 0 < p < 1 else p
        rewards = rng.random((8, group)) < chances
        line = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(),
            "frac_reward_zero_std": (rewards.std(axis=1) == 0).mean(),
            "completions/clipped_ratio": rng.binomial(64, cut(max(step, 1))) / 64,
            "entropy": entropy(step) * rng.uniform(0.8, 1.2),
            "kl": kl and kl(step) * rng.choice([1, 1, 1, 1, 30]),
        }
        lines += [{"step": step} | line] if step else []
        if step % 10 == 0:
            score = rng.binomial(100, (held_out or accuracy)(max(step, 1))) / 100
            lines.append({"step": step, "eval_reward": score})
            lines[-1] |= {"eval_reward_low": score - 0.1, "eval_reward_high": score + 0.1}
    return lines


@pytest.mark.parametrize("top", [0.85, 1.0])
@pytest.mark.parametrize("steps", [30, 60])
def test_a_healthy_run_raises_nothing_even_on_its_plateau(steps, top):
    for seed in range(15):
        curves = ramp(0.05, top, steps), ramp(0.9, 0.15, 15), ramp(1.0, 0.1, steps), ramp(0, 0.8, steps)
        assert diagnose(history(*curves, seed=seed), CONFIG) == []


def test_cut_off_completions_are_no_fault_while_they_learn():
    assert diagnose(history(ramp(0.1, 0.9, 25), cut=lambda _: 1.0), CONFIG) == []


def test_groups_of_one_are_not_mistaken_for_equal_rewards():
    config = Config(algorithm="reinforce", num_generations=1)
    assert diagnose(history(lambda _: 0.5, group=1), config) == []
    assert [finding.name for finding in diagnose(history(lambda _: 0.0, group=1), config)] == ["no_signal"]


@pytest.mark.parametrize(
    ("name", "setting", "curves"),
    [
        ("no_signal", "rewards", {"accuracy": lambda _: 0.0}),
        ("no_signal", "dataset", {"accuracy": lambda _: 1.0}),
        ("no_signal", "rewards", {"accuracy": lambda step: 0.6 * (step < 30), "held_out": lambda _: 0.5}),
        ("cut_off", "max_completion_length", {"accuracy": lambda _: 0.15, "cut": lambda _: 0.85}),
        ("cut_off", "stop_tokens", {"accuracy": ramp(0.1, 0.6, 20), "cut": ramp(0.0, 0.9, 90)}),
        ("entropy_collapse", "learning_rate", {"accuracy": lambda _: 0.3, "entropy": ramp(1.0, 0.02, 10)}),
        ("kl_runaway", "beta", {"accuracy": lambda _: 0.3, "kl": lambda step: 0.01 * 1.1**step}),
        ("overfitting", "rewards", {"accuracy": ramp(0.3, 0.9, 100), "held_out": ramp(0.6, 0.1, 100)}),
    ],
)
def test_each_fault_is_named_once_with_a_setting_to_change(name, setting, curves):
    for seed in range(5):
        (finding,) = diagnose(history(**curves, seed=seed), CONFIG)
        assert finding.name == name and f"`{setting}`" in finding.message


def test_missing_values_and_other_kinds_of_run_raise_nothing():
    lines = [{"step": step, "reward": step % 2 or None, "entropy": None, "loss": 1.0} for step in range(1, 60)]
    assert diagnose([*lines, {"step": 60, "eval_reward": 0.5}, {"step": 61, "eval_reward": None}], {}) == []
