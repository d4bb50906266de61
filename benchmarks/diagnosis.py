"""Counts the diagnosis's false alarms and misses, on seeded made-up runs whose true course is known.

python -m benchmarks.diagnosis
"""

import argparse
from collections import Counter

from rlhf_reinforce import Config
from rlhf_reinforce.runs.diagnosis import Watch
from tests.support.curves import constant, history, ramp, through

# By name: the true accuracy at each step, the steps, and anything else that `history` takes.
RUNS = {
    "learns, 5% to 85%": (ramp(0.05, 0.85, 60), 120, {}),
    "learns, 5% to 100%, and stays": (ramp(0.05, 1, 30), 300, {"entropy": ramp(1, 0.05, 30)}),
    "learns in 10 steps, 30% to 60%, and stays": (ramp(0.3, 0.6, 10), 1000, {}),
    "learns, 20% to 80%, on 2 prompts a step": (ramp(0.2, 0.8, 100), 200, {"prompts": 2}),
    "learns slowly, 30% to 50%": (ramp(0.3, 0.5, 200), 200, {}),
    "learns very slowly, 30% to 50%": (ramp(0.3, 0.5, 1000), 1000, {}),
    "flat at 30%": (constant(0.3), 50, {}),
    "flat at 30%, longer": (constant(0.3), 100, {}),
    "flat at 30%, for long": (constant(0.3), 1000, {}),
    "always right": (constant(1.0), 100, {}),
    "rises to 80%, falls to 10%": (through((1, 0.1), (40, 0.8), (60, 0.8), (70, 0.1)), 120, {}),
    "the same, on 2 prompts a step": (through((1, 0.1), (40, 0.8), (60, 0.8), (70, 0.1)), 120, {"prompts": 2}),
    "rises to 50%, sinks to 20%": (through((1, 0.2), (50, 0.5), (100, 0.5), (200, 0.2)), 250, {}),
    "falls and recovers": (through((1, 0.1), (40, 0.8), (50, 0.8), (55, 0.1), (80, 0.1), (100, 0.8)), 140, {}),
    "always wrong, then learns": (through((30, 0), (60, 0.7)), 100, {}),
    "every update is skipped": (constant(0.3), 100, {"skipped_updates": constant(1)}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=200)
    seeds = parser.parse_args().seeds
    for name, (accuracy, steps, more) in RUNS.items():
        settings = dict(Config(max_steps=steps, prompts_per_step=more.get("prompts", 8)))
        ever, at_the_end, most_messages = Counter(), Counter(), 0
        for seed in range(seeds):
            watch = Watch(settings)
            said = [news for line in history(accuracy, steps=steps, seed=seed, **more) for news in watch.see(line)]
            ever.update({finding.name for finding in said})
            at_the_end.update(finding.name for finding in watch.findings if finding.over is None)
            most_messages = max(most_messages, len(said))
        print(f"{name}, {steps} steps: ever {dict(ever)}, at the end {dict(at_the_end)}, most messages {most_messages}")


if __name__ == "__main__":
    main()
