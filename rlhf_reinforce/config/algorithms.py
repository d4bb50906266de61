"""An algorithm is a row of settings. The user can override any of them."""

from typing import Any


def _row(baseline: str, normalize_advantages: str, loss_divisor: str, kl: str, **more: Any) -> dict[str, Any]:
    return dict(baseline=baseline, normalize_advantages=normalize_advantages, loss_divisor=loss_divisor, kl=kl, **more)


ALGORITHMS = {
    "reinforce": _row("batch", "none", "completions", "reward"),
    "rloo": _row("leave_one_out", "none", "completions", "reward"),
    "grpo": _row("group_mean", "group", "tokens", "loss"),
    "dr_grpo": _row("group_mean", "none", "max_length", "loss"),
    "dapo": _row("group_mean", "group", "tokens", "loss", epsilon_high=0.28, max_sampling_rounds=4),
    "gspo": _row(
        "group_mean", "group", "own_length", "loss",
        importance_sampling_level="sequence", epsilon=3e-4, epsilon_high=4e-4
    ),
    "cispo": _row("group_mean", "group", "tokens", "loss", ratio_cap=5.0),
    "remax": _row("greedy", "none", "completions", "reward"),
    "reinforce++": _row("none", "batch", "tokens", "reward"),
    "actor_critic": _row("value", "batch", "tokens", "reward", n_steps=16),
    "ppo": _row("value", "batch", "tokens", "reward", gae_lambda=0.95, num_iterations=3),
}  # fmt: skip

PRESET_SETTINGS = frozenset(name for row in ALGORITHMS.values() for name in row)
GROUP_BASELINES = ("leave_one_out", "group_mean")


def presets(given: dict[str, Any]) -> dict[str, Any]:
    """The algorithm's row, less the entries that the user's own settings have made idle."""
    row = {"epsilon": 0.2, **ALGORITHMS.get(str(given.get("algorithm", "rloo")), {})}
    chosen = row | given
    idle = []
    if chosen.get("baseline") != "value" or given.get("n_steps") is not None or given.get("gae_lambda") is not None:
        idle += ["n_steps", "gae_lambda"]
    if chosen.get("ratio_cap") is not None:
        idle += ["epsilon", "epsilon_high"]
    else:
        row.setdefault("epsilon_high", chosen["epsilon"])
    if chosen.get("beta", 0) in (0, "0"):
        idle.append("kl")
    if chosen.get("baseline") == "value":
        row["critic_learning_rate"] = 1e-3
    if chosen.get("baseline") == "moving_average":
        row["baseline_momentum"] = 0.9
    return {name: value for name, value in row.items() if name not in idle}
