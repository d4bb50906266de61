import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce import Config
from rlhf_reinforce.runs import diagnose
from rlhf_reinforce.runs.changes import Change
from rlhf_reinforce.runs.diagnosis import Watch
from tests.support.curves import constant, history, ramp, through

CONFIG = Config(max_completion_length=40, max_steps=120)
LEARNS = ramp(0.1, 0.8, 60)
COLLAPSES = through((1, 0.1), (40, 0.8), (60, 0.8), (70, 0.1))


def between(first, last, during, otherwise):
    return lambda step: during if first <= step <= last else otherwise


def holding(lines, config=CONFIG):
    return [finding.name for finding in diagnose(lines, config) if finding.over is None]


@pytest.mark.parametrize("top", [0.85, 1.0])
@pytest.mark.parametrize("steps", [30, 60])
def test_a_healthy_run_raises_nothing_even_on_its_plateau(steps, top):
    for seed in range(15):
        curves = {"cut": ramp(0.9, 0.15, 15), "entropy": ramp(1.0, 0.1, steps), "kl": ramp(0, 0.8, steps)}
        assert diagnose(history(ramp(0.05, top, steps), seed=seed, **curves), CONFIG) == []


def test_a_long_noisy_plateau_after_a_quick_rise_is_no_fault():
    for seed in range(2):
        lines = history(ramp(0.3, 0.7, 10), steps=2000, seed=seed, entropy=ramp(1.0, 0.1, 30))
        assert diagnose(lines, Config(max_steps=2000)) == []


def test_cut_off_completions_are_no_fault_while_they_learn():
    assert diagnose(history(ramp(0.1, 0.9, 25), cut=lambda _: 1.0), CONFIG) == []


def test_groups_of_one_are_not_mistaken_for_equal_rewards():
    config = Config(algorithm="reinforce", num_generations=1)
    assert holding(history(lambda _: 0.5, group=1), config) == ["flat"]
    assert [finding.name for finding in diagnose(history(lambda _: 0.0, group=1), config)] == ["no_signal"]


@pytest.mark.parametrize(
    ("name", "setting", "curves"),
    [
        ("no_signal", "rewards", {"accuracy": lambda _: 0.0}),
        ("no_signal", "dataset", {"accuracy": lambda _: 1.0}),
        ("cut_off", "max_completion_length", {"accuracy": lambda _: 0.15, "cut": lambda _: 0.85}),
        ("cut_off", "stop_tokens", {"accuracy": ramp(0.1, 0.6, 20), "cut": ramp(0.0, 0.9, 90)}),
        ("entropy_collapse", "learning_rate", {"accuracy": lambda _: 0.3, "entropy": ramp(1.0, 0.02, 10)}),
        ("kl_runaway", "beta", {"accuracy": lambda _: 0.3, "kl": lambda step: 0.01 * 1.1**step}),
        ("overfitting", "rewards", {"accuracy": ramp(0.3, 0.9, 100), "held_out": ramp(0.6, 0.1, 100)}),
        ("flat", "learning_rate", {"accuracy": constant(0.3)}),
        ("collapse", "learning_rate", {"accuracy": COLLAPSES}),
        ("collapse", "learning_rate", {"accuracy": through((15, 0.7), (40, 0.2))}),
        ("skipped_updates", "dtype: float32", {"accuracy": constant(0.3), "skipped_updates": constant(1)}),
        ("unscored", "rewards", {"accuracy": LEARNS, "unscored_ratio": constant(0.4)}),
        ("unscored", "rewards", {"accuracy": constant(0), "reward": constant(None), "unscored_ratio": constant(1)}),
        ("silent_reward", "judge", {"accuracy": LEARNS, "rewards/judge/unscored_ratio": between(50, 120, 1, 0)}),
    ],
)
def test_each_fault_is_named_once_with_a_setting_to_change(name, setting, curves):
    for seed in range(5):
        (finding,) = diagnose(history(**curves, seed=seed), CONFIG)
        assert finding.name == name and f"`{setting}`" in finding.message and finding.over is None


