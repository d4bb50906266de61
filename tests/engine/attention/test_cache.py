"""Sequences that share pages never see each other's writes, and no page is lost."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.engine.attention.cache import Cache, CacheLayout, LayerShape

LAYOUT = CacheLayout({"layer": LayerShape(1, 1, 1)}, 3, torch.float32, torch.float32)
ACTIONS = st.tuples(st.sampled_from(["write", "write", "fork", "end"]), st.integers(0, 99), st.integers(1, 7))


@given(st.lists(ACTIONS, min_size=20))  # in short lists, two sequences rarely write to a page that they share
def test_any_order_of_writing_forking_and_ending_keeps_each_sequence_whole(actions):
    cache, sequences, numbers = Cache(LAYOUT, torch.device("cpu")), [([], [])], iter(range(1, 10**6))
    for action, which, count in actions:
        pages, written = sequences[which % len(sequences)]
        if action == "fork":
            sequences.append((cache.share(pages), list(written)))
        elif action == "end" and len(sequences) > 1:
            cache.release(sequences.pop(which % len(sequences))[0])
        elif action == "write":
            write = (pages, len(written), len(written) + count)
            cache.grow(max(cache.size, cache.used + cache.shortfall(*write)))
            cache.reserve([write])
            positions, new = torch.arange(*write[1:]), torch.tensor([float(next(numbers)) for _ in range(count)])
            cache.write("layer", torch.tensor(pages)[positions // 3], positions % 3, *[new[:, None, None]] * 2)
            written += new.tolist()
        for pages, written in sequences:
            assert all(pool[pages].flatten()[: len(written)].tolist() == written for pool in cache.layers["layer"])
        assert cache.used == len({page for pages, _ in sequences for page in pages} - {0})
