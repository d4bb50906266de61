"""The number of processes changes speed, and nothing else."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model

from rlhf_reinforce import Config, Trainer, UserError
from rlhf_reinforce.cli import main
from rlhf_reinforce.recipe import BUNDLED
from tests.support.launching import Job, accelerate_launch, free_port, ranks, torchrun
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.toy_run import (
    HELD_OUT,
    ROWS,
    SETTINGS,
    SGD,
    at_step,
    distance,
    flat,
    has_vowel,
    lines,
    logged_steps,
    saved_state,
    saved_steps,
    state,
    texts,
    toy,
    vowels,
    write_recipe,
)

CONFIGS = BUNDLED / "accelerate"


def rank_in_group(prompts, completions, **_):
    assert all(prompts[i] == prompts[i - i % 4] for i in range(len(prompts))) and len(prompts) % 4 == 0
    words = [chat[0]["content"] for chat in completions]
    return [sorted(words[i - i % 4 : i - i % 4 + 4]).index(word) for i, word in enumerate(words)]


def rare(completions, **_):
    return [float("a" in chat[0]["content"]) for chat in completions]


def first_row_only(question, completions, **_):
    pairs = zip(question, completions, strict=True)
    return [len(chat[0]["content"]) * (row == ROWS[0]["question"]) for row, chat in pairs]


SCENARIOS = {
    "rloo": {},
    "a token mean, in micro-batches": {"algorithm": "grpo", "micro_batch_tokens": 24, "prompts_per_step": 5},
    "fewer prompts than processes": {"prompts_per_step": 1, "num_generations": 8, "micro_batch_tokens": 1},
    "a baseline over the step": {"algorithm": "reinforce", "num_generations": 1, "prompts_per_step": 7},
    "dynamic sampling": {"algorithm": "dapo", "rewards": rare},
    "a critic, KL and mini-batches": {"algorithm": "ppo", "beta": 0.1, "num_minibatches": 2, "num_iterations": 2},
    "a critic and one prompt": {"algorithm": "actor_critic", "n_steps": 2, "prompts_per_step": 1},
    "KL in the loss": {"algorithm": "grpo", "beta": 0.5, "entropy_coef": 0.01},
    "a greedy baseline": {"algorithm": "remax"},
    "all weights": {"lora_r": 0},
    "a reward that ranks its group": {"rewards": rank_in_group},
    "one group with a gradient": {"rewards": first_row_only, "rows": ROWS[:4], "micro_batch_tokens": 1},
    "one prompt throughout": {"rows": ROWS[:1]},
    # Unclipped, ten steps of this size magnify rounding a thousandfold, even on one process.
    "a schedule": {"max_steps": 10, "warmup_steps": 3, "lr_scheduler_type": "cosine", "num_generations": 2}
    | {"max_grad_norm": 1},
}


def run_scenarios(model_dir):
    results = {}
    for name, settings in SCENARIOS.items():
        trainer = toy(model_dir, held_out=HELD_OUT[:2], eval_num_generations=4, **SGD | {"max_steps": 2} | settings)
        optimizers = trainer.learner.optimizers
        start = {part: flat(optimizer.weights) for part, optimizer in optimizers.items()}
        steps = [trainer.step() for _ in range(trainer.config.max_steps)]
        groups = [group for step in [*steps, trainer.evaluate()] for group in step.groups]
        results[name] = {
            "samples": [(group.prompt.ids, [c.ids for c in group.completions]) for group in groups],
            "advantages": [value for step in steps for group in step.advantages for value in group],
            "metrics": [{k: v for k, v in s.metrics.items() if "time" not in k and "second" not in k} for s in steps],
            "updates": {part: flat(optimizer.weights) - start[part] for part, optimizer in optimizers.items()},
        }
    return results


@pytest.fixture(scope="module")
def outcomes(model_dir, tmp_path_factory):
    """By number of processes, each rank's results."""
    found = {}
    for size in (1, 2, 3):
        with ranks(size, run_scenarios, model_dir, folder=tmp_path_factory.mktemp("ranks")) as jobs:
            found[size] = [job.result() for job in jobs]
    return found


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", SCENARIOS)
def test_any_number_of_processes_gives_the_same_samples_metrics_and_update(outcomes, name, size):
    alone, first = outcomes[1][0][name], outcomes[size][0][name]
    assert first["samples"] == alone["samples"]
    assert first["advantages"] == pytest.approx(alone["advantages"], abs=1e-4)
    assert first["metrics"] == [pytest.approx(step, rel=1e-4, abs=1e-5) for step in alone["metrics"]]
    for part, update in alone["updates"].items():
        assert distance(first["updates"][part], update) < 1e-4
        assert all(torch.equal(other[name]["updates"][part], first["updates"][part]) for other in outcomes[size])


