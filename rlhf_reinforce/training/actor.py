"""Turns prompts into scored groups. Each process samples and scores its share, and all of them get all the groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mean

from ..config import Config
from ..engine.sampling.interface import Limits, Request, Sample, Seed
from ..errors import UserError
from ..estimators import overlong_penalty
from ..rewards import RewardSet, TrainerState
from ..rollouts import Completion, Group, Prompt, Rollouts, Score
from .processes import World

Sampled = list[tuple[Prompt, list[Completion]]]  # this process's share


@dataclass
class Actor:
    sampler: Sample
    stop_ids: list[int]
    config: Config
    world: World

    def sample(self, prompts: list[Prompt], step: int, round_: int) -> Sampled:
        """For training. If the baseline is the greedy completion, that comes last in each group."""
        config, key = self.config, (self.config.seed, step, round_)
        greedy: list[Seed] = [None] if config.baseline == "greedy" else []
        seeds = [_seeds(key, place, config.num_generations) + greedy for place in range(len(prompts))]
        return self._sample(prompts, seeds, Limits(config.max_completion_length, config.temperature, self.stop_ids))

    def score(self, sampled: Sampled, rewards: RewardSet, state: TrainerState) -> Rollouts:
        """For training: it adds the penalty for length, and sets the greedy completion apart."""
        rollouts = self._score(sampled, rewards, state)
        return replace(rollouts, groups=[self._training_group(group) for group in rollouts.groups])

    def evaluate(self, prompts: list[Prompt], rewards: RewardSet, state: TrainerState) -> Rollouts:
        """Uses the random numbers of step 0, which training never does, and the same ones at every evaluation."""
        config, count = self.config, self.config.eval_num_generations
        temperature = config.eval_temperature
        if temperature is None:
            temperature = config.temperature if count > 1 else 0
        seeds = [_seeds((config.seed, 0, 0), place, count) if temperature else [None] for place in range(len(prompts))]
        length = config.eval_max_completion_length or config.max_completion_length
        sampled = self._sample(prompts, seeds, Limits(length, temperature or 1.0, self.stop_ids))
        return self._score(sampled, rewards, state)

    def _sample(self, prompts: list[Prompt], seeds: Sequence[Sequence[Seed]], limits: Limits) -> Sampled:
        def work() -> Sampled:
            share = self.world.share(list(zip(prompts, seeds, strict=True)))
            completions = self.sampler([Request(prompt.ids, own) for prompt, own in share], limits) if share else []
            if not all(math.isfinite(sum(completion.logprobs)) for completion in completions):
                raise UserError("The model's logits are not finite. If training diverged, lower `learning_rate`.")
            queue = iter(completions)
            return [(prompt, [next(queue) for _ in own]) for prompt, own in share]

        return self.world.locally(work)

    def _score(self, sampled: Sampled, rewards: RewardSet, state: TrainerState) -> Rollouts:
        def work() -> Rollouts:
            prompts, completions = [prompt for prompt, _ in sampled], [own for _, own in sampled]
            scores, logged = rewards.score(prompts, completions, state, self.config.missing_reward)
            return Rollouts([Group(*pair, own) for pair, own in zip(sampled, scores, strict=True)], logged)

        return sum(self.world.each(work), Rollouts())

    def _training_group(self, group: Group) -> Group:
        scores = [self._penalised(score) for score in group.scores] if self.config.overlong_buffer else group.scores
        size = self.config.num_generations
        own = Group(group.prompt, group.completions[:size], scores[:size], *scores[size:])
        if own.greedy and own.greedy.tokens is None and own.totals and self.config.missing_reward == "mean":
            # A baseline of 0 would turn an outage into a push on the whole group.
            tokens = [0.0] * (len(group.completions[size].ids) - 1) + [mean(own.totals)]
            return replace(own, greedy=replace(own.greedy, tokens=tokens, filled=True))
        return own

    def _penalised(self, score: Score) -> Score:
        if score.tokens is None:
            return score
        penalty = overlong_penalty(len(score.tokens), self.config.max_completion_length, self.config.overlong_buffer)
        tokens = [*score.tokens[:-1], score.tokens[-1] + penalty]
        name = "overlong_buffer" if "overlong" in score.parts else "overlong"  # a reward may have that name
        return replace(score, tokens=tokens, parts=score.parts | {name: penalty})


def _seeds(key: tuple[int, ...], place: int, count: int) -> list[Seed]:
    return [(*key, place, member) for member in range(count)]
