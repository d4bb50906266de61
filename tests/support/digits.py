"""A task that a tiny model learns in a few steps: to write digits."""

REWARD = """
def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 4 for text in completions]
"""
RECIPE = """
model: {model}
dataset: prompts.jsonl
rewards: [reward.py:digits]
algorithm: {algorithm}
output_dir: run
prompts_per_step: 8
num_generations: 8
max_completion_length: 4
learning_rate: 5e-3
max_steps: 25
"""
