"""Lists every completion of a tiny policy, and compares the learner's expected update with the exact gradient."""

import copy
import math
from collections import Counter
from itertools import combinations_with_replacement, product

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from rlhf_reinforce.rollouts import Completion, Group, Prompt, Score
from tests.support.reference import forward
from tests.support.tiny import EOS, tiny_model
from tests.support.updates import flat, learn, make_trainer, nudge, relative_error, trained

LENGTH = 2
COMPLETIONS = [[EOS], *([first, second] for first in (1, 2) for second in (EOS, 1, 2))]
PROMPTS = [[1, 2], [1, 1, 2]]


def rewards(prompt, ids):
    """One per token, which depends on all that came before it."""
    return [1 + math.sin(3 * len(prompt) + 5 * t + 7 * ids[0] + 2 * token) for t, token in enumerate(ids)]


def score(prompt, ids):
    return Score("", rewards(prompt, ids))


def group_of(prompt, members, logprobs):
    completions = [Completion(COMPLETIONS[i], logprobs[i].tolist(), 0.0, COMPLETIONS[i][-1] == EOS) for i in members]
    greedy = score(prompt, [1, EOS])  # any completion that is fixed before sampling serves
    return Group(Prompt(prompt, ""), completions, [score(prompt, c.ids) for c in completions], greedy)


def three_tokens():
    core = Tokenizer(models.WordLevel({"<eos>": EOS, "a": 1, "b": 2}, "b"))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def gradients(size=2, prompts=1, **settings):
    """The expected SGD step at a rate of 1, and the gradient of E[Σ γ^t r_t] − β · KL(π ‖ π_ref) over sequences."""
    trainer = make_trainer(
        tiny_model(vocab_size=3, num_hidden_layers=1, initializer_range=0.1),
        tokenizer=three_tokens(),
        prompts=["a"],
        stop_tokens=[],
        lora_target_modules=["v_proj", "down_proj"],
        prompts_per_step=prompts,
        num_generations=size,
        max_completion_length=LENGTH,
        learning_rate=1,
        max_grad_norm=0,
        **settings,
    )
    config, model, learner, start = trainer.config, trainer.model, trainer.learner, copy.deepcopy(trainer.model)
    nudge(model, 0.05, seed=2)
    if learner.critic is not None:
        nudge(learner.critic, 0.05)

    objective, outcomes = 0, []
    for prompt in PROMPTS[:prompts]:
        logprobs = [forward(model, prompt, ids, config.temperature)[0] for ids in COMPLETIONS]
        for ids, own in zip(COMPLETIONS, logprobs, strict=True):
            log_ratio = own.sum() - forward(start, prompt, ids, config.temperature)[0].sum().item()
            total = sum(config.gamma**t * reward for t, reward in enumerate(rewards(prompt, ids)))
            objective += own.sum().exp() * (total - config.beta * log_ratio) / prompts
        chances = [own.sum().exp().item() for own in logprobs]
        outcomes.append([])
        for members in combinations_with_replacement(range(len(COMPLETIONS)), size):
            orders = math.factorial(size) / math.prod(map(math.factorial, Counter(members).values()))
            outcomes[-1].append((orders * math.prod(chances[i] for i in members), group_of(prompt, members, logprobs)))
    exact = torch.cat([part.flatten() for part in torch.autograd.grad(objective, trained(model))])

    if config.baseline == "moving_average":  # give it an earlier step to remember
        weights = copy.deepcopy(model.state_dict())
        learn(trainer, [outcomes[0][1][1]], 1)
        model.load_state_dict(weights)
    state, before = copy.deepcopy(learner.state()), flat(model)
    expected, covered = 0, 0
    for outcome in product(*outcomes):
        chances, groups = zip(*outcome, strict=True)
        learn(trainer, groups, 1)
        expected, covered = expected + math.prod(chances) * (flat(model) - before), covered + math.prod(chances)
        learner.load(state)
    assert covered == pytest.approx(1)
    return expected, exact


KL = {"beta": 0.5, "kl": "reward"}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "reinforce"},
        {"algorithm": "reinforce", "size": 1, "prompts": 2, **KL},
        {"algorithm": "rloo"},
        {"algorithm": "rloo", "size": 3, **KL},
        {"algorithm": "rloo", "gamma": 0.5},
        {"algorithm": "remax", **KL},
        {"baseline": "none", "size": 1, **KL},
        {"baseline": 1.5, "size": 1, **KL},
        {"baseline": "moving_average", **KL},
        {"baseline": "value", "size": 1, **KL},
        {"baseline": "value", "gae_lambda": 1, "size": 1, **KL},
    ],
    ids=str,
)
def test_the_expected_update_is_the_exact_gradient(settings):
    assert relative_error(*gradients(**settings)) < 1e-4


@pytest.mark.parametrize("size", [2, 3])
def test_a_baseline_that_sees_its_own_sample_shrinks_the_gradient(size):
    expected, exact = gradients(size, baseline="group_mean")
    assert relative_error(expected, exact) > 0.3
    assert relative_error(expected, exact * (size - 1) / size) < 1e-4


def test_dr_grpo_is_the_exact_gradient_times_a_constant():
    expected, exact = gradients(algorithm="dr_grpo", **KL)
    assert relative_error(expected, exact / 2 / LENGTH) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"normalize_advantages": "group"},
        {"normalize_advantages": "batch"},
        {"loss_divisor": "tokens"},
        {"loss_divisor": "own_length"},
        {"baseline": "none", "size": 1, "gamma": 0.5},
        {"baseline": "value", "size": 1, "n_steps": 1},
        {"baseline": "value", "size": 1, "gae_lambda": 0.5},
        {"baseline": "none", "size": 1, "beta": 2, "kl": "loss"},
        {"baseline": "none", "size": 1, "mask_truncated_completions": True},
        {"baseline": "none", "size": 1, "num_iterations": 2},
    ],
    ids=str,
)
def test_these_parts_turn_the_gradient(settings):
    expected, exact = gradients(**settings)
    assert relative_error(expected / expected.norm(), exact / exact.norm()) > 0.01
