"""Times one tool on one workload, in a process of its own so that peak memory is its own. Prints a line of JSON."""

import json
import os
import random
import resource
import sys
import tempfile
import time
from functools import partial

import torch

from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.engine.model.precision import pick_dtype
from rlhf_reinforce.rewards import math_reward

from .workloads import GPU_WORKLOADS, WORKLOADS, build

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def ours(model, tokenizer, rows, reward, config, on_step):
    def callback(trainer, metrics):
        on_step(metrics["time/sampling"])

    trainer = Trainer(model, rows, [reward], config, tokenizer=tokenizer, callbacks=[callback])
    on_step(None)
    trainer.train()
    return trainer.parts.policy.backend.description


def trl(model, tokenizer, rows, reward, config, on_step, per_pass=8):
    """TRL set up for speed: no checkpointing, autocast, and passes of several completions (or TRL_PER_PASS)."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

    micro_batch = max(1, min(32, 8192 // config.max_completion_length)) if DEVICE.type == "cuda" else per_pass
    micro_batch = int(os.environ.get("TRL_PER_PASS", micro_batch))
    kind, settings = (RLOOTrainer, RLOOConfig) if config.algorithm == "rloo" else (GRPOTrainer, GRPOConfig)
    arguments = settings(
        output_dir=config.output_dir,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.prompts_per_step * config.num_generations // micro_batch,
        num_generations=config.num_generations,
        max_completion_length=config.max_completion_length,
        max_steps=config.max_steps,
        learning_rate=config.learning_rate,
        lr_scheduler_type="constant",
        beta=config.beta,
        seed=config.seed,
        bf16=config.dtype == "bfloat16",
        use_cpu=DEVICE.type == "cpu",
        activation_checkpointing=False,
        disable_dropout=True,
        save_steps=config.save_steps,
        report_to="none",
        disable_tqdm=True,
        **trl_settings(config),
    )
    sampling, generate = [0.0], model.generate

    def timed_generate(*args, **kwargs):
        started = clock()
        out = generate(*args, **kwargs)
        sampling[0] = clock() - started
        return out

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            on_step(None)

        def on_step_end(self, *_, **__):
            on_step(sampling[0])

    model.generate = timed_generate
    lora = LoraConfig(r=config.lora_r, lora_alpha=config.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    kind(
        model,
        reward_funcs=[reward],
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora if config.lora_r else None,
        callbacks=[Timer()],
    ).train()


def trl_settings(config):
    return {
        "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
        "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    }.get(config.algorithm, {})


def right_and_finished(eos):
    """The `math` reward, in a form that TRL can call too."""

    def math(completions, completion_ids, answer, **_):
        return math_reward(completions=completions, answer=answer, finished=[ids[-1] == eos for ids in completion_ids])

    return math


def main(side, name, steps, gsm8k):
    workload = (WORKLOADS | GPU_WORKLOADS)[name]
    dtype = pick_dtype(workload.settings.get("dtype", "auto"), DEVICE, torch.bfloat16)
    config = Config(
        prompts_per_step=workload.prompts,
        num_generations=workload.generations,
        max_completion_length=workload.length,
        max_steps=steps,
        learning_rate=1e-6,  # so that lengths stay as they are
        **{"algorithm": "grpo"} | workload.settings | {"dtype": str(dtype).removeprefix("torch.")},
    )
    model, tokenizer, rows = build(workload, gsm8k, dtype if config.lora_r else torch.float32, DEVICE)
    rng, math, tokens, records, marks = random.Random(0), right_and_finished(tokenizer.eos_token_id), [0], [], [clock()]

    def reward(completion_ids, **arguments):
        tokens[0] += sum(map(len, completion_ids))
        if workload.reward == "math":
            return math(completion_ids=completion_ids, **arguments)
        return [rng.random() for _ in completion_ids]

    def on_step(sampling):
        marks.append(clock())
        if sampling is not None:
            records.append({"seconds": marks[-1] - marks[-2], "sampling": sampling, "tokens": tokens[0]})
            tokens[0] = 0

    size = sum(weight.numel() for weight in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        run = {"ours": ours, "trl": partial(trl, per_pass=workload.per_pass)}[side]
        path = run(model, tokenizer, rows, reward, config.replace(output_dir=folder), on_step)
    on_gpu = DEVICE.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    about = {"first": marks[2] - marks[0], "dtype": config.dtype, "size": size, "path": path}
    print(json.dumps({"steps": records, "peak": peak} | about))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
