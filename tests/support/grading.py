from rlhf_reinforce.rewards import math_reward


def reward(text, gold, finished=None):
    return math_reward(completions=[text], answer=[gold], finished=[finished])[0]


def boxed(answer, gold):
    return reward(rf"\boxed{{{answer}}}", gold)
