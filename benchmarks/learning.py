"""Does it learn? Held-out accuracy on the quickstart task, by algorithm and beside TRL, and on SVAMP.

python -m benchmarks.learning quickstart [ALGORITHM[:SEED] ...]     by default all that the docs show
python -m benchmarks.learning race                                  our GRPO and TRL's; run nothing else meanwhile
python -m benchmarks.learning svamp FILE                            SVAMP.json of github.com/arkilpatel/SVAMP
python -m benchmarks.learning summary                               tables and charts of what has been run
"""

import argparse
import json
import re
import time
from pathlib import Path
from statistics import fmean

from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.config.algorithms import ALGORITHMS
from rlhf_reinforce.data import load_data, word_problems
from rlhf_reinforce.recipe import load_recipe

MAIN = ("reinforce", "rloo", "grpo")
SEEDED = (*MAIN, "gspo", "actor_critic", "ppo")
RUNS = [f"{name}:{seed}" for name in ALGORITHMS for seed in range(3 if name in SEEDED else 1)]


def recipe(**changes):
    """The quickstart, cut short and at a constant learning rate."""
    short = {"max_steps": 20, "lr_scheduler_type": "constant", "learning_rate": 3e-4}
    return load_recipe("quickstart", Config, **short | changes)


def quickstart(out, runs):
    for run in runs or RUNS:
        algorithm, _, seed = run.partition(":")
        config = recipe(algorithm=algorithm, seed=int(seed or 0), output_dir=out / f"{algorithm}-{seed or 0}")
        every = 5 if algorithm == "grpo" else None  # to show the seeds' spread beside the race
        Trainer(config=config.replace(eval_steps=every)).train(resume=True)


def race(out, steps=15, every=5):
    """The clock runs only during training steps. Both tools' adapters are then evaluated in the same way."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from . import sides

    curves = {}
    for side in (sides.ours, sides.trl):
        config = recipe(algorithm="grpo", max_steps=steps, eval_steps=None, dtype="bfloat16", eval_split=None)
        config = config.replace(output_dir=out / f"race-{side.__name__}", save_steps=every, save_total_limit=steps)
        model = AutoModelForCausalLM.from_pretrained(config.model, dtype=config.dtype)
        tokenizer = AutoTokenizer.from_pretrained(config.model)
        rows = [{"prompt": [{"role": "user", "content": row["question"]}]} | row for row in word_problems("train")]
        marks, reward = [], sides.right_and_finished(tokenizer.eos_token_id)
        side(model, tokenizer, rows, reward, config, lambda _, marks=marks: marks.append(time.perf_counter()))
        curves[side.__name__] = []
        for step in range(0, steps + 1, every):
            adapter = f"{config.output_dir}/checkpoint-{step}" if step else None
            accuracy = Trainer(config=recipe(adapter=adapter)).evaluate().metrics["eval_reward"]
            curves[side.__name__].append({"step": step, "seconds": marks[step] - marks[0], "accuracy": accuracy})
    (out / "race.json").write_text(json.dumps(curves))


def stories(questions):
    """Numbers each question's story. SVAMP retells a story with other numbers, sentences and questions, so two
    questions count as one story if a chain of questions, each sharing 40% of its words with the next, joins them."""
    from networkx import Graph, connected_components

    words = [set(re.findall(r"[a-z]+", question.lower())) for question in questions]
    graph = Graph(
        [(i, j) for i, a in enumerate(words) for j, b in enumerate(words[: i + 1]) if len(a & b) >= 0.4 * len(a | b)]
    )
    return sorted(map(sorted, connected_components(graph)))


def svamp(out, file):
    config = load_recipe("svamp", Config, dataset=file, eval_size=None, output_dir=out / "svamp")
    rows = list(load_data(config)[0])
    groups = stories([row["question"] for row in rows])
    train, held_out = (
        [rows[i] for n, story in enumerate(groups) if (n % 4 == 3) == held for i in story] for held in (0, 1)
    )
    print(f"{len(groups)} stories: {len(train)} questions to train on, {len(held_out)} held out")
    generous = Trainer(
        None, train, config=config.replace(eval_max_completion_length=256), eval_dataset=held_out
    ).evaluate()
    result = Trainer(None, train, config=config, eval_dataset=held_out).train()
    for name, evaluation in [
        ("untrained", result.before),
        ("untrained, 256 tokens", generous),
        ("trained", result.after),
    ]:
        print(name, {key: round(value, 3) for key, value in evaluation.metrics.items()})


def summary(out, charts):
    from matplotlib import pyplot

    def style(axes, x):
        axes.set(xlabel=x, ylim=(0, 0.9))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, ncols=2, frameon=False, loc="best")

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained", sharey=True)
    for index, name in enumerate(ALGORITHMS):
        finals = []
        for path in sorted(out.glob(f"{name}-[0-9]/metrics.jsonl")):
            lines = [json.loads(line) for line in path.read_text().splitlines()]
            rewards = [line["reward"] for line in lines if "reward" in line]
            smooth = [fmean(rewards[max(0, end - 5) : end]) for end in range(1, len(rewards) + 1)]
            look = {"color": f"C{index % 8}", "label": None if finals else name}
            panels[int(name not in MAIN)].plot(range(1, len(smooth) + 1), smooth, **look)
            finals.append(f"{lines[-1]['eval_reward']:.1%}")
        print(f"| `{name}` | {', '.join(finals)} |")
    for axes in panels:
        style(axes, "Step")
    panels[0].set_ylabel("Training reward, mean of 5 steps")
    figure.savefig(charts / "algorithms.png", dpi=110)

    if (out / "race.json").exists():
        figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharey=True)
        for label, points in zip(
            ("rlhf-reinforce", "TRL"), json.loads((out / "race.json").read_text()).values(), strict=True
        ):
            print(label, points)
            for axes, x, title in zip(panels, ("step", "seconds"), ("Step", "Seconds of training"), strict=True):
                axes.plot([point[x] for point in points], [point["accuracy"] for point in points], "o-", label=label)
                style(axes, title)
        for index, path in enumerate(sorted(out.glob("grpo-[0-9]/metrics.jsonl"))):
            lines = map(json.loads, path.read_text().splitlines())
            curve = {line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line and line["step"] < 20}
            print(path.parent.name, curve)
            label = None if index else "ours, three seeds"
            panels[0].plot(list(curve), list(curve.values()), color="C0", alpha=0.3, label=label)
        style(panels[0], "Step")
        panels[0].set_ylabel("Held-out accuracy")
        figure.savefig(charts / "race.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quickstart", "race", "svamp", "summary"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--charts", type=Path, default=Path("docs/img"))
    given = parser.parse_intermixed_args()
    rest = {"quickstart": [given.names], "summary": [given.charts]}.get(given.what, given.names)
    globals()[given.what](given.out, *rest)
