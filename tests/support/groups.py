"""Scored groups, made up for tests that need no model."""

from rlhf_reinforce.rollouts import Completion, Group, Prompt, Score


def group(rewards, text="an answer", prompt="a question", **extra):
    completions = [Completion([5, 0], [-1.0, -1.0], 1.0, True) for _ in rewards]
    scores = [Score(text, None if r is None else [0.0, r], {"math": r}, extra) for r in rewards]
    return Group(Prompt([1, 5], prompt, {"answer": "4"}), completions, scores)
