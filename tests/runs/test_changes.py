"""What a resume changed is on record, and "best" never compares two scales."""

from pathlib import Path

import pytest

from rlhf_reinforce import Config
from rlhf_reinforce.runs import Change, Checkpoint, Run, read_changes
from tests.support.toy_run import saved_steps

CONFIG = Config(output_dir="run", rewards=["math"], save_total_limit=1)


def leg(config, scores, saves=True):
    """Logs and saves each step's evaluation, and returns the steps that were the best when they were taken."""
    best = []
    with Run(config, True) as run:
        run.begin()
        for step, score in scores.items():
            run.log(step, {"eval_reward": score} if score else {"reward": 0})
            best += [step] * run.is_best(step)
            if saves:
                run.save(Checkpoint(step, {}, {}))
    return best


def test_each_scale_keeps_a_best_checkpoint_of_its_own():
    scaled = CONFIG.replace(rewards=[{"use": "math", "weight": 0.1}])
    assert leg(CONFIG, {1: 0.9, 2: 0.5}) == [1]
    assert leg(scaled, {3: 0.05, 4: 0.08, 5: 0.07}) == [3, 4]
    assert leg(scaled, {6: 0.075}) == [] and saved_steps("run") == [1, 4, 6]
    rewards = {"rewards": [CONFIG.rewards, scaled.rewards]}
    assert read_changes(Path("run")) == [Change(3, rewards, {"reward": 3, "eval_reward": 3})]


@pytest.mark.parametrize(
    "first, then, rescaled",
    [
        ({}, {"learning_rate": 0.1}, []),
        ({}, {"eval_rewards": ["length"]}, ["eval_reward"]),
        ({}, {"eval_rewards": ["math"], "rewards": ["math", "length"]}, ["reward"]),
        ({}, {"max_eval_prompts": 5}, ["eval_reward"]),
        ({}, {"max_completion_length": 9}, ["eval_reward"]),
        ({"rewards": ["/old/mine.py:good"]}, {"rewards": ["/new/mine.py:good"]}, []),
        ({"rewards": ["/old/mine.py:good"]}, {"rewards": ["/old/mine.py:other"]}, ["reward", "eval_reward"]),
    ],
)
def test_only_what_a_metric_depends_on_rescales_it(first, then, rescaled):
    leg(CONFIG.replace(**first), {1: 0.9})
    assert leg(CONFIG.replace(**then), {2: 0.5}) == [2] * ("eval_reward" in rescaled)
    (change,) = read_changes(Path("run"))
    assert change.settings.keys() == then.keys() and list(change.rescaled) == rescaled


def test_a_change_that_no_checkpoint_followed_is_forgotten_with_its_steps():
    leg(CONFIG, {1: 0.9})
    leg(CONFIG.replace(rewards=["length"]), {2: 0.5}, saves=False)
    assert leg(CONFIG, {2: 0.5}) == [] and read_changes(Path("run")) == []


def test_an_evaluation_that_is_made_up_for_belongs_to_the_new_scale():
    leg(CONFIG, {1: 0.5, 2: None})
    leg(CONFIG.replace(rewards=["length"]), {2: 90.0, 3: 80.0})
    assert saved_steps("run") == [1, 2, 3]
