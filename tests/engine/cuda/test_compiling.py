"""A few compiled graphs serve a whole run. They are traced on CPU, since the compiler skips the pretend card's code."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rlhf_reinforce.engine.cuda import flash
from rlhf_reinforce.engine.cuda.compiling import Compiler
from rlhf_reinforce.engine.cuda.speed_ups import with_speed_ups
from rlhf_reinforce.engine.footprint import measure_footprint
from rlhf_reinforce.engine.model.fused import plain_prepack
from rlhf_reinforce.engine.sampling.interface import Limits
from rlhf_reinforce.engine.selfcheck import check_policy
from tests.support.families import FAST
from tests.support.pretend_kernels import slow_kernels
from tests.support.sampling import REQUESTS, assert_same
from tests.support.tiny import EOS, tiny_model
from tests.support.updates import check_update, make_reference, make_trainer, stored_in

SHORT = Limits(9, 0.8, [EOS])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with slow_kernels():
        yield
    torch._dynamo.reset()


def speed_up(trainer, on, compiler, prepack=plain_prepack):
    """Gives the trainer the policy that a card would, and returns that."""
    plain = replace(trainer.parts.policy.backend, product=torch.nn.functional.linear, prepack=prepack, token_multiple=1)
    policy = replace(trainer.parts.policy, backend=with_speed_ups(plain, on, compiler))
    trainer.actor.sampler, trainer.learner.policy = policy.new_sampler(), policy
    return policy


# The graphs: a decoding layer and a training layer for each kind of attention, the draw, and the head. Gemma 2's cap
# rules out flash attention, so training compiles only its MLP.
@pytest.mark.parametrize(
    ("kind", "on", "prepack", "graphs"),
    [("llama", ["flash"], plain_prepack, 4), ("qwen2", ["flash"], None, 6), ("gemma2", [], plain_prepack, 5)],
)
def test_a_few_compiled_graphs_serve_all_layers_lengths_and_batch_sizes(kind, on, prepack, graphs):
    counter = CompileCounterWithBackend("eager")
    kinds = {"layer_types": FAST[kind]["layer_types"] * 2} if kind != "llama" else {}
    trainer = make_trainer(tiny_model(kind, **FAST[kind] | kinds, num_hidden_layers=4), learning_rate=0.5)
    reference, counts = make_reference(trainer), []
    speed_up(trainer, [*on, "kernel", "compile"], Compiler(counter), prepack)
    for _ in range(2):
        metrics, _ = check_update(trainer, reference)
        assert metrics["sampler_gap"] < 1e-5
        counts.append(counter.frame_count)
    assert_same(trainer.actor.sampler(REQUESTS, SHORT), trainer.parts.sample(REQUESTS, SHORT))
    assert counts == [graphs] * 2 == [counter.frame_count] * 2


def test_compiled_layers_give_the_reference_and_the_policy_the_same_graph(monkeypatch):
    monkeypatch.setattr(flash, "_RECOMPUTE_ABOVE", 0)
    counter = CompileCounterWithBackend("aot_eager")
    trainer = make_trainer(algorithm="grpo", beta=0.2, entropy_coef=0.5, gradient_checkpointing=True, learning_rate=0.5)
    reference = make_reference(trainer)
    speed_up(trainer, ["flash", "compile"], Compiler(counter))
    check_update(trainer, reference)
    assert counter.frame_count == 3  # the layer, and the head with and without its gradient


def test_training_runs_the_very_code_that_was_checked():
    trainer = make_trainer(stored_in(torch.bfloat16, tiny_model()), nudged=False, temperature=1.0)
    on = ["flash", "kernel", "compile"]
    check_policy(speed_up(trainer, on, Compiler("aot_eager")), 56, 24)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert measure_footprint(speed_up(trainer, on, Compiler("aot_eager"))).per_token > 0
        assert trainer.step().metrics["sampler_gap"] < 0.05
