"""Turns a step's scored groups into updates of the policy, and of the critic if there is one."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from .. import estimators as est
from ..config import Config
from ..engine.attention.packing import TokenGroup
from ..engine.policy import Policy
from ..rollouts import Group, Metrics
from .batch import Batch
from .critic import Critic
from .optimizer import Optimizer, schedule
from .processes import World

logger = logging.getLogger(__name__)


@dataclass
class Pass:
    """The completions of one forward pass. Its tensors are [rows, T], on the model's device."""

    rows: list[int]
    groups: list[TokenGroup]
    real: Tensor
    tokens: Tensor  # flat
    old: Tensor | None = None  # log π before the step's first update
    reference: Tensor | None = None

    def spread(self, flat: Tensor) -> Tensor:
        return flat.new_zeros(self.real.shape).masked_scatter(self.real, flat)


class Minibatch(NamedTuple):
    passes: list[Pass]  # this process's
    weights: Tensor  # [N, T]: each token's share of the loss
    value_weights: Tensor


class Targets(NamedTuple):
    """What a step's updates learn from."""

    batch: Batch
    estimate: est.Estimate
    metrics: Metrics  # measured while estimating

    def mean_advantages(self) -> list[list[float]]:
        """Of each completion, by group."""
        means = self.estimate.advantages.sum(1) / self.batch.real.sum(1)
        return means.view(len(self.batch.groups), -1).tolist()