def test_a_fall_to_nothing_is_named_along_with_the_signal_that_it_took_away():
    for seed in range(5):
        assert holding(history(between(1, 29, 0.6, 0), constant(0.5), seed=seed)) == ["collapse", "no_signal"]


@pytest.mark.parametrize(
    ("name", "recovery", "curves"),
    [
        ("no_signal", 30, {"accuracy": through((30, 0), (60, 0.7))}),
        ("no_signal", 30, {"accuracy": between(1, 30, 0, 1)}),
        ("flat", 75, {"accuracy": through((75, 0.2), (90, 0.8))}),
        ("collapse", 80, {"accuracy": through((1, 0.1), (30, 0.8), (50, 0.8), (55, 0.1), (80, 0.1), (90, 0.8))}),
        ("cut_off", 40, {"accuracy": through((40, 0.1), (70, 0.8)), "cut": between(1, 40, 0.9, 0.1)}),
        ("cut_off", 40, {"accuracy": through((40, 0.1), (70, 0.8)), "cut": constant(0.9)}),
        ("entropy_collapse", 40, {"accuracy": through((40, 0.1), (70, 0.8)), "entropy": ramp(1, 0.02, 10)}),
        ("kl_runaway", 40, {"accuracy": through((40, 0.1), (70, 0.8)), "kl": between(10, 40, 3, 0.1)}),
        ("skipped_updates", 40, {"accuracy": LEARNS, "skipped_updates": between(20, 40, 1, 0)}),
        ("unscored", 40, {"accuracy": LEARNS, "unscored_ratio": between(11, 40, 1, 0)}),
        ("silent_reward", 40, {"accuracy": LEARNS, "rewards/judge/unscored_ratio": between(11, 40, 1, 0)}),
        ("overfitting", 60, {"accuracy": LEARNS, "held_out": through((1, 0.6), (30, 0.1), (60, 0.1), (70, 0.7))}),
    ],
)
def test_a_fault_that_passes_is_said_once_and_then_marked_as_over(name, recovery, curves):
    for seed in range(5):
        watch = Watch(dict(CONFIG))
        found, over = (news for line in history(**curves, seed=seed) for news in watch.see(line))
        assert (found.name, found.over) == (name, None) and watch.findings == [over]
        assert over.step == found.step <= recovery < over.over <= recovery + 30
        assert over.message.startswith(f"Over since step {over.over}: ")


def test_a_fault_that_comes_back_holds_again():
    lines = history(LEARNS, skipped_updates=lambda step: int(10 < step < 30 or step > 100))
    assert [(finding.step, finding.over) for finding in diagnose(lines, CONFIG)] == [(105, None)]


def test_a_slow_rise_gets_half_of_the_run_to_show():
    lines = history(constant(0.3), steps=60)
    assert holding(lines, Config(max_steps=60)) == ["flat"] and holding(lines, Config(max_steps=200)) == []


@pytest.mark.parametrize(
    ("accuracy", "verdict"), [(constant(0.3), "Too few steps for a full diagnosis."), (LEARNS, "No fault diagnosed.")]
)
def test_a_run_that_may_yet_prove_flat_is_not_called_free_of_faults(accuracy, verdict):
    watch = Watch(dict(CONFIG))
    assert not [news for line in history(accuracy, steps=40) for news in watch.see(line)]
    assert watch.verdict() == verdict


def test_a_rising_evaluation_outweighs_a_flat_training_reward():
    assert holding(history(constant(0.3), held_out=ramp(0.2, 0.7, 50))) == []


@pytest.mark.parametrize(("scale", "offset"), [(1.2, 1000), (1e-6, 0), (1, -1e6)])
def test_the_scale_of_the_reward_changes_nothing(scale, offset):
    def scaled(line):
        return line | {"reward": offset + scale * line["reward"], "reward_std": scale * line["reward_std"]}

    for accuracy, expected in [(LEARNS, []), (constant(0.3), ["flat"]), (COLLAPSES, ["collapse"])]:
        assert holding([scaled(line) for line in history(accuracy) if "reward" in line]) == expected


