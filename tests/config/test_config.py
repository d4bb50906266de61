"""Settings mean what they say, or are refused with the reason."""

import pickle
from copy import deepcopy

import pytest
import yaml

from rlhf_reinforce import Config, UserError
from rlhf_reinforce.config.algorithms import ALGORITHMS
from rlhf_reinforce.recipe import BUNDLED, load_recipe


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"lora_r": 0, "lora_alpha": 8}, "`lora_alpha` has no effect at `lora_r: 0`"),
        ({"lora_r": 0, "lora_target_modules": ["q_proj"]}, "`lora_target_modules` has no effect"),
        ({"lora_r": 0, "adapter": "folder"}, "`adapter` goes on training LoRA weights"),
        ({"optimizer": "sgd", "weight_decay": 0.1}, "`weight_decay` needs `optimizer: adamw`"),
        ({"eval_size": 5, "eval_dataset": "a.jsonl"}, "`eval_size` splits"),
        ({"eval_size": 5, "eval_split": "test"}, "`eval_size` splits"),
        ({"warmup_steps": 11, "max_steps": 10}, r"`warmup_steps` \(11\) is more than `max_steps` \(10\)"),
        ({"algorithm": "gpro"}, "`algorithm` must be one of .* Did you mean `g..o`"),
        ({"baseline_momentum": 0.5}, "`baseline_momentum` has no effect without `baseline: moving_average`"),
        ({"baseline": "moving_average", "baseline_momentum": None}, "`baseline_momentum` needs a value"),
        ({"critic_learning_rate": 0.1}, "`critic_learning_rate` has no effect without `baseline: value`"),
        ({"algorithm": "ppo", "critic_learning_rate": None}, "`critic_learning_rate` needs a value"),
        ({"kl": "loss"}, "`kl` has no effect without `beta` above 0"),
        ({"beta": 0.1, "kl": None}, "`kl` needs a value"),
        ({"algorithm": "cispo", "epsilon": 0.1}, "`epsilon` has no effect without `ratio_cap: null`"),
        ({"ratio_cap": 2, "epsilon_high": 0.1}, "`epsilon_high` has no effect"),
        ({"epsilon": None}, "`epsilon` needs a value"),
        ({"epsilon_high": None}, "`epsilon_high` needs a value"),
        ({"n_steps": 4}, "`n_steps` bootstraps from a critic"),
        ({"gae_lambda": 0.9}, "`gae_lambda` bootstraps from a critic"),
        ({"algorithm": "ppo", "n_steps": 4, "gae_lambda": 0.9}, "two ways to bootstrap"),
        ({"num_generations": 1}, "`num_generations` must be at least 2. `algorithm: reinforce` works with 1"),
        ({"algorithm": "grpo", "num_generations": 1}, "`num_generations` must be at least 2"),
        ({"algorithm": "reinforce", "num_generations": 1, "prompts_per_step": 1}, "Raise `prompts_per_step`"),
        ({"algorithm": "grpo", "baseline": "none"}, "`normalize_advantages: group` needs `baseline: "),
        ({"algorithm": "remax", "num_generations": 1, "max_sampling_rounds": 2}, "`max_sampling_rounds` replaces"),
        ({"num_minibatches": 4, "prompts_per_step": 3}, "`num_minibatches` can be at most 3"),
        ({"overlong_buffer": 9, "max_completion_length": 8}, r"at most `max_completion_length` \(8\)"),
        ({"eval_temperature": 0, "eval_num_generations": 2}, "needs `eval_temperature` above 0"),
        ({"lerning_rate": 1}, "Unknown setting `lerning_rate`. Did you mean `learning_rate`"),
        ({"temperature": 0}, "`temperature` is 0. It should be greater than 0"),
        ({"learning_rate": float("nan")}, "`learning_rate` is nan"),
        ({"max_steps": 2.5}, "`max_steps` is 2.5"),
        ({"dtype": "float16"}, "`dtype` is 'float16'. It should be 'auto', 'float32' or 'bfloat16'"),
        ({"baseline": "mean"}, "`baseline` is 'mean'. It should be .*'group_mean'.* or a valid number"),
    ],
)
def test_a_contradiction_or_a_bad_value_is_refused_with_the_field_and_the_fix(settings, message):
    with pytest.raises(UserError, match=message):
        Config(**settings)


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(UserError, match="(?s)`seed`.*`gamma`"):
        Config(seed=-1, gamma=2)