class Learner:
    def __init__(self, policy: Policy, config: Config, world: World) -> None:
        self.policy, self.config, self.world = policy, config, world
        self.optimizers = {"policy": Optimizer(policy.weights, config, config.learning_rate)}
        # Only the trained weights are copied, so under LoRA the reference shares the frozen model.
        self.reference = {name: weight.detach().clone() for name, weight in policy.weights.items() if config.beta}
        self.average = est.MovingAverage()
        self.critic = None
        if config.critic_learning_rate is not None:
            self.critic = Critic(policy.width(), config.seed).to(policy.device)
            weights = dict(self.critic.named_parameters())
            self.optimizers["critic"] = Optimizer(weights, config, config.critic_learning_rate)
        self.midway = False  # True while the weights hold only a part of a step

    def estimate(self, groups: Sequence[Group]) -> Targets:
        batch = Batch.of(groups, self.config)
        episodes, metrics = self._episodes(batch)
        return Targets(batch, est.estimate(episodes, self.config), metrics)

    @torch.enable_grad()  # a script may have switched gradients off, for a judge of its own
    def update(self, targets: Targets, step: int) -> Metrics:
        config, (batch, estimate, metrics) = self.config, targets
        if not batch.episodes.mask.any():
            logger.warning("Step %d trains on nothing: every completion was cut off, and masked.", step)
        with self.policy.training():
            minibatches = self._minibatches(batch, estimate)
            self.world.each(partial(self._remember_old, minibatches[1:]))
            updates = [self._step(batch, estimate, part, step) for part in minibatches * config.num_iterations]
        if config.baseline_momentum is not None and (scored := batch.episodes.scored).any():
            self.average = self.average.updated(float(estimate.returns[scored].mean()), config.baseline_momentum)
        self.midway = False
        return metrics | _summarise(updates) | {"learning_rate": config.learning_rate * schedule(config, step)}

    def _episodes(self, batch: Batch) -> tuple[est.Episodes, Metrics]:
        """Adds what the advantages need from the model: the KL reward, and the critic's values."""
        episodes, in_reward = replace(batch.episodes, average=self.average.value), self.config.kl == "reward"
        if not in_reward and self.critic is None:
            return episodes, {}
        found = torch.zeros(2, *batch.real.shape, device=self.policy.device)

        @torch.no_grad()
        def look() -> None:
            passes = self._passes(batch, range(len(batch.real)))
            if in_reward:
                self._remember_reference(passes)
            for part, hidden in self._run(passes):
                if part.reference is not None:
                    found[0, part.rows] = self._scores(part, hidden)[0] - part.reference
                if self.critic is not None:
                    found[1, part.rows] = self._values(part, hidden)

        with self.policy.training():
            self.world.each(look)
        self.world.add_up(found)
        log_ratio, values = found.cpu().double()
        episodes = replace(episodes, rewards=episodes.rewards - self.config.beta * log_ratio, values=values)
        return episodes, {"kl": float(log_ratio[batch.real].mean())} if in_reward else {}

    def _minibatches(self, batch: Batch, estimate: est.Estimate) -> list[Minibatch]:
        """Completions with no gradient are never run, but they count in the divisor."""
        config, episodes = self.config, batch.episodes
        valued = episodes.mask & episodes.scored[:, None] & (self.critic is not None)
        needed = (
            (estimate.advantages != 0) | valued | (episodes.mask & (config.kl == "loss" or config.entropy_coef > 0))
        )
        minibatches = []
        shares = torch.arange(len(needed)).view(len(batch.groups), -1).tensor_split(config.num_minibatches)
        for rows in (share.flatten() for share in shares if len(share)):
            weights = torch.zeros(2, *needed.shape, dtype=torch.float64)
            weights[0, rows] = est.loss_weights(episodes.mask[rows], config.loss_divisor, config.max_completion_length)
            weights[1, rows] = est.loss_weights(valued[rows], "tokens", config.max_completion_length)
            minibatches.append(Minibatch(self._passes(batch, rows[needed[rows].any(1)].tolist()), *weights))
        return minibatches

    def _passes(self, batch: Batch, rows: Sequence[int]) -> list[Pass]:
        """This process's share of `rows`, in whole groups."""
        groups = self.world.share(batch.by_group(rows))
        queue, passes = (row for group in groups for row in group), []
        for members in self.policy.micro_batches([batch.token_group(group) for group in groups]):
            own = list(islice(queue, sum(len(group.completions) for group in members)))
            real, device = batch.real[own], self.policy.device
            passes.append(Pass(own, members, real.to(device), batch.tokens[own][real].to(device)))
        return passes

    @torch.no_grad()
    def _remember_old(self, minibatches: list[Minibatch]) -> None:
        for part, hidden in (pair for minibatch in minibatches for pair in self._run(minibatch.passes)):
            part.old = self._scores(part, hidden)[0]

    @torch.no_grad()
    def _remember_reference(self, passes: list[Pass]) -> None:
        with self.policy.using(self.reference):
            for part, hidden in self._run(passes):
                part.reference = self._scores(part, hidden)[0]

    def _run(self, passes: list[Pass]) -> Iterator[tuple[Pass, Tensor]]:
        """Each pass with its hidden states. How they round depends on its neighbours, so the list is always whole."""
        return zip(passes, self.policy.each_hidden([part.groups for part in passes]), strict=True)

    def _step(self, batch: Batch, estimate: est.Estimate, minibatch: Minibatch, step: int) -> Metrics:
        def backward() -> Metrics:
            for optimizer in self.optimizers.values():
                optimizer.zero()
            if self.config.kl == "loss":
                self._remember_reference([part for part in minibatch.passes if part.reference is None])
            # A loop's variable would keep each pass's graph alive during the next pass, and so fragment the heap.
            states = self.policy.each_hidden([part.groups for part in minibatch.passes])
            sums = list(map(partial(self._backward, batch, estimate, minibatch), states, minibatch.passes))
            return {name: float(sum(each[name] for each in sums)) for name in (sums[0] if sums else ())}

        totals: Metrics = defaultdict(float)
        for sums in self.world.each(backward):
            for name, value in sums.items():
                totals[name] += value
        self.midway = True
        for name, optimizer in self.optimizers.items():
            self.world.add_up(optimizer.gradient)
            totals[f"{name}_norm"] = norm = optimizer.step(step)
            if not math.isfinite(norm):
                logger.warning("Step %d: the %s's gradient is not finite, so its update was skipped.", step, name)
        return totals

    def _backward(
        self, batch: Batch, estimate: est.Estimate, minibatch: Minibatch, hidden: Tensor, part: Pass
    ) -> dict[str, Tensor]:
        """Adds one pass's share to the gradient, and returns its share of the metrics."""
        config = self.config
        advantages, targets, weights, value_weights, sampled = (
            x[part.rows].float().to(self.policy.device)
            for x in (estimate.advantages, estimate.targets, minibatch.weights, minibatch.value_weights, batch.sampled)
        )
        mask = weights > 0
        logprobs, *entropy = self._scores(part, hidden, entropy=config.entropy_coef > 0)
        if part.old is None:
            part.old = logprobs.detach()

        losses, clipped = est.policy_loss(logprobs, part.old, advantages, mask, config)
        per_token = {"tokens": mask, "clipped": clipped, "sampler_gap": (part.old - sampled).abs()}
        if part.reference is not None:
            per_token["kl"] = est.kl_loss(logprobs, part.old, part.reference)
            losses = losses + config.beta * per_token["kl"]
        if config.sampler_correction is not None:
            losses = losses * est.sampler_weights(part.old, sampled, config.sampler_correction)
        if entropy:
            losses = losses - config.entropy_coef * entropy[0]
        totals = {"loss": (weights * losses).sum()}
        if self.critic is not None:
            totals["value_loss"] = (value_weights * (self._values(part, hidden) - targets).square()).sum() / 2
        torch.autograd.backward(list(totals.values()))
        totals |= {name: (values * mask).sum() for name, values in per_token.items()}
        return {name: total.detach() for name, total in totals.items()}

    def _scores(self, part: Pass, hidden: Tensor, entropy: bool = False) -> list[Tensor]:
        scores = self.policy.score(hidden, part.tokens, self.config.temperature, entropy)
        return [part.spread(column) for column in scores.unbind(1)]

    def _values(self, part: Pass, hidden: Tensor) -> Tensor:
        assert self.critic is not None
        return part.spread(self.critic(hidden, part.real.nonzero()[:, 1] / self.config.max_completion_length))

    def state(self) -> dict[str, Tensor]:
        parts = {name: optimizer.state() for name, optimizer in self.optimizers.items()}
        parts |= {"reference": self.reference, "baseline": {"average": torch.tensor(self.average, dtype=torch.float64)}}
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        for name, optimizer in self.optimizers.items():
            optimizer.load(parts[name])
        # A run that had no KL term stored no reference; the start that we have just loaded is then the right one.
        for name in self.reference.keys() & parts["reference"].keys():
            self.reference[name].copy_(parts["reference"][name])
        self.average, self.midway = est.MovingAverage(*parts["baseline"]["average"].tolist()), False


def _summarise(updates: list[Metrics]) -> Metrics:
    """Means over a step's updates; per token, over the tokens that were run."""
    norms = [update["policy_norm"] for update in updates if math.isfinite(update["policy_norm"])]
    total = {name: sum(update.get(name, 0) for update in updates) for name in set().union(*updates)}
    metrics = {"loss": total.get("loss", 0) / len(updates), "skipped_updates": len(updates) - len(norms)}
    if norms:
        metrics["grad_norm"] = fmean(norms)
    if "value_loss" in total:
        metrics["value_loss"] = total["value_loss"] / len(updates)
    names = {"clipped": "clip_ratio/region_mean", "sampler_gap": "sampler_gap", "kl": "kl"}
    return metrics | {names[name]: total[name] / total["tokens"] for name in names if name in total}
