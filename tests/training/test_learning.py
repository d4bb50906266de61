"""Every algorithm trains from a recipe, and raises the reward."""

import json
from pathlib import Path
from statistics import fmean

import pytest

from rlhf_reinforce.cli import main
from rlhf_reinforce.config.algorithms import ALGORITHMS
from tests.support.digits import RECIPE, REWARD
from tests.support.updates import make_trainer


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_raises_the_reward(algorithm, model_dir):
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"say {c}:"}) + "\n" for c in "abcdefgh"))
    Path("reward.py").write_text(REWARD)
    Path("recipe.yaml").write_text(RECIPE.format(model=model_dir, algorithm=algorithm))
    main(["train", "recipe.yaml"])
    rewards = [json.loads(line)["reward"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert fmean(rewards[:2]) < 0.4
    assert fmean(rewards[-3:]) > 0.7


def test_the_critic_learns_the_value_of_each_prompt():
    trainer = make_trainer(
        rewards=[lambda prompts: [float("what" in prompt) for prompt in prompts]],
        baseline="value",
        optimizer="adamw",
        learning_rate=0,
        critic_learning_rate=5e-3,
        max_completion_length=1,
    )
    losses = [trainer.step().metrics["value_loss"] for _ in range(40)]
    assert losses[0] == pytest.approx(1 / 3)
    assert losses[-1] < 0.01