def test_a_few_unscored_completions_a_few_skips_and_a_reward_for_some_prompts_are_no_fault():
    curves = {"unscored_ratio": constant(0.1), "rewards/code/unscored_ratio": constant(0.9)}
    assert diagnose(history(LEARNS, **curves, skipped_updates=lambda step: int(step % 7 == 0)), CONFIG) == []
    assert diagnose(history(LEARNS, skipped_updates=constant(1)), CONFIG.replace(num_minibatches=4)) == []


def test_an_evaluation_that_is_mostly_unscored_is_named_until_one_is_whole():
    lines = [{"step": step, "eval_reward": 1.0, "eval_unscored_ratio": share} for step, share in [(0, 28 / 30), (9, 0)]]
    (finding,) = diagnose(lines[:1], CONFIG)
    assert finding.name == "unscored_evaluation" and "93%" in finding.message
    assert diagnose(lines, CONFIG)[0].over == 9


def test_missing_values_are_passed_over_and_a_reward_models_run_raises_nothing():
    lines = [{"step": step, "reward": step % 2 or None, "entropy": None, "loss": 1.0} for step in range(1, 60)]
    assert holding([*lines, {"step": 60, "eval_reward": 0.5}, {"step": 61, "eval_reward": None}], {}) == ["flat"]
    assert diagnose([{"step": step, "loss": 0.7, "accuracy": 0.5} for step in range(1, 60)], {}) == []


def test_rewards_are_not_compared_across_a_resume_that_changed_them():
    accuracy = through((1, 0.5), (30, 0.9), (60, 0.9), (61, 0.1), (120, 0.5))
    assert "collapse" in holding(history(accuracy, steps=80))
    assert diagnose(history(accuracy), CONFIG, [Change(61, {}, {"reward": 61, "eval_reward": 61})]) == []

    lines = history(ramp(0.1, 0.9, 120), held_out=between(0, 60, 0.8, 0.2))
    assert holding(lines) == ["overfitting"]
    assert diagnose(lines, CONFIG, [Change(61, {}, {"eval_reward": 61})]) == []


def test_a_fault_that_outlasts_a_change_of_the_rewards_is_found_again():
    changes = [Change(31, {}, {"reward": 31})]
    (before,) = diagnose(history(constant(0), steps=35), CONFIG, changes)
    (again,) = diagnose(history(constant(0), steps=40), CONFIG, changes)
    assert (before.step, before.over, again.step, again.over) == (10, 31, 40, None)


def test_a_mostly_unscored_evaluation_is_no_peak_to_fall_from():
    lines = history(ramp(0.1, 0.9, 120), held_out=between(10, 10, 1.0, 0.4))
    assert holding(lines) == ["overfitting"]
    next(line for line in lines if line.get("eval_reward") == 1)["eval_unscored_ratio"] = 0.9
    assert holding(lines) == []


SHARES = ("frac_reward_zero_std", "completions/clipped_ratio", "unscored_ratio", "rewards/a/unscored_ratio")
SIZES = ("reward", "reward_std", "entropy", "kl", "skipped_updates", "eval_reward", "eval_reward_low")
METRICS = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(SHARES, st.sampled_from([None, 0, 0.5, 1]))
    | dict.fromkeys(SIZES, st.sampled_from([None, 0, 1e-30, 2, 3e38, -3e38])),
)


@given(st.lists(st.tuples(METRICS, st.integers(1, 30)), max_size=8), st.integers(1, 60))
def test_no_series_of_metrics_can_make_the_diagnosis_end_a_run(stretches, change):
    series = [metrics for metrics, length in stretches for _ in range(length)]
    lines = [
        {"step": step} | {name: value for name, value in metrics.items() if name.startswith("eval_") == evaluated}
        for step, metrics in enumerate(series, 1)
        for evaluated in (False, True)
    ]
    for finding in diagnose(lines, CONFIG, [Change(change, {}, {"reward": change, "eval_reward": change})]):
        assert finding.step <= (finding.over or len(series)) <= len(series) and "nan" not in finding.message.split()


def test_a_fall_late_in_a_long_run_is_found_soon():
    lines = history(through((1, 0.1), (40, 0.8), (903, 0.8), (904, 0.1)), steps=950)
    (finding,) = diagnose(lines, Config(max_steps=1000))
    assert finding.name == "collapse" and 904 < finding.step <= 920
