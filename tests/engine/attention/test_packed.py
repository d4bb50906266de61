"""Attention over a pack equals a plain masked softmax, in results and in its hand-written gradient."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.engine.attention.interface import Rule
from rlhf_reinforce.engine.attention.packed import PackedAttention
from rlhf_reinforce.engine.attention.packing import TokenGroup, pack
from tests.support.updates import relative_error

GROUPS = [TokenGroup([1] * 70, [[n] * 45 for n in range(2, 5)]), TokenGroup([1] * 9 + [7] * 30, [[2] * 20, [3]])]
RULES = [Rule(0.4, None, None), Rule(0.4, 20, None), Rule(0.9, None, 1.5), Rule(0.4, 2, 3.0)]


def errors(groups, rule, block_size, dtype=torch.float32, shift=0.0):
    """Of the output, and of the gradients of q, k and v, against autograd in float64."""
    packed = pack(groups, 8)
    generator, count = torch.Generator().manual_seed(0), len(packed.tokens)
    shapes = [(1, 6, count, 8), (1, 2, count, 8), (1, 2, count, 5), (1, count, 6, 5)]
    q, k, v, grad = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    if shift:
        q[..., 0] = k[..., 0] = shift
    inputs = [x.requires_grad_() for x in (q, k, v)]
    ours = PackedAttention(packed, q.device, block_size)(None, q, k, v, rule)

    place, distance = torch.arange(count), packed.positions[:, None] - packed.positions
    seen = (place <= place[:, None]) & (place[:, None] < packed.reach) & (distance < (rule.window or count))
    scores = q.double() @ k.double().repeat_interleave(3, 1).mT * rule.scale
    scores = rule.cap * (scores / rule.cap).tanh() if rule.cap else scores
    plain = (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.double().repeat_interleave(3, 1)).transpose(1, 2)

    results = [[out.detach(), *torch.autograd.grad(out, inputs, grad)] for out in (ours, plain)]
    return [relative_error(found.double(), exact.double()) for found, exact in zip(*results, strict=True)]


@pytest.mark.parametrize("block_size", [1, 64, 256])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_long_runs_match_in_blocks_of_any_size(rule, block_size):
    assert max(errors(GROUPS, rule, block_size)) < 1e-5


sequences = st.lists(st.integers(0, 1), min_size=2, max_size=9)  # two tokens, so that much is shared


@given(
    st.lists(st.builds(TokenGroup, sequences, st.lists(sequences, min_size=1, max_size=4)), min_size=1, max_size=3),
    st.sampled_from(RULES),
    st.integers(1, 12),
)
def test_any_tree_of_sequences_matches(groups, rule, block_size):
    assert max(errors(groups, rule, block_size)) < 1e-4


@pytest.mark.parametrize("autocast", [False, True])
def test_scores_in_the_thousands_lose_nothing_in_bfloat16(autocast):
    with torch.autocast("cpu", torch.bfloat16, autocast):
        output, _, _, of_values = errors(GROUPS, RULES[0], 64, torch.bfloat16, shift=64.0)
    assert max(output, of_values) < 0.01
