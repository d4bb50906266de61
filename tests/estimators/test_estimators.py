"""The pure functions, against cases worked by hand and against naive sums."""

import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce import Config
from rlhf_reinforce import estimators as est
from tests.support.reference import rewards_to_go, value_targets


def episodes(rewards, size=1, mask=None, **more):
    rewards = torch.as_tensor(rewards, dtype=torch.float64)
    mask = torch.ones_like(rewards, dtype=torch.bool) if mask is None else mask
    return est.Episodes(rewards, mask, torch.ones(len(rewards), dtype=torch.bool), size, **more)


def loss(logprobs, batch, config):
    losses, _ = est.policy_loss(logprobs, logprobs.detach(), est.estimate(batch, config).advantages, batch.mask, config)
    return (losses * est.loss_weights(batch.mask, config.loss_divisor, config.max_completion_length)).sum()


def test_the_textbook_step():
    """A sigmoid policy at θ = 0 takes action 1 for a reward of 2, then action 2 for a reward of 8."""
    theta, batch, config = torch.zeros((), requires_grad=True), episodes([[2, 8]]), Config(baseline=5)
    estimate = est.estimate(batch, config)
    assert estimate.targets.tolist() == [[10, 8]]
    assert estimate.advantages.tolist() == [[5, 3]]
    loss(torch.stack([theta.sigmoid(), 1 - theta.sigmoid()]).log()[None], batch, config).backward()
    assert -theta.grad.item() == pytest.approx(1.0)
    torch.optim.SGD([theta], lr=0.1).step()
    assert theta.item() == pytest.approx(0.1)
    assert theta.sigmoid().item() == pytest.approx(0.5250, abs=5e-5)


@pytest.mark.parametrize("algorithm", ["reinforce", "rloo", "grpo"])
def test_a_gaussian_policy_learns_to_hit_a_target_at_each_time(algorithm):
    torch.manual_seed(0)
    targets, config = torch.tensor([2.0, -1.0, 0.5]), Config(algorithm=algorithm)
    mean, log_std = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Adam([mean, log_std], lr=0.05)
    for _ in range(150):
        policy = torch.distributions.Normal(mean, log_std.exp())
        actions = policy.sample((32,))
        optimizer.zero_grad()
        loss(policy.log_prob(actions), episodes(-((actions - targets) ** 2), size=8), config).backward()
        optimizer.step()
    assert mean.tolist() == pytest.approx(targets.tolist(), abs=0.15)
    assert log_std.exp().max() < 0.3


numbers, shares = st.floats(-10, 10), st.sampled_from([0, 0.3, 0.95, 1])
steps = st.lists(st.tuples(numbers, numbers), min_size=1, max_size=8)


@given(steps, shares, shares, st.integers(1, 12), st.integers(0, 3))
def test_returns_equal_their_sums_whatever_the_padding(steps, gamma, lam, n, padding):
    rewards, values = map(list, zip(*steps, strict=True))
    r, v = (torch.tensor([x + [0] * padding], dtype=torch.float64) for x in (rewards, values))
    for ours, expected in [
        (est.reward_to_go(r, gamma), rewards_to_go(rewards, gamma)),
        (est.n_step_returns(r, v, gamma, n), value_targets(rewards, values, gamma, n_steps=n)),
        (est.gae(r, v, gamma, lam) + v, value_targets(rewards, values, gamma, gae_lambda=lam)),
    ]:
        assert ours[0].tolist() == pytest.approx(expected + [0] * padding, abs=1e-9)


@pytest.mark.parametrize("padded_value", [0, 99, torch.nan])
def test_the_score_reaches_every_real_token_and_padding_none(padded_value):
    mask = torch.tensor([[True, True, False, False], [True] * 4])
    values = torch.zeros(2, 4, dtype=torch.float64).where(mask, padded_value)
    batch = episodes([[0, 3, 0, 0], [0, 0, 0, 7]], mask=mask, values=values)
    estimate = est.estimate(batch, Config(algorithm="ppo", gae_lambda=1, normalize_advantages="none"))
    assert estimate.targets.tolist() == estimate.advantages.tolist() == [[3, 3, 0, 0], [7, 7, 7, 7]]


@pytest.mark.parametrize("baseline", ["leave_one_out", "group_mean"])
@pytest.mark.parametrize("normalize", ["none", "group", "batch"])
@given(reward=st.just(0.35) | st.floats(-1e6, 1e6), size=st.integers(2, 9))
def test_equal_rewards_give_advantages_of_exactly_0(baseline, normalize, reward, size):
    batch = episodes([[reward]] * size + [[n] for n in range(size)], size)
    advantages = est.estimate(batch, Config(baseline=baseline, normalize_advantages=normalize)).advantages
    assert advantages[:size].tolist() == [[0]] * size
    assert advantages[size] < 0 < advantages[-1]


def test_one_reward_apart_from_seven_equal_ones_is_not_inflated():
    rewards = [0.35] * 7 + [0.95]
    expected = [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for r in rewards]
    advantages = est.estimate(episodes([[r] for r in rewards], 8), Config(algorithm="grpo")).advantages
    assert advantages[:, 0].tolist() == pytest.approx(expected, rel=1e-12)
    assert advantages.abs().max() < 3


@pytest.mark.parametrize(
    ("divisor", "expected"),
    [("tokens", 55 / 25), ("completions", 55 / 3), ("max_length", 55 / 60), ("own_length", 4 / 3)],
)
def test_excluded_tokens_stay_out_of_the_sum_and_the_token_count(divisor, expected):
    mask = torch.arange(15) < torch.tensor([[10], [15], [0]])  # the third row's 5 tokens are excluded
    losses = torch.tensor([[1.0], [3.0], [100.0]])
    assert (losses * est.loss_weights(mask, divisor, 20)).sum().item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rho", "advantage", "clipped"),
    [(1.5, 1, True), (1.25, 1, False), (0.5, 1, False), (0.75, -1, True), (0.85, -1, False), (1.5, -1, False)],
)
def test_clipping_stops_only_a_move_that_has_gone_far_enough(rho, advantage, clipped):
    rho = torch.tensor(rho, requires_grad=True)
    value, flagged = est.clipped_loss(rho, torch.tensor(advantage), 0.8, 1.28)
    value.backward()
    assert (bool(flagged), rho.grad.item()) == (clipped, 0 if clipped else -advantage)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("log_ratio", [200, -200])
def test_a_huge_log_ratio_leaves_loss_gradient_and_weights_finite(dtype, log_ratio):
    logprobs = torch.tensor([[-201.0, -201.0]], dtype=dtype, requires_grad=True)
    weights = est.loss_weights(torch.tensor([[True, False]]), "tokens", 2).float()
    value = (weights * est.kl_loss(logprobs, logprobs.detach(), logprobs.detach() + log_ratio)).sum()
    value.backward()
    assert logprobs.grad[0].tolist() == pytest.approx([-log_ratio, 0], rel=torch.finfo(dtype).eps)
    torch.optim.SGD([logprobs], lr=0.1).step()
    assert value.isfinite() and logprobs.isfinite().all()


def test_the_kl_loss_has_the_value_and_gradient_of_the_kl_from_the_policy():
    torch.manual_seed(0)
    logits, old, reference = torch.randn(3, 6, dtype=torch.float64).unbind()
    logprobs, old, reference = (x.log_softmax(0) for x in (logits.requires_grad_(), old, reference))
    expected = (old.exp() * est.kl_loss(logprobs, old, reference)).sum()
    exact = (logprobs.exp() * (logprobs - reference)).sum()
    torch.testing.assert_close(expected, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (expected, exact)))