def test_the_defaults_are_the_documented_ones():
    expected = {"algorithm": "rloo", "lora_r": 16, "lora_alpha": 32, "max_grad_norm": 1, "temperature": 1, "beta": 0}
    expected |= {"warmup_steps": 0, "entropy_coef": 0, "mask_truncated_completions": False}
    assert Config().model_dump(include=set(expected)) == expected
    assert Config(lora_r=0).learning_rate < Config().learning_rate == Config(lora_r=0, learning_rate=5e-5).learning_rate


def test_every_setting_has_a_line_of_help():
    assert all(field.description.endswith(".") for field in Config.model_fields.values())


@pytest.mark.parametrize(
    "changes", [{}, {"beta": 0.1}, {"lora_r": 0, "learning_rate": 5e-5}, {"loss_divisor": "tokens"}]
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_resolved_settings_load_back_as_they_are(tmp_path, algorithm, changes):
    config = Config(algorithm=algorithm, **changes)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump()))
    assert load_recipe("config.yaml", Config) == config == config.replace()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_changing_the_algorithm_brings_its_presets(algorithm):
    for other in ALGORITHMS:
        assert Config(algorithm=other, beta=0.1).replace(algorithm=algorithm) == Config(algorithm=algorithm, beta=0.1)


def test_an_overridden_preset_outlasts_other_changes():
    config = Config(algorithm="grpo", normalize_advantages="none").replace(algorithm="dapo", seed=1)
    assert (config.normalize_advantages, config.epsilon_high) == ("none", 0.28)


def test_launcher_configs_are_not_offered_as_recipes():
    assert (BUNDLED / "accelerate" / "cpus.yaml").is_file()
    with pytest.raises(UserError, match="No recipe file `cpus`"):
        load_recipe("cpus", Config)


@pytest.mark.parametrize(
    "vary",
    [
        lambda config, changes: config.replace(**changes),
        lambda config, changes: config.model_copy(update=changes),
        lambda config, changes: config.__replace__(**changes),  # `copy.replace`, from Python 3.13
        lambda config, changes: Config(**config.model_dump(exclude_unset=True) | changes),
        lambda config, changes: pickle.loads(pickle.dumps(deepcopy(config))).replace(**changes),
    ],
    ids=["replace", "model_copy", "copy.replace", "given settings", "after pickling"],
)
def test_every_kind_of_copy_follows_its_algorithm_and_is_checked(vary):
    config = Config(algorithm="grpo", beta=0.1, seed=3)
    assert vary(config, {"algorithm": "rloo"}) == Config(algorithm="rloo", beta=0.1, seed=3)
    assert vary(config, {"lora_r": 0}).learning_rate == Config(lora_r=0).learning_rate
    with pytest.raises(UserError, match="Did you mean `learning_rate`"):
        vary(config, {"lerning_rate": 1})


def test_a_given_value_outlasts_a_change_even_if_it_equals_a_preset():
    config = Config(algorithm="grpo", loss_divisor="tokens", learning_rate=5e-5).replace(algorithm="rloo", lora_r=0)
    assert (config.baseline, config.loss_divisor, config.learning_rate) == ("leave_one_out", "tokens", 5e-5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_whole_dump_loads_back_but_not_under_another_algorithms_name(algorithm):
    dump, other = Config(algorithm=algorithm, beta=0.1).model_dump(), "grpo" if algorithm == "rloo" else "rloo"
    assert Config(**dump) == Config(algorithm=algorithm, beta=0.1)
    with pytest.raises(UserError, match=f'config.replace.algorithm="{other}"'):
        Config(**dump | {"algorithm": other})
