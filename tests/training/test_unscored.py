"""What a reward did not score punishes no one, and is counted and shown."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.cli import main
from rlhf_reinforce.rewards.results import combined
from tests.support.toy_run import HELD_OUT, toy, write_recipe


def repeating(*values, name, weight=1):
    """A reward that gives every group the same values."""
    return {"use": lambda finished: list(values) * (len(finished) // len(values)), "name": name, "weight": weight}


STEADY, PATCHY = repeating(1, name="steady"), repeating(None, 1.5, 1.5, 1.5, name="patchy")


def test_a_reward_gives_no_advantage_to_a_completion_that_it_did_not_score(model_dir):
    step = toy(model_dir, [STEADY, repeating(None, 0, 3, 6, name="patchy")]).step()
    assert step.advantages[0] == pytest.approx([0, -4, 0, 4])
    assert step.groups[0].scores[0].parts == {"steady": 1, "patchy": None}
    shares = [step.metrics[f"{prefix}unscored_ratio"] for prefix in ("", "rewards/steady/", "rewards/patchy/")]
    assert shares == [0, 0, 0.25] and step.metrics["rewards/patchy/mean"] == 3


def test_the_zero_rule_counts_a_missing_value_as_zero(model_dir):
    assert toy(model_dir, [STEADY, PATCHY], missing_reward="zero").step().advantages[0] == [-1.5, 0.5, 0.5, 0.5]


@given(st.floats(-9, 9), st.floats(-9, 9), st.integers(1, 9))
def test_a_gap_among_equal_values_leaves_the_group_exactly_equal(value, weight, others):
    rows = [[1.0, None]] + [[1.0, value]] * others
    assert len({tokens[0] for tokens, _ in combined(rows, [1, weight], [1] * len(rows), "mean")}) == 1


def test_the_mean_of_a_per_token_rewards_totals_stands_in_at_the_last_token():
    rows = [[0.0, None], [0.0, [1.0, 2.0]], [0.0, [5.0]], [None, None]]
    expected = [([0, 0, 8], True), ([2, 4], False), ([10], False), (None, False)]
    assert combined(rows, [1, 2], [3, 2, 1, 1], "mean") == expected


def test_a_reward_that_skips_a_whole_group_adds_nothing_to_it(model_dir):
    step = toy(model_dir, [STEADY, repeating(*[None] * 4, *[2] * 4, name="other task")]).step()
    assert [group.totals for group in step.groups[:2]] == [[1] * 4, [3] * 4]


def test_a_reward_that_is_only_logged_does_not_hide_an_outage(model_dir):
    metrics = toy(model_dir, [repeating(None, name="judge"), STEADY | {"weight": 0}]).step().metrics
    assert metrics["unscored_ratio"] == metrics["rewards/judge/unscored_ratio"] == 1 and "reward" not in metrics


@pytest.mark.parametrize("others", [[], [STEADY]], ids=["alone", "beside another"])
def test_a_greedy_completion_that_was_not_scored_pushes_its_group_nowhere(model_dir, others):
    step = toy(model_dir, [*others, repeating(-1, -2, -3, -6, None, name="judge")], baseline="greedy").step()
    assert step.advantages[0] == pytest.approx([2, 1, 0, -3]) and step.metrics["unscored_ratio"] == 0


def test_a_value_that_was_filled_in_is_no_pass(model_dir):
    rewards = [repeating(0, name="steady"), repeating(None, None, 1, 0, name="judge")]
    metrics = toy(model_dir, rewards, held_out=HELD_OUT, eval_num_generations=4).evaluate().metrics
    assert {name: value for name, value in metrics.items() if "pass@" in name} == {"eval_pass@1": 0.5, "eval_pass@2": 1}
    assert metrics["eval_reward"] == metrics["eval_rewards/judge/unscored_ratio"] == 0.5


@pytest.mark.parametrize(
    "asked, rule, rewards", [({}, "zero", 2.125), ({"missing_reward": "mean"}, "mean", 2.5)], ids=["kept", "changed"]
)
def test_a_resumed_run_keeps_its_rule_unless_another_is_named(model_dir, asked, rule, rewards):
    toy(model_dir, [STEADY, PATCHY], missing_reward="zero", output_dir="run", max_steps=1).train()
    for steps in (2, 3):
        resumed = toy(model_dir, [STEADY, PATCHY], output_dir="run", max_steps=steps, **asked)
        resumed.train(resume=True)
        assert resumed.config.missing_reward == rule and resumed.history[-1]["reward"] == rewards


SOME = """
def some(answer): return [1 if each == "0" else None for each in answer]
def every(answer): return [1] * len(answer)
def none(answer): return [None] * len(answer)
"""


@pytest.mark.parametrize(
    "command, rewards, printed",
    [
        ("eval", ["some"], r"reward .*1\.000.*80% unscored"),
        ("eval", ["every", "some"], r"rewards/some/mean +1\.000.*80% unscored"),
        ("eval", ["none"], r"reward .*none.*100% unscored"),
        ("train", ["some"], r"reward .*1\.000.*80% unscored.*1\.000.*80% unscored"),
        ("check", ["none"], r"mean reward: none.*100% unscored"),
        ("check", ["every", "none"], r"mean reward: 1\n.*`none` left unscored: 100%"),
    ],
)
def test_the_commands_print_the_unscored_share_beside_each_mean(model_dir, capsys, command, rewards, printed):
    Path("some.py").write_text(SOME)
    rewards = [f"some.py:{name}" for name in rewards]
    main([command, write_recipe(".", model_dir, rewards=rewards, eval_dataset="held_out.jsonl", max_steps=1)])
    assert re.search(printed, capsys.readouterr().out)
