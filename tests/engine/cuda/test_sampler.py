"""On a pretend card, the kernel's sampler draws what the plain one does, with and without graphs."""

import gc
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rlhf_reinforce.engine.sampling.interface import Limits, Request
from rlhf_reinforce.engine.sampling.scheduler import PagedSampler
from tests.support.families import FAST
from tests.support.sampling import LIMITS, REQUESTS, WORDS, assert_same, small_sampler, with_backend
from tests.support.tiny import EOS, tiny_model
from tests.support.updates import make_trainer, nudge

pytestmark = pytest.mark.usefixtures("trusted_cuda")
FEW, SHORT = REQUESTS[2:4], Limits(9, 0.8, [EOS])


def samplers(kind="llama", **settings):
    """The kernel's, and a plain one."""
    parts = make_trainer(tiny_model(kind, **FAST[kind]), **settings).parts
    return parts.sample, PagedSampler(parts.policy)


@pytest.mark.parametrize(
    ("kind", "rows", "pages", "without"),
    [
        ("llama", 512, None, "graphs,compile"),
        ("llama", 6, 9, "compile"),  # rows and pages change hands
        ("gemma2", 9, None, ""),
        ("deepseek_v3", 512, None, "graphs"),
    ],
)
def test_it_draws_what_the_plain_sampler_does(kind, rows, pages, without, monkeypatch):
    monkeypatch.setenv("RLHF_REINFORCE_WITHOUT", without)
    sampler, plain = samplers(kind)
    limits = LIMITS._replace(length=37, stop_ids=[EOS, 7])
    expected = plain(REQUESTS, limits)
    assert {completion.finished for completion in expected} == {True, False}
    assert_same(small_sampler(sampler.policy, rows, pages)(REQUESTS, limits), expected)


def test_rows_at_the_end_of_the_context_stay_within_it_while_later_ones_go_on():
    policy = make_trainer(tiny_model("gpt2", max_position_embeddings=64)).parts.policy
    requests = [Request(WORDS[n : n + 44], [(n,)]) for n in range(12)]
    limits = Limits(20, 1.0, [EOS, 7, 8])
    assert_same(small_sampler(policy, rows=4)(requests, limits), PagedSampler(policy)(requests, limits))


def test_a_prompt_wider_than_the_page_table_gets_a_wider_one():
    policy = with_backend(make_trainer().parts.policy, page_size=1)
    sampler = policy.new_sampler()
    for requests in (FEW[:1], REQUESTS[:1]):
        assert_same(sampler(requests, SHORT), PagedSampler(policy)(requests, SHORT))


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("settings", [{}, {"lora_r": 0}, {"lora_target_modules": ["q_proj"]}], ids=str)
def test_graphs_are_kept_across_steps_and_see_the_new_weights(settings, copies, cuda):
    if not copies:
        cuda.total_memory = 2**18
    sampler, plain = samplers("qwen2", **settings)
    assert (sampler.policy.backend.prepack is not None) == copies
    sampler(FEW, SHORT)
    captured = len(cuda.graphs)
    nudge(sampler.policy.model, 0.1)
    others = [Request(WORDS[1 : 1 + len(request.prompt)], request.seeds) for request in FEW]
    assert_same(sampler(others, SHORT), plain(others, SHORT))
    assert len(cuda.graphs) == captured > 0


def test_the_same_graphs_serve_other_temperatures_stop_tokens_and_limits(cuda):
    sampler, plain = samplers()
    sampler(FEW, SHORT)
    captured = len(cuda.graphs)
    for changes in ({"temperature": 2.0}, {"stop_ids": [5, 6, 7]}, {"length": 1}, {"length": 3}):
        limits = SHORT._replace(**changes)
        assert_same(sampler(FEW, limits), plain(FEW, limits))
    assert len(cuda.graphs) == captured


def test_graphs_are_made_anew_when_weights_move_or_the_cache_grows():
    sampler, plain = samplers(lora_r=0)
    before, policy = sampler(FEW, SHORT), sampler.policy
    with policy.using({name: weight.data * 1.5 for name, weight in policy.weights.items()}):
        assert_same(sampler(FEW, SHORT), plain(FEW, SHORT))
    assert_same(sampler(FEW, SHORT), before)
    assert_same(sampler(REQUESTS, SHORT), plain(REQUESTS, SHORT))


def test_the_host_waits_for_the_device_far_less_than_once_a_token(cuda):
    sampler, waits = samplers()[0], []
    for length in (129, 129, 65):
        before = cuda.waits
        sampler(FEW, Limits(length, 1.0, []))
        waits.append(cuda.waits - before)
    assert 0 < waits[1] - waits[2] < 64 / 3


def test_memory_goes_back_at_once_when_the_update_needs_it(cuda):
    sampler, plain = samplers()
    expected = plain(FEW, SHORT)
    sampler(FEW, SHORT)
    held = [weakref.ref(x) for x in (*tree_leaves(sampler.decoder.cache.layers), *sampler.stored.values())]
    cuda.free_memory = 2**20
    gc.disable()
    try:
        assert_same(sampler(FEW, SHORT), expected)
        assert held and not any(reference() is not None for reference in held)
    finally:
        gc.enable()
    assert_same(sampler(FEW, SHORT), expected)


def test_a_call_in_the_callers_inference_mode_does_not_spoil_the_next():
    sampler, plain = samplers()
    sampler.release()
    with torch.inference_mode():
        sampler(FEW, SHORT)
    assert_same(sampler(FEW, SHORT), plain(FEW, SHORT))


def test_an_interrupted_call_leaves_nothing_behind(monkeypatch):
    sampler, plain = samplers()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rlhf_reinforce.engine.cuda.decoder.KernelDecoder.advance", lambda *_: 1 / 0)
        sampler(FEW, SHORT)
    assert_same(sampler(FEW, SHORT), plain(FEW, SHORT))
    assert sampler.decoder.cache.used == 0