def test_dynamic_sampling_really_drew_again(outcomes):
    assert outcomes[3][0]["dynamic sampling"]["metrics"][-1]["epoch"] > 2 * 4 / len(ROWS)


def test_processes_with_the_same_prompt_sample_different_completions(outcomes):
    step = outcomes[2][0]["one prompt throughout"]["samples"][:4]
    assert len({str(prompt) for prompt, _ in step}) == 1 and len({str(group) for _, group in step}) == 4


def test_the_schedule_advances_once_a_step_on_any_number_of_processes(outcomes):
    rates = [[step["learning_rate"] for step in outcomes[size][0]["a schedule"]["metrics"]] for size in (1, 2, 3)]
    assert rates[0] == rates[1] == rates[2]
    assert rates[0][:4] == pytest.approx([0.02 / 3, 0.04 / 3, 0.02, 0.02]) and 0 < rates[0][-1] < 0.002


def run_mishaps(model_dir):
    """What happens on one of two processes only. Each entry is a result, or the error that ended it."""
    rank, results = int(os.environ["RANK"]), {}

    def attempt(function):
        try:
            results[function.__name__] = function()
        except BaseException as error:
            results[function.__name__] = error

    @attempt
    def own_metric():
        def reward(completions, log_metric, **_):
            log_metric(f"on_{rank}", 10 + rank)
            log_metric(f"on_{rank}", 20 + rank)
            return vowels(completions)

        return toy(model_dir, reward).step().metrics

    @attempt
    def crash():
        def reward(completions, trainer_state, **_):
            if rank == 1 and trainer_state.global_step == 2:
                raise KeyError("no such judge")
            return vowels(completions)

        toy(model_dir, reward, output_dir="crash").train()

    @attempt
    def one_exits():
        toy(model_dir, at_step(3, sys.exit if rank else int), output_dir="one_exits").train()

    @attempt
    def what_rewards_see():
        seen = []

        def reward(completions, trainer_state, log_extra):
            seen.append(([line["step"] for line in trainer_state.log_history], trainer_state.is_world_process_zero))
            log_extra("unpicklable", [lambda: None] * len(completions))
            return [None if rank else 1] * len(completions)

        for steps in (1, 3):
            trainer = toy(model_dir, reward, output_dir="seen", max_steps=steps)
            trainer.train(resume=True)
        return seen[-1], trainer.history[-1]["unscored_ratio"]

    @attempt
    def missing_file():
        toy(model_dir, rows="absent.jsonl" if rank else ROWS)

    @attempt
    def other_data():
        toy(model_dir, rows=ROWS[rank:])

    @attempt
    def other_seed():
        toy(model_dir, seed=rank)

    @attempt
    def taken_folder():
        toy(model_dir, output_dir="crash").train()

    @attempt
    def unseeded_adapter():
        model = tiny_model()
        torch.manual_seed(rank)
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
        trainer = Trainer(model, ROWS, vowels, Config(**SETTINGS), tokenizer=tiny_tokenizer())
        trainer.step()
        return state(trainer)

    @attempt
    def bad_gradient():
        trainer = toy(model_dir)
        before = state(trainer)
        for weight in trainer.parts.policy.weights.values() if rank else ():
            weight.register_hook(lambda gradient: gradient * torch.nan)
        return trainer.step().metrics["skipped_updates"], torch.equal(state(trainer), before)

    @attempt
    def evaluating_callback():
        seen = []

        def callback(trainer, _):
            seen.append(len(trainer.evaluate().groups))
            return trainer.steps == 2

        return toy(model_dir, has_vowel, held_out=HELD_OUT, callbacks=[callback]).train().steps, seen

    @attempt
    def one_signal():
        def reward(completions, trainer_state, **_):
            if rank == 1 and trainer_state.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return vowels(completions)

        toy(model_dir, reward, output_dir="one_signal").train()

    @attempt
    def one_stalls():
        def reward(completions, trainer_state, **_):
            if trainer_state.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                while rank == 1:
                    signal.pause()
            return vowels(completions)

        toy(model_dir, reward, output_dir="one_stalls").train()

    return results


