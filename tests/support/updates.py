"""Small trainers, and the comparison of their updates with the naive reference."""

import copy
import math

import pytest
import torch

from rlhf_reinforce import Config, Trainer

from .reference import Reference
from .tiny import tiny_model, tiny_tokenizer

PROMPTS = ["2+2=", "what is the sum of 17 and 25?", "what is a cat"]
SETTINGS = {
    "prompts_per_step": 3,
    "num_generations": 3,
    "max_completion_length": 10,
    "stop_tokens": list("abcde"),  # so that lengths vary
    "temperature": 0.7,
    "optimizer": "sgd",
    "learning_rate": 0.05,
}


def per_token(completion_ids):
    return [[math.sin(7 * token + t) for t, token in enumerate(ids)] for ids in completion_ids]


def outcome(completion_ids):
    return [1 + math.sin(sum(ids)) for ids in completion_ids]


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in trained(model)]).cpu()


@torch.no_grad()
def nudge(model, size=0.02, seed=1):
    """A new adapter's B is 0, which would hide both its effect and the gradient of A."""
    generator = torch.Generator().manual_seed(seed)
    for weight in trained(model):
        weight += size * torch.randn(weight.shape, generator=generator).to(weight.device)
    return model


def make_trainer(model=None, rewards=(outcome,), prompts=PROMPTS, nudged=True, tokenizer=None, **settings):
    trainer = Trainer(
        tiny_model() if model is None else model,
        [{"prompt": prompt} for prompt in prompts],
        list(rewards),
        Config(**SETTINGS | settings),
        tokenizer=tokenizer or tiny_tokenizer(chat_template=None),
    )
    if nudged:
        nudge(trainer.model)
    return trainer


def make_reference(trainer):
    return make_references(trainer, torch.float32)[0]


def make_references(trainer, *dtypes):
    """One in each dtype, on CPU. Then moves all the policies alike, so that the KL to their start is not 0."""
    if (critic := trainer.learner.critic) is not None:
        critic = copy.deepcopy(nudge(critic, 0.05)).cpu()
    references = [Reference(plain_copy(trainer.model, dtype), trainer.config, critic) for dtype in dtypes]
    if trainer.config.beta:
        for model in (trainer.model, *(reference.model for reference in references)):
            nudge(model, seed=2)
    return references


def plain_copy(model, dtype):
    """As peft would hold it: trained weights and rotary frequencies in float32, and frozen weights in `dtype`."""
    model = copy.deepcopy(model).cpu()
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    return model


def stored_in(dtype, model):
    """As `from_pretrained` would give it."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def relative_error(ours, expected):
    assert expected.norm() > 0
    return float((ours - expected).norm() / expected.norm())


def path_of(trainer):
    return trainer.parts.policy.backend.description


def learn(trainer, groups, number):
    """An update on given groups. Returns its metrics and the completions' mean advantages."""
    targets = trainer.learner.estimate(groups)
    return trainer.learner.update(targets, number), targets.mean_advantages()


def check_update(trainer, reference, groups=None, tolerance=1e-4):
    """One step on both, with the trainer's own rollouts or with `groups`. Returns the metrics and the groups."""
    pairs = [(trainer.model, reference.model), (trainer.learner.critic, reference.critic)]
    pairs = [(ours, theirs, flat(theirs)) for ours, theirs in pairs if ours is not None]
    number = trainer.steps + 1
    if groups is None:
        step = trainer.step()
        metrics, groups, advantages = step.metrics, step.groups, step.advantages
    else:
        metrics, advantages = learn(trainer, groups, number)
    samples = reference.update(groups, number)
    means = [sum(s.advantages) / len(s.ids) * s.kept for s in samples]
    assert sum(advantages, []) == pytest.approx(means, abs=1e-3)
    for ours, theirs, before in pairs:
        assert relative_error(flat(ours) - before, flat(theirs) - before) < tolerance
    return metrics, groups


def check_rounded_update(trainer):
    """One step in bfloat16, which may differ from the float32 reference by twice as much as plain peft's does."""
    exact, rounded = make_references(trainer, torch.float32, torch.bfloat16)
    pairs = [(trainer.model, rounded.model, exact.model), (trainer.learner.critic, rounded.critic, exact.critic)]
    pairs = [(*modules, flat(modules[-1])) for modules in pairs if modules[0] is not None]
    step = trainer.step()
    for reference in (exact, rounded):
        reference.update(step.groups, trainer.steps)
    for *modules, before in pairs:
        ours, theirs, truth = (flat(module) - before for module in modules)
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth) < 0.5
    return step.metrics, step.groups


def check_step_in_its_dtype(trainer):
    if trainer.parts.policy.dtype == torch.bfloat16:
        return check_rounded_update(trainer)
    return check_update(trainer, make_reference(trainer))
