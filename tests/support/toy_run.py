"""A task that a tiny model trains on in milliseconds, and readers for the run folder."""

import json
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from rlhf_reinforce import Config, Trainer

ROWS = [{"question": f"{'what is ' * (i % 3)}{i}+{i % 4}?", "answer": str(i + i % 4)} for i in range(10)]
HELD_OUT = [{"question": f"{i}-1?", "answer": str(i - 1)} for i in range(1, 6)]
SETTINGS = {
    "dtype": "float32",
    "lora_r": 2,
    "prompts_per_step": 4,
    "num_generations": 4,
    "max_completion_length": 8,
    "stop_tokens": list(".,?:+"),  # so that lengths are uneven
    "learning_rate": 0.003,
    "max_steps": 4,
}
SGD = {"optimizer": "sgd", "learning_rate": 0.02, "max_grad_norm": 0}
REWARD_FILE = """
import os, pathlib, time

def vowels(completions, trainer_state, **_):
    pathlib.Path(f"scored-by-{os.environ.get('RANK', 0)}").touch()
    if os.environ.get("STALL_AFTER") == str(trainer_state.global_step):
        pathlib.Path("stalled").touch()
        time.sleep(100)
    return [sum(letter in "aeiou" for letter in chat[0]["content"]) for chat in completions]
"""


def vowels(completions, **_):
    return [sum(letter in "aeiou" for letter in chat[0]["content"]) for chat in completions]


def has_vowel(completions, **_):
    return [float(count > 0) for count in vowels(completions)]


def toy(model_dir, rewards=vowels, rows=ROWS, held_out=None, callbacks=(), **settings):
    config = Config(**SETTINGS | settings)
    return Trainer(model_dir, rows, rewards, config, eval_dataset=held_out, callbacks=callbacks)


def write_recipe(folder, model_dir, **settings):
    """The same task as files."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for name, rows in [("train.jsonl", ROWS), ("held_out.jsonl", HELD_OUT)]:
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARD_FILE)
    files = {"model": model_dir, "dataset": "train.jsonl", "rewards": ["rewards.py:vowels"]}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(files | SETTINGS | settings))
    return str(folder / "recipe.yaml")


def lines(folder, name="metrics.jsonl"):
    """A log, less its timings."""
    records = map(json.loads, Path(folder, name).read_text().splitlines())
    return [{k: v for k, v in line.items() if "time" not in k and "second" not in k} for line in records]


def logged_steps(folder, metric="reward"):
    return [line["step"] for line in lines(folder) if metric in line]


def texts(folder):
    return [(s["step"], s["prompt"], [c["text"] for c in s["completions"]]) for s in lines(folder, "samples.jsonl")]


def saved_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def snapshot(folder):
    """Every name in the folder, with each file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten().double() for name in sorted(tensors)])


def state(trainer):
    """Weights, moments, critic, reference and baseline."""
    return flat(trainer.learner.state())


def saved_state(folder, step):
    return flat(load_file(Path(folder, f"checkpoint-{step}", "state.safetensors")))


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def at_step(step, act):
    """The usual reward, which also calls `act` during that step."""

    def vowels_(completions, trainer_state, **_):
        if trainer_state.global_step + 1 == step:
            act()
        return vowels(completions)

    return vowels_


def assert_resumes(model_dir, **settings):
    resumed, unbroken = toy(model_dir, output_dir="run", **settings), toy(model_dir, **settings)
    resumed.train(resume=True)
    folder = unbroken.train().folder
    assert torch.equal(state(resumed), state(unbroken))
    assert logged_steps("run") == logged_steps(folder)
    assert logged_steps("run", "eval_reward") == logged_steps(folder, "eval_reward")