@pytest.fixture(scope="module")
def mishaps(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mishaps")
    with ranks(2, run_mishaps, model_dir, folder=folder) as jobs:
        first, second = (job.result() for job in jobs)
    return {name: (first[name], second[name]) for name in first} | {"folder": folder}


def test_a_metric_that_only_one_process_logs_gets_its_own_mean(mishaps):
    for metrics in mishaps["own_metric"]:
        assert (metrics["on_0"], metrics["on_1"]) == (15, 16)


def test_a_crash_on_one_process_ends_all_with_its_message_and_saves_the_last_step(mishaps):
    first, second = mishaps["crash"]
    assert isinstance(second, KeyError)
    assert isinstance(first, UserError) and str(first) == "Process 1 failed. KeyError: 'no such judge'"
    assert saved_steps(mishaps["folder"] / "crash") == [2]


def test_sys_exit_on_one_process_is_a_failure_of_all(mishaps):
    assert all("Reward `vowels_` called `sys.exit()`" in str(error) for error in mishaps["one_exits"])
    assert saved_steps(mishaps["folder"] / "one_exits") == [2]


def test_every_process_has_the_whole_history_and_counts_what_any_left_unscored(mishaps):
    assert mishaps["what_rewards_see"] == ((([1, 2], True), 0.5), (([1, 2], False), 0.5))


@pytest.mark.parametrize(
    "name, cause",
    [
        ("missing_file", "absent.jsonl"),
        ("other_data", "differ in `dataset`"),
        ("other_seed", "differ in `seed`"),
        ("taken_folder", "already holds a run"),
    ],
)
def test_a_mistake_on_one_process_is_reported_by_all(mishaps, name, cause):
    assert all(isinstance(error, UserError) and cause in str(error) for error in mishaps[name]), mishaps[name]


def test_processes_that_were_given_different_adapters_train_the_first_ones(mishaps):
    assert torch.equal(*mishaps["unseeded_adapter"])


def test_a_bad_gradient_on_one_process_is_skipped_by_all(mishaps):
    assert mishaps["bad_gradient"] == ((1, True), (1, True))


def test_a_callback_runs_once_can_evaluate_and_stops_every_process(mishaps):
    assert mishaps["evaluating_callback"] == ((2, [5, 5]), (2, []))


@pytest.mark.parametrize("name, steps", [("one_signal", ([1], [2])), ("one_stalls", ([1],))])
def test_a_signal_stops_every_process_and_saves(mishaps, name, steps):
    assert [(type(error), error.code) for error in mishaps[name]] == [(SystemExit, 143)] * 2
    assert saved_steps(mishaps["folder"] / name) == logged_steps(mishaps["folder"] / name)[-1:]
    assert saved_steps(mishaps["folder"] / name) in steps


LAUNCHED = SGD | {
    "algorithm": "ppo",
    "beta": 0.1,
    "eval_dataset": "held_out.jsonl",
    "eval_steps": 2,
    "output_dir": "run",
}
TRAIN = ("-m", "rlhf_reinforce", "train", "recipe.yaml")


@pytest.fixture(scope="module")
def assert_trained_as_alone(model_dir, tmp_path_factory):
    settings = {name: value for name, value in LAUNCHED.items() if name != "eval_dataset"}
    trainer = toy(model_dir, held_out=HELD_OUT, **settings | {"output_dir": tmp_path_factory.mktemp("alone")})
    start, alone = state(trainer), trainer.train().folder

    def check(folder):
        assert texts(folder) == texts(alone)
        assert lines(folder) == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in lines(alone)]
        assert distance(saved_state(folder, 4) - start, saved_state(alone, 4) - start) < 1e-4

    return check


