"""How noisy is each estimator's gradient? All are computed on the same rollouts of one fixed policy.

    python -m benchmarks.variance [--adapter DIR] [--chart FILE]

The task is the quickstart's. To its reward we add −0.02 at each token that the completion has used before, since
reward-to-go differs from the whole return only when rewards come before the end.
"""

import argparse
from dataclasses import replace
from statistics import fmean

import torch

from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.recipe import load_recipe
from rlhf_reinforce.training.learner import Learner

CRITIC_STEPS, CRITIC_PASSES, STEPS = 30, 2, 24


def repeats(completion_ids, **_):
    return [[-0.02 * (token in ids[:at]) for at, token in enumerate(ids)] for ids in completion_ids]


def whole_return(group):
    """All of a completion's reward, moved to its last token."""
    scores = [replace(score, tokens=[0.0] * (len(score.tokens) - 1) + [score.total]) for score in group.scores]
    return replace(group, scores=scores)


def measure(adapter):
    fixed = {"learning_rate": 0, "max_grad_norm": 0, "lr_scheduler_type": "constant", "optimizer": "adamw"}
    size = {"prompts_per_step": 4, "num_generations": 4, "eval_split": None, "adapter": adapter}
    config = load_recipe("quickstart", Config, algorithm="reinforce", **fixed, **size)
    trainer = Trainer(rewards=["math", repeats], config=config.replace(baseline="value", num_iterations=CRITIC_PASSES))
    mean = fmean(trainer.step().metrics["reward"] for _ in range(CRITIC_STEPS))

    def learner(**changes):
        return Learner(trainer.parts.policy, config.replace(**changes), trainer.world)

    learners = {"no baseline": learner(baseline="none"), "constant": learner(baseline=mean), "batch": learner()}
    learners |= {"leave-one-out": learner(baseline="leave_one_out")}
    learners |= {"trained value": learner(baseline="value", critic_learning_rate=0)}
    learners["trained value"].critic.load_state_dict(trainer.learner.critic.state_dict())
    cases = [(name, whole) for name in learners for whole in (True, False)]
    cases = [case for case in cases if case not in [("leave-one-out", False), ("trained value", True)]]
    gradients = {case: [] for case in cases}
    for _ in range(STEPS):
        prompts, trainer.position = trainer.parts.prompts.draw(trainer.position, config.prompts_per_step)
        sampled = trainer.actor.sample(prompts, trainer.steps + 1, round_=0)
        groups = trainer.actor.score(sampled, trainer.parts.rewards, trainer.state).groups
        trainer.steps += 1
        for name, whole in cases:
            targets = learners[name].estimate([whole_return(group) if whole else group for group in groups])
            learners[name].update(targets, 1)
            gradients[name, whole].append(learners[name].optimizers["policy"].gradient.clone())
    print(f"Mean reward: {mean:.2f}")
    squares = {case: _squared_deviations(torch.stack(samples)) for case, samples in gradients.items()}
    return {case: _share(own, squares[cases[0]]) for case, own in squares.items()}


def _squared_deviations(samples):
    return (samples - samples.mean(0)).square().sum(1)


def _share(own, first):
    """One variance (the trace of the covariance) over another, with the standard error of paired samples."""
    ratio = own.mean() / first.mean()
    return float(ratio), float((own - ratio * first).std() / len(own) ** 0.5 / first.mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--adapter")
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    results = measure(arguments.adapter)
    labels = [f"{name}, {'whole return' if whole else 'reward-to-go'}" for name, whole in results]
    for label, (variance, error) in zip(labels, results.values(), strict=True):
        print(f"| {label} | {variance:.2f} ± {error:.2f} |")
    if arguments.chart:
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
        variances, errors = zip(*results.values(), strict=True)
        axes.barh(labels, variances, xerr=errors, color=["#8fb3d9" if whole else "#2a6fb0" for _, whole in results])
        axes.invert_yaxis()
        axes.set_xlabel("Gradient variance, relative to the first (± one standard error)")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(arguments.chart, dpi=110)


if __name__ == "__main__":
    main()
