"""A token is drawn from the exact distribution, by numbers that depend on the seed and the position alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.engine.sampling.draw import draw, random_numbers


def numbers_of(seed, length):
    return torch.from_numpy(random_numbers(seed, length))


@given(st.integers(1, 700), st.integers(0, 2**31), st.sampled_from([0.1, 3, 100]), st.sampled_from([0, 0.9]))
def test_draw_picks_a_possible_token_and_reports_it_truly(vocab, seed, spread, banned):
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(8, vocab, generator=generator)
    logits[(torch.rand(8, vocab, generator=generator) < banned) & (logits < logits.amax(1, keepdim=True))] = -torch.inf
    numbers = torch.cat([numbers_of(own, 1) for own in (None, *((seed, row) for row in range(7)))])
    numbers[1:5] = torch.cartesian_prod(*[torch.tensor([2.0**-24, 1.0])] * 2)  # the extremes
    token, logprob, entropy = draw(logits.clone(), numbers, True)
    exact = torch.distributions.Categorical(logits=logits.double())
    assert token[0] == logits[0].argmax()
    assert logprob.isfinite().all()
    assert logprob.tolist() == pytest.approx(exact.log_prob(token).tolist(), abs=1e-4)
    assert entropy.tolist() == pytest.approx(exact.entropy().tolist(), abs=1e-4)


def test_draw_follows_the_distribution_over_a_large_vocabulary():
    count, logits = 20_000, torch.randn(300, generator=torch.Generator().manual_seed(0))
    tokens, _, _ = draw(logits.repeat(count, 1), numbers_of((0,), count), False)
    expected = count * logits.softmax(0)
    chi_squared = ((torch.bincount(tokens, minlength=300) - expected) ** 2 / expected).sum()
    assert chi_squared < 299 + 4 * (2 * 299) ** 0.5


@given(st.integers(1, 300), st.integers(0, 300))
def test_more_random_numbers_begin_with_the_same_ones(length, more):
    assert numbers_of((1, 2), length + more)[:length].equal(numbers_of((1, 2), length))


def test_draws_that_share_a_row_of_logits_are_those_of_a_copy_each():
    logits, rows = torch.randn(3, 200, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 0, 2, 1, 2])
    numbers = torch.cat([numbers_of((0,), 4), numbers_of(None, 1)])
    assert draw(logits, numbers, True, rows).stacked().equal(draw(logits[rows], numbers, True).stacked())
