"""Requests of many shapes, and the comparison of what two samplers made of them."""

from dataclasses import replace

import pytest

from rlhf_reinforce.engine.sampling.interface import Limits, Request

from .tiny import EOS

WORDS = [4 + n * n % 41 for n in range(130)]
REQUESTS = [
    Request(WORDS[start:end], [*((index, member) for member in range(size)), None])
    for index, (start, end, size) in enumerate([(0, 130, 3), (0, 64, 1), (5, 6, 4), (0, 60, 2), (9, 100, 0)])
]
LIMITS = Limits(70, 1.2, [EOS])


def tokens_of(completions):
    return [completion.ids for completion in completions]


def assert_same(completions, expected):
    assert tokens_of(completions) == tokens_of(expected)
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.finished == theirs.finished
        assert [*ours.logprobs, ours.entropy] == pytest.approx([*theirs.logprobs, theirs.entropy], abs=1e-4)


def with_backend(policy, **changes):
    return replace(policy, backend=replace(policy.backend, **changes))


def small_sampler(policy, rows, pages=None):
    """The policy's kind of sampler, with room for only so many rows and pages."""
    max_bytes = pages and pages * policy.new_sampler().layout.page_bytes
    return with_backend(policy, max_rows=rows, max_cache_bytes=max_bytes).new_sampler()
