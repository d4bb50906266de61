"""Times what surrounds the training steps: evaluation, start-up, large data, checkpoints and the report.

    python -m benchmarks.chores --gsm8k train.jsonl [eval] [start-up] [folder]

Where there is a peer, each side runs in a fresh process, and they take turns. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter, time

import torch

from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.engine.model.precision import pick_dtype
from rlhf_reinforce.recipe import load_recipe
from rlhf_reinforce.runs import write_report

REPEATS = 3
# Each prints its seconds and tokens. `generate` gets the base model, with no adapter to slow it, and one batch.
EVAL = """
import json, time
from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.recipe import load_recipe
trainer = Trainer(config=load_recipe("quickstart", Config, **{settings!r}))
started = time.perf_counter()
groups = trainer.evaluate().groups
print(time.perf_counter() - started, sum(len(group.completions[0].ids) for group in groups))
config, dtype = trainer.config, str(trainer.parts.policy.dtype).removeprefix("torch.")
with open({job!r}, "w") as file:
    json.dump([config.model, dtype, config.max_completion_length, [group.prompt.ids for group in groups]], file)
"""
GENERATE = """
import json, time
from transformers import AutoModelForCausalLM, AutoTokenizer
name, dtype, length, prompts = json.load(open({job!r}))
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
batch = tokenizer.pad(dict(input_ids=prompts), return_tensors="pt")
model.generate(batch["input_ids"][:2, -8:], max_new_tokens=4)  # as warm as our self-check leaves the model
started = time.perf_counter()
out = model.generate(**batch, do_sample=False, max_new_tokens=length)
ended = (out[:, batch["input_ids"].shape[1] :] == tokenizer.eos_token_id).cumsum(1).cumsum(1)
print(time.perf_counter() - started, int((ended <= 1).sum()))
"""
# Each prints the time of day at which its first step begins, and ends there.
STOP = """
import os, time
def stop(*_, **__):
    print("\\n", time.time(), flush=True)
    os._exit(0)
"""
OURS = """
from rlhf_reinforce import Config, Trainer
Trainer.step = stop
Trainer({model!r}, {data!r}, ["math"], Config(output_dir={folder!r})).train()
"""
TRL = """
from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
GRPOTrainer.training_step = stop
rows = load_dataset("json", data_files={data!r}, split="train", cache_dir={folder!r})
rows = rows.rename_column("question", "prompt")
settings = GRPOConfig(output_dir={folder!r}, use_cpu=True, model_init_kwargs=dict(dtype={dtype!r}))
lora = LoraConfig(r=16, target_modules="all-linear")
GRPOTrainer({model!r}, lambda **_: [], settings, rows, peft_config=lora).train()
"""


def timed(work):
    started = perf_counter()
    result = work()
    return perf_counter() - started, result


def numbers_from(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def spread(values, unit=" s", digits=1):
    return f"{median(values):.{digits}f}{unit} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def evaluation(gsm8k, folder):
    longer = {"dataset": str(gsm8k), "eval_split": None, "max_completion_length": 128, "max_eval_prompts": 32}
    cases = {
        "200 word problems, 40 tokens": {},
        "32 GSM8K problems, 128 tokens": longer,
        "64 GSM8K problems, 256 tokens": longer | {"max_completion_length": 256, "max_eval_prompts": 64},
    }
    for name, settings in cases.items():
        codes = [code.format(settings=settings, job=str(folder / "job.json")) for code in (EVAL, GENERATE)]
        runs = [[*numbers_from(codes[0]), *numbers_from(codes[1])] for _ in range(REPEATS)]
        ours, _, plain, _ = zip(*runs, strict=True)
        ratios = [(b / b_tokens) / (a / a_tokens) for a, a_tokens, b, b_tokens in runs]
        print(f"eval, {name}: {spread(ours)} against {spread(plain)}, {spread(ratios, '×', 2)} per token", flush=True)


def start_up(model, gsm8k, folder):
    dtype = str(pick_dtype("auto", torch.device("cpu"), torch.bfloat16)).removeprefix("torch.")  # as ours picks it

    def seconds(code, data):
        with tempfile.TemporaryDirectory() as own:  # so that no data is cached
            started = time()
            return numbers_from(STOP + code.format(model=model, data=str(data), folder=own, dtype=dtype))[0] - started

    million, rows = folder / "million.jsonl", [json.loads(line) for line in gsm8k.read_bytes().splitlines()]
    with million.open("w") as file:  # no question or answer is there twice
        for index, row in enumerate(islice(cycle(rows), 1_000_000)):
            file.write(json.dumps({name: f"{index}. {text}" for name, text in row.items()}) + "\n")
    for data in (gsm8k, million):
        ours, trl = zip(*([seconds(OURS, data), seconds(TRL, data)] for _ in range(REPEATS)), strict=True)
        print(f"start-up, {data.name}: {spread(ours)} against {spread(trl)}", flush=True)


def run_folder(config, folder):
    config = config.replace(max_steps=1, eval_split=None, output_dir=folder / "run")
    marks = []
    Trainer(config=config, callbacks=[lambda *_: marks.append(perf_counter())]).train()
    print(f"checkpoint, final/ and report: {perf_counter() - marks[0]:.1f} s")
    trainer = Trainer(config=config)
    print(f"resume, final/ and report: {timed(lambda: trainer.train(resume=True))[0]:.1f} s")
    for name in ("metrics.jsonl", "samples.jsonl"):
        lines = [json.loads(line) for line in (folder / "run" / name).read_text().splitlines()]
        with (folder / "run" / name).open("w") as file:
            file.writelines(json.dumps(line | {"step": step}) + "\n" for step in range(1, 10_001) for line in lines)
    print(f"report of 10,000 steps: {timed(lambda: write_report([folder / 'run']))[0]:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, required=True)
    parser.add_argument("only", nargs="*", help="any of eval, start-up and folder; by default all")
    given, config = parser.parse_args(), load_recipe("quickstart", Config)
    with tempfile.TemporaryDirectory() as folder:
        chores = {
            "eval": lambda: evaluation(given.gsm8k.resolve(), Path(folder)),
            "start-up": lambda: start_up(config.model, given.gsm8k, Path(folder)),
            "folder": lambda: run_folder(config, Path(folder)),
        }
        for name in given.only or chores:
            chores[name]()


if __name__ == "__main__":
    main()
