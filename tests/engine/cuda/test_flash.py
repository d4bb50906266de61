"""Flash attention's index tensors describe the pack rightly."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.engine.attention.interface import Rule
from rlhf_reinforce.engine.attention.packed import PackedAttention
from rlhf_reinforce.engine.attention.packing import TokenGroup, pack
from rlhf_reinforce.engine.cuda.flash import FlashAttention
from tests.support.pretend_kernels import slow_kernels

sequences = st.lists(st.integers(0, 1), min_size=1, max_size=6)  # two tokens, so that much is shared
groups = st.lists(st.builds(TokenGroup, sequences, st.lists(sequences, min_size=1, max_size=3)), min_size=1, max_size=3)


@given(groups, st.sampled_from([None, 1, 3]), st.booleans())
def test_flash_attention_over_a_pack_equals_plain_packed_attention(groups, window, recompute):
    packed = pack(groups)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(packed.tokens), 8, requires_grad=True) for heads in (4, 2, 2)]
    ours, results = FlashAttention(packed, "cpu"), []
    ours.recompute = recompute
    with slow_kernels():
        for attend in (ours, PackedAttention(packed, torch.device("cpu"))):
            out = attend(None, *inputs, Rule(0.4, window, None))
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
