"""One training step, written naively from the formulas: what the trainer's update must equal.

It shares no code with the package. Each completion gets its own unpadded forward pass through plain transformers and
peft, and advantages are Python floats.
"""

import copy
import statistics
from dataclasses import dataclass

import torch


def forward(model, prompt, completion, temperature):
    """For each token of the completion: its log-prob, the entropy there, and the hidden state that chose it."""
    output = model(input_ids=torch.tensor([prompt + completion]), output_hidden_states=True, use_cache=False)
    before = slice(len(prompt) - 1, -1)
    table = (output.logits[0, before].float() / temperature).log_softmax(-1)
    logprobs = table[range(len(completion)), completion]
    return logprobs, -(table.exp() * table).sum(-1), output.hidden_states[-1][0, before].detach().float()


def rewards_to_go(rewards, gamma):
    return [sum(gamma**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(rewards))]


def value_targets(rewards, values, gamma, n_steps=None, gae_lambda=None):
    """The value after the last token is 0, whether the completion stopped or was cut off."""
    length, values = len(rewards), [*values, 0.0]
    if gae_lambda is not None:
        errors = [rewards[t] + gamma * values[t + 1] - values[t] for t in range(length)]
        return [values[t] + ahead for t, ahead in enumerate(rewards_to_go(errors, gamma * gae_lambda))]
    targets = []
    for t in range(length):
        end = min(t + (n_steps or length), length)
        targets.append(rewards_to_go(rewards[t:end], gamma)[0] + gamma ** (end - t) * values[end])
    return targets


@dataclass
class Sample:
    group: int
    prompt: list
    ids: list
    sampler: list
    kept: bool  # in the loss
    rewards: list | None
    old: torch.Tensor = None
    ref: torch.Tensor = None
    values: list = None
    targets: list = None
    advantages: list = None


