"""Cases for the decode kernel, and its comparison with plain paged attention."""

import copy

import torch

from rlhf_reinforce.engine.attention.cache import Cache, CacheLayout, LayerShape
from rlhf_reinforce.engine.attention.interface import Rule
from rlhf_reinforce.engine.attention.paged import PagedAttention
from rlhf_reinforce.engine.cuda import kernel

PAGE = 64
# Query heads, the layer's shape, the rule, and each row's position.
CASES = {
    "uneven": (4, LayerShape(2, 16, 16), Rule(0.25, None, None), [0, 63, 64, 150]),
    "odd sizes": (3, LayerShape(1, 24, 10), Rule(0.3, None, None), [5, 130]),
    "window": (2, LayerShape(1, 8, 8), Rule(0.5, 70, None), [20, 69, 70, 197]),
    "window of one": (1, LayerShape(1, 8, 8), Rule(0.5, 1, None), [0, 128]),
    "cap": (2, LayerShape(2, 8, 8), Rule(4.0, 8, 1.5), [3, 66]),
    "large heads": (18, LayerShape(1, 256, 200), Rule(0.1, None, None), [100]),
    "long": (2, LayerShape(1, 8, 8), Rule(0.5, None, None), [2500]),
}


def cache_of(shape, pages, dtype, device):
    cache = Cache(CacheLayout({"layer": shape}, PAGE, dtype, dtype), device)
    cache.grow(pages)
    return cache


def compare_with_plain(case, dtype, device, tolerance):
    heads, shape, rule, positions = CASES[case]
    rows, width = len(positions), max(positions) // PAGE + 1
    torch.manual_seed(0)
    plain = cache_of(shape, rows * width, torch.float32, device)
    for tensor in plain.layers["layer"]:
        tensor.copy_(torch.randn(tensor.shape).to(dtype))
    ours = [tensor.to(dtype) for tensor in copy.deepcopy(plain.layers["layer"])]
    table, positions = (
        (torch.randperm(rows * width).view(rows, width) + 1).to(device),
        torch.tensor(positions).to(device),
    )
    sizes = [(heads, shape.key_size), (shape.heads, shape.key_size), (shape.heads, shape.value_size)]
    q, k, v = (torch.randn(rows, count, 1, size).to(device, dtype) for count, size in sizes)
    last = table.gather(1, positions[:, None] // PAGE)[:, 0]
    for page, position in zip(last, positions, strict=True):  # what an earlier row left there must not matter
        ours[0][page, :, :, position % PAGE :] = ours[1][page, :, position % PAGE :] = torch.nan

    expected = PagedAttention(plain, table, positions)("layer", q.float(), k.float(), v.float(), rule)
    found = kernel.KernelAttention(*ours, table, positions)("layer", q, k, v, rule)
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)
    for tensor, written in zip(ours, plain.layers["layer"], strict=True):
        assert tensor.float().where(~tensor.isnan(), written).equal(written)
    assert ours[0][last, :, :, positions % PAGE].equal(k[:, :, 0])
    assert ours[1][last, :, positions % PAGE].equal(v[:, :, 0])
