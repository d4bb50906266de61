"""In bfloat16, the sampler, the evaluator and the learner all compute the function that the adapter defines."""

import copy
from contextlib import nullcontext

import pytest
import torch

from rlhf_reinforce.engine.attention.packing import TokenGroup
from rlhf_reinforce.engine.sampling.generate import GenerateSampler
from rlhf_reinforce.engine.sampling.interface import Limits, Request
from tests.support.pretend_device import pretend_device
from tests.support.reference import forward
from tests.support.sampling import with_backend
from tests.support.tiny import tiny_tokenizer
from tests.support.updates import check_rounded_update, make_trainer, plain_copy
from tests.support.young_adapter import with_young_adapter

TEXT = "what is the sum of 17 and 25?"
PROMPT = tiny_tokenizer()(TEXT)["input_ids"]
BACKENDS = {
    "lean": {},
    "own modules": {"lean_layers": False},
    "own weights": {"prepack": None},
    "general": {"attention": None, "lean_layers": False, "sampler": GenerateSampler},
    "cuda": {},
}


@pytest.fixture(scope="module")
def young():
    return with_young_adapter(PROMPT)


@torch.no_grad()
def chances(model):
    return model(torch.tensor([PROMPT])).logits[0, -1].float().softmax(-1)


def started(model, **settings):
    return make_trainer(copy.deepcopy(model), prompts=[TEXT], nudged=False, temperature=1.0, **settings)


def test_merging_would_lose_this_adapter_whole_and_it_matters(young):
    model, word = young
    merged = copy.deepcopy(model).merge_and_unload()
    assert all(map(torch.equal, merged.parameters(), copy.deepcopy(model).unload().parameters()))
    exact = chances(plain_copy(model, torch.float32))
    assert exact.argmax() == word != chances(merged).argmax()
    assert exact[word] > 2 * chances(merged)[word]


@pytest.mark.parametrize("route", BACKENDS)
def test_sampler_and_learner_match_float32_within_twice_pefts_own_error(young, route):
    model, count = young[0], 256 if route == "general" else 4000  # the general path computes a prompt for each
    with pretend_device("cuda") if route == "cuda" else nullcontext():
        policy = with_backend(started(model).parts.policy, **BACKENDS[route])
        sample = policy.new_sampler()
        firsts = sample([Request(PROMPT, [(n,) for n in range(count)])], Limits(1, 1.0, []))
        longer = sample([Request(PROMPT, [(n,) for n in range(12)])], Limits(8, 1.0, []))
        ids = [completion.ids for completion in longer]
        with policy.training():
            tokens = torch.tensor(ids, device=policy.device).flatten()
            learned = policy.score(policy.hidden([TokenGroup(PROMPT, ids)]), tokens, 1.0)[:, 0].cpu()

    exact = plain_copy(model, torch.float32)
    truth, theirs = chances(exact), chances(model)
    frequencies = torch.bincount(torch.tensor([c.ids[0] for c in firsts]), minlength=len(truth)) / count
    sampling_error = 4 * (truth * (1 - truth) / count).sqrt() + 1 / count
    assert ((frequencies - truth).abs() < 2 * (theirs - truth).abs().max() + sampling_error).all()

    truth, theirs = (torch.cat([forward(each, PROMPT, own, 1.0)[0] for own in ids]) for each in (exact, model))
    sampled = torch.tensor([completion.logprobs for completion in longer]).flatten()
    assert max((sampled - truth).abs().mean(), (learned - truth).abs().mean()) < 2 * (theirs - truth).abs().mean()


def test_greedy_evaluation_says_what_float32_says(young):
    model, word = young
    (group,) = started(model, max_completion_length=1).evaluate().groups
    assert group.completions[0].ids == [word]


def test_the_update_matches_float32(young):
    check_rounded_update(started(young[0], num_generations=6, prompts_per_step=1, learning_rate=1e-3))