class Reference:
    """Trains its own copies of a model and a critic."""

    def __init__(self, model, config, critic=None):
        self.config = config
        self.model = copy.deepcopy(model).eval()
        self.start = copy.deepcopy(model).eval() if config.beta else None
        self.critic = copy.deepcopy(critic)
        self.optimizers = [self._optimizer(self.model, config.learning_rate)]
        if critic is not None:
            self.optimizers.append(self._optimizer(self.critic, config.critic_learning_rate))
        self.earlier_means = []
        self.clipped = 0  # tokens whose ratio has been clipped or capped so far

    def _optimizer(self, module, rate):
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        if self.config.optimizer == "sgd":
            return torch.optim.SGD(weights, lr=rate)
        return torch.optim.AdamW(weights, lr=rate, weight_decay=self.config.weight_decay)

    def update(self, groups, step=1):
        config = self.config
        samples = self.samples(groups)
        self.set_advantages(samples, groups)
        warm = min(1, step / config.warmup_steps) if config.warmup_steps else 1
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * warm
        for _ in range(config.num_iterations):
            for share in torch.arange(len(groups)).tensor_split(config.num_minibatches):
                self.backward([sample for sample in samples if sample.group in share])
                for optimizer in self.optimizers:
                    if config.max_grad_norm:
                        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], config.max_grad_norm)
                    optimizer.step()
                    optimizer.zero_grad()
        return samples

    @torch.no_grad()
    def samples(self, groups):
        config, samples = self.config, []
        for index, group in enumerate(groups):
            for completion, score in zip(group.completions, group.scores, strict=True):
                kept = completion.finished or not config.mask_truncated_completions
                s = Sample(index, group.prompt.ids, completion.ids, completion.logprobs, kept, copy.copy(score.tokens))
                s.old, _, hidden = forward(self.model, s.prompt, s.ids, config.temperature)
                if config.beta:
                    s.ref = forward(self.start, s.prompt, s.ids, config.temperature)[0]
                if config.kl == "reward" and s.rewards is not None:
                    s.rewards = [r - config.beta * d for r, d in zip(s.rewards, (s.old - s.ref).tolist(), strict=True)]
                if self.critic is not None:
                    s.values = self.values(hidden).tolist()
                samples.append(s)
        return samples

    def values(self, hidden):
        return self.critic(hidden, torch.arange(len(hidden)) / self.config.max_completion_length)

    def moving_average(self):
        """The earlier steps' mean returns, each weighted by the momentum to the power of its age."""
        weights = [self.config.baseline_momentum**age for age in reversed(range(len(self.earlier_means)))]
        return statistics.fmean(self.earlier_means, weights) if weights else 0.0

    def set_advantages(self, samples, groups):
        config = self.config
        scored = [s for s in samples if s.rewards is not None]
        total = {id(s): rewards_to_go(s.rewards, config.gamma)[0] for s in scored}
        to_whiten = []
        for s in samples:
            s.advantages = [0.0] * len(s.ids)
        for s in scored:
            own, to_go = total[id(s)], rewards_to_go(s.rewards, config.gamma)
            if config.baseline in ("leave_one_out", "group_mean"):
                group = [total[id(other)] for other in scored if other.group == s.group]
                if max(group) == min(group):
                    continue
                others = [total[id(other)] for other in scored if other.group == s.group and other is not s]
                advantage = own - statistics.fmean(others if config.baseline == "leave_one_out" else group)
                if config.normalize_advantages == "group":
                    advantage /= statistics.stdev(group) + 1e-4
                s.advantages = [advantage] * len(s.ids)
            elif config.baseline == "value":
                s.targets = value_targets(s.rewards, s.values, config.gamma, config.n_steps, config.gae_lambda)
                s.advantages = [target - value for target, value in zip(s.targets, s.values, strict=True)]
            else:
                if config.baseline == "batch":
                    baseline = statistics.fmean([total[id(other)] for other in scored if other is not s] or [0])
                elif config.baseline == "greedy":
                    baseline = rewards_to_go(groups[s.group].greedy.tokens or [0], config.gamma)[0]
                elif config.baseline == "moving_average":
                    baseline = self.moving_average()
                else:
                    baseline = 0 if config.baseline == "none" else config.baseline
                s.advantages = [ahead - baseline for ahead in to_go]
            if s.kept:
                to_whiten.append(s)
        if scored:
            self.earlier_means.append(statistics.fmean(total.values()))
        if config.normalize_advantages == "batch" and to_whiten:
            tokens = [advantage for s in scored if s.kept for advantage in s.advantages]
            mean, deviation = statistics.fmean(tokens), (statistics.variance(tokens) + 1e-8) ** 0.5
            for s in to_whiten:
                s.advantages = [(advantage - mean) / deviation for advantage in s.advantages]

    def backward(self, samples):
        config = self.config
        kept = [s for s in samples if s.kept]
        tokens = sum(len(s.ids) for s in kept)
        valued = sum(len(s.ids) for s in kept if s.targets is not None)
        for s in kept:
            logprobs, entropy, hidden = forward(self.model, s.prompt, s.ids, config.temperature)
            divisor = {
                "completions": len(samples),
                "tokens": tokens,
                "max_length": len(samples) * config.max_completion_length,
                "own_length": len(samples) * len(s.ids),
            }[config.loss_divisor]
            loss = (self.token_losses(s, logprobs) - config.entropy_coef * entropy).sum() / divisor
            if s.targets is not None:
                loss = loss + 0.5 * ((self.values(hidden) - torch.tensor(s.targets)) ** 2).sum() / valued
            loss.backward()

    def token_losses(self, s, logprobs):
        config, advantages = self.config, torch.tensor(s.advantages)
        ratio = token_ratio = (logprobs - s.old).exp()
        if config.importance_sampling_level == "sequence":
            ratio = (logprobs - s.old).mean().exp().detach() * (logprobs - logprobs.detach()).exp()
        if config.ratio_cap is not None:
            losses = -ratio.detach().clamp(max=config.ratio_cap) * advantages * logprobs
            self.clipped += int(((ratio > config.ratio_cap) & (advantages != 0)).sum())
        else:
            bounded = ratio.clamp(1 - config.epsilon, 1 + config.epsilon_high)
            losses = -torch.minimum(ratio * advantages, bounded * advantages)
            self.clipped += int((bounded * advantages < ratio * advantages).sum())
        if config.kl == "loss":
            d = logprobs - s.ref
            losses = losses + config.beta * token_ratio * ((-d).exp() + d - 1)
        if config.sampler_correction is not None:
            losses = losses * (s.old - torch.tensor(s.sampler)).exp().clamp(max=config.sampler_correction)
        return losses
