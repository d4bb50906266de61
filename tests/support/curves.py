"""The metrics of made-up runs, with the noise of real ones."""

import numpy as np


def constant(value):
    return lambda step: value


def ramp(start, end, steps):
    return lambda step: start + (end - start) * min((step - 1) / steps, 1)


def through(*corners):
    """Straight lines between (step, value) pairs."""
    return lambda step: float(np.interp(step, *zip(*corners, strict=True)))


def history(accuracy, held_out=None, steps=120, seed=0, prompts=8, group=8, **curves):
    """Steps of prompts that differ in difficulty, with 0/1 rewards, and 100 evaluation prompts every 10 steps.

    `cut`, `entropy` and `kl` are further curves, which get noise. Any other is logged as it is, under its name.
    """
    rng, lines = np.random.default_rng(seed), []
    cut, entropy, kl = curves.pop("cut", constant(0.1)), curves.pop("entropy", constant(1.0)), curves.pop("kl", None)
    for step in range(steps + 1):
        p = accuracy(max(step, 1))
        chances = rng.beta(2 * p, 2 * (1 - p), (prompts, 1)) if 0 < p < 1 else p
        rewards = rng.random((prompts, group)) < chances
        line = {
            "reward": float(rewards.mean()),
            "reward_std": float(rewards.std()),
            "frac_reward_zero_std": float((rewards.std(axis=1) == 0).mean()),
            "completions/clipped_ratio": rng.binomial(64, cut(max(step, 1))) / 64,
            "entropy": entropy(step) * rng.uniform(0.8, 1.2),
            "kl": kl and float(kl(step) * rng.choice([1, 1, 1, 1, 30])),
        }
        if step:
            lines.append({"step": step} | line | {name: curve(step) for name, curve in curves.items()})
        if step % 10 == 0:
            score = rng.binomial(100, (held_out or accuracy)(max(step, 1))) / 100
            lines.append({"step": step, "eval_reward": score})
            lines[-1] |= {"eval_reward_low": score - 0.1, "eval_reward_high": score + 0.1}
    return lines
