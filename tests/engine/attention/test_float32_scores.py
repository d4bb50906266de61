"""Large query and key biases, as Qwen2 has, cost a bfloat16 model neither its accuracy nor its fast path."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from rlhf_reinforce.engine.attention.packing import TokenGroup
from rlhf_reinforce.engine.sampling.generate import GenerateSampler
from rlhf_reinforce.engine.sampling.interface import Limits, Request
from tests.support.pretend_device import pretend_device
from tests.support.reference import forward
from tests.support.sampling import WORDS, with_backend
from tests.support.tiny import tiny_model
from tests.support.updates import make_trainer, path_of, plain_copy, stored_in

BACKENDS = {
    "lean": {},
    "own modules": {"lean_layers": False},
    "general": {"attention": None, "lean_layers": False, "sampler": GenerateSampler},
    "cuda": {},
}


@torch.no_grad()
def biased_qwen(bias, exact):
    """In the first layer, q · k is shifted by bias². If `exact`, that adds nothing to the rounding of q and k."""
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30 if exact else 1e6})
    attention = model.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj):
        layer.bias[3::8] = bias  # the part of each head that the rotary embedding turns most slowly
        if exact:
            layer.weight[3::8] = 0
    return stored_in(torch.bfloat16, model)


@pytest.mark.parametrize("bias", [32.0, 128.0])
@pytest.mark.parametrize("route", BACKENDS)
def test_log_probs_stay_within_the_error_of_sdpa(route, bias):
    with pretend_device("cuda") if route == "cuda" else nullcontext():
        trainer = make_trainer(biased_qwen(bias, exact=True), lora_target_modules=["v_proj", "up_proj"])
        assert path_of(trainer) in ("fast", "fast, with flash attention, the decode kernel, CUDA graphs, compiling")
        policy, prompt = with_backend(trainer.parts.policy, **BACKENDS[route]), WORDS[:20]
        completions = policy.new_sampler()([Request(prompt, [(n,) for n in range(8)])], Limits(16, 1.0, []))
        ids = [completion.ids for completion in completions]
        with policy.training():
            tokens = torch.tensor(ids, device=policy.device).flatten()
            learned = policy.score(policy.hidden([TokenGroup(prompt, ids)]), tokens, 1.0)[:, 0].cpu()
        copy_in = partial(plain_copy, trainer.model)
        exact, sdpa, eager = copy_in(torch.float32), copy_in(torch.bfloat16), copy_in(torch.bfloat16)
    sdpa.set_attn_implementation("sdpa")
    truth, theirs, rounded = (torch.cat([forward(m, prompt, own, 1.0)[0] for own in ids]) for m in (exact, sdpa, eager))
    sampled = torch.tensor([completion.logprobs for completion in completions]).flatten()
    limit = 2 * (theirs - truth).abs().mean()
    assert max((sampled - truth).abs().mean(), (learned - truth).abs().mean()) < limit
    assert (rounded - truth).abs().mean() > 4 * limit  # what scores in bfloat16 would cost


@pytest.mark.parametrize("bias", [32.0, 64.0])
def test_a_model_whose_biases_magnify_all_rounding_keeps_the_fast_path(bias):
    assert path_of(make_trainer(biased_qwen(bias, exact=False))) == "fast"
