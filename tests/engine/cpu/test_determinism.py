"""An update on CPU gives the same bits each time."""

import pytest
import torch

from rlhf_reinforce.engine.attention.packing import TokenGroup
from rlhf_reinforce.engine.cpu.determinism import repeatable
from tests.support.tiny import tiny_model
from tests.support.updates import make_trainer


@pytest.mark.parametrize("threads", [4], indirect=True)
def test_several_threads_give_the_same_bits_each_time(threads):
    policy = make_trainer(tiny_model(num_hidden_layers=1, hidden_size=256)).parts.policy
    group, seen = TokenGroup([1, 5, 6], [[7 + n % 30] for n in range(1024)]), set()  # all predicted from one state
    grad = torch.randn(1024, 256, generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        with policy.training():
            grads = torch.autograd.grad(policy.hidden([group]), list(policy.weights.values()), grad)
        seen.add(torch.cat([x.flatten() for x in grads]).numpy().tobytes())
    assert len(seen) == 1 and not torch.are_deterministic_algorithms_enabled()


def test_passes_that_overlap_leave_torchs_deterministic_mode_as_it_was():
    first, second = (repeatable(torch.device("cpu")) for _ in range(2))  # as of reward models in two threads
    first.__enter__()
    with second:
        assert torch.are_deterministic_algorithms_enabled()
        first.__exit__(None, None, None)
    assert not torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