def scorers(folder="."):
    return sorted(int(path.name[-1]) for path in Path(folder).glob("scored-by-*"))


def test_the_cpu_config_starts_three_processes_that_train_as_one(model_dir, assert_trained_as_alone):
    write_recipe(".", model_dir, **LAUNCHED)
    with Job(accelerate_launch, "--config_file", CONFIGS / "cpus.yaml", "--num_processes", 3, *TRAIN) as job:
        job.result()
    assert scorers() == [0, 1, 2] and "Running on 3 processes" in job.output
    assert job.output.count("Run folder") == job.output.count("Load the result") == 1
    assert_trained_as_alone("run")


def test_ctrl_c_under_torchrun_saves_and_the_run_resumes_on_one_process(model_dir, assert_trained_as_alone):
    recipe = write_recipe(".", model_dir, **LAUNCHED)
    with Job(torchrun, "--nproc_per_node", 2, *TRAIN, STALL_AFTER=2) as job:
        job.signal_when("stalled", signal.SIGINT)
        assert job.wait() != 0
    assert scorers() == [0, 1] and saved_steps("run") == [2], job.output
    main(["train", recipe, "--resume"])
    assert_trained_as_alone("run")


def test_sigterm_under_accelerate_saves_before_the_launcher_kills(model_dir):
    write_recipe(".", model_dir, **LAUNCHED)
    with Job(accelerate_launch, "--config_file", CONFIGS / "one_gpu.yaml", *TRAIN, STALL_AFTER=2) as job:
        job.signal_when("stalled", signal.SIGTERM)
        assert job.wait() == 143
    assert saved_steps("run") == [2] and "Step 2 is saved in run" in job.output


def test_two_machines_with_no_common_folder_resume_and_train_as_one(model_dir, assert_trained_as_alone):
    recipe, _ = (write_recipe(folder, model_dir, **LAUNCHED) for folder in ("first", "second"))
    main(["train", recipe, "--max_steps", "2", "--output_dir", "first/run"])
    launch = ["--config_file", CONFIGS / "machines.yaml", "--num_processes", 2, "--main_process_port", free_port()]
    with (
        Job(accelerate_launch, *launch, "--machine_rank", 0, *TRAIN, "--resume", folder="first") as first,
        Job(accelerate_launch, *launch, "--machine_rank", 1, *TRAIN, "--resume", folder="second") as second,
    ):
        first.result(), second.result()
    assert (scorers("first"), scorers("second")) == ([0], [1]) and not Path("second/run").exists()
    assert_trained_as_alone("first/run")


def test_a_launch_of_several_processes_that_starts_one_is_refused(model_dir):
    write_recipe(".", model_dir, **LAUNCHED)
    with Job(accelerate_launch, "--quiet", "--cpu", "--num_processes", 2, *TRAIN) as job:
        assert job.wait() != 0
    assert "would train alone" in job.output and not Path("run").exists()


@pytest.mark.parametrize("name", ["FSDP", "DEEPSPEED"])
def test_a_sharded_launch_is_refused_with_the_reason(model_dir, monkeypatch, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{name}", "true")
    with pytest.raises(UserError, match=f"{name}, which shards the model"):
        toy(model_dir)


def test_the_config_for_several_gpus_is_the_cpu_one_with_the_gpus_in_sight():
    cpus, gpus = (yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()) for name in ("cpus", "gpus"))
    assert cpus == gpus | {"gpu_ids": "-1,-1"}
