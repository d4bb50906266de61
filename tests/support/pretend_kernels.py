"""Slow stand-ins, on CPU, for the two kernels that need a card: flash attention, and the Triton decode kernel."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
import torch


def slow_paged(q, k, v, keys, values, table, positions, scale, window, cap):
    """Writes each row's new key and value, gathers the row's pages, and attends over them in float32."""
    page_size = keys.shape[-1]
    pages, offsets = table.gather(1, positions[:, None] // page_size)[:, 0], positions % page_size
    keys[pages, :, :, offsets], values[pages, :, offsets] = k, v
    table = table[:, : int(positions.max()) // page_size + 1]
    own_keys = keys[table].permute(0, 2, 3, 1, 4).flatten(3).float()  # [rows, heads, size, tokens]
    own_values = values[table].transpose(1, 2).flatten(2, 3).float()
    scores = q.float().unflatten(1, (k.shape[1], -1)) @ own_keys * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    distance = positions[:, None, None, None] - torch.arange(scores.shape[-1])
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
    return (weights @ own_values).flatten(1, 2).to(q.dtype)


def slow_weights(q, k, starts, key_starts, max_q, max_k, scale, window_size_left, window_size_right):
    """[heads, queries, keys], by flash attention's rules: a sequence's last query lines up with its last key."""
    assert starts.dtype == key_starts.dtype == torch.int32 and q.is_contiguous() and k.is_contiguous()
    assert (starts[-1], key_starts[-1]) == (len(q), len(k))
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        assert b - a <= max_q and d - c <= max_k
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        seen[a:b, c:d] = (ahead <= window_size_right) & ((ahead >= -window_size_left) | (window_size_left < 0))
    return (by_head(q, q) @ by_head(k, q).mT * scale).masked_fill(~seen, -torch.inf).softmax(-1)


def by_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def slow_flash(q, k, v, *layout, **options):
    out = (slow_weights(q, k, *layout[:4], **options) @ by_head(v, q)).transpose(0, 1).to(q.dtype).contiguous()
    return out, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def slow_flash_backward(grad, q, k, v, _out, _lse, *layout, **options):
    weights, grad = slow_weights(q, k, *layout[:4], **options), by_head(grad, q)
    of_weights = grad @ by_head(v, q).mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * options["scale"]
    grads = of_scores @ by_head(k, q), of_scores.mT @ by_head(q, q), weights.mT @ grad
    summed = (g.unflatten(0, (x.shape[1], -1)).sum(1) for g, x in zip(grads, (q, k, v), strict=True))
    return tuple(g.transpose(0, 1).to(q.dtype).contiguous() for g in summed)


@contextmanager
def slow_kernels():
    pytest.importorskip("triton")
    from rlhf_reinforce.engine.cuda import kernel

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.dict(kernel._paged_attention._backend_fns, {None: slow_paged}),
    ):
        library.impl("_flash_attention_forward", slow_flash, "CPU")
        library.impl("_flash_attention_backward", slow_flash_backward, "CPU")
        yield
