"""What the samplers draw depends on the policy and the seed, and on nothing else."""

import logging
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.engine.draw import Limits, Request, draw, random_numbers
from rlhf_reinforce.engine.general import GeneralSampler

from .reference import forward
from .test_update import check_update, flat, make_reference, make_trainer, relative_error
from .tiny import BOS, EOS, VOCAB, tiny_model, tiny_tokenizer

PATHS = pytest.mark.parametrize("kind", ["llama", "bloom"], ids=["fast", "general"])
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


@pytest.fixture(scope="module")
def parts():
    return make_trainer().parts


@pytest.fixture(scope="module")
def expected(parts):
    return parts.sample(REQUESTS, LIMITS)


def test_completions_come_in_order_with_the_models_own_log_probs(parts, expected):
    prompts = [request.prompt for request in REQUESTS for _ in request.seeds]
    assert {completion.finished for completion in expected} == {True, False}
    for prompt, completion in zip(prompts, expected, strict=True):
        assert EOS not in completion.ids[:-1]
        assert completion.ids[-1] == EOS if completion.finished else len(completion.ids) == LIMITS.length
        logprobs = forward(parts.policy.model, prompt, completion.ids, LIMITS.temperature)[0]
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(("rows", "pages"), [(1, None), (3, None), (256, 1), (256, 9), (256, 18), (6, 28)])
def test_few_rows_and_pages_give_the_same_completions(parts, expected, rows, pages):
    assert_same(replace(parts.sample, max_rows=rows, max_pages=pages)(REQUESTS, LIMITS), expected)


@pytest.mark.parametrize(("rows", "chunk"), [(256, 100), (256, 5), (13, 100)])
def test_rows_that_agree_so_far_run_as_one_and_give_the_same_completions(parts, rows, chunk, monkeypatch):
    prompts = [WORDS[:60], WORDS[1:61], WORDS[:60], WORDS[:3]]
    requests = [Request(prompt, [(i, n) for n in range(6)]) for i, prompt in enumerate(prompts)]
    limits, states, run = Limits(20, 0.1, [EOS, 4, 5]), parts.policy.fast_states, []
    alone = replace(parts.sample, max_rows=1)(requests, limits)
    monkeypatch.setattr(type(parts.policy.head), "chunk_tokens", lambda *_: chunk)
    monkeypatch.setattr(parts.policy, "fast_states", lambda ids, *more: run.append(ids.shape) or states(ids, *more))
    assert_same(replace(parts.sample, max_rows=rows)(requests, limits), alone)
    pasts = [(i // 6, *ids[:end]) for i, ids in enumerate(tokens_of(alone)) for end in range(1, len(ids))]
    assert sum(count for count, tokens in run if tokens == 1) == len(set(pasts)) < 0.8 * len(pasts)
    assert len(set(map(tuple, tokens_of(alone)))) > 2 * len(prompts)


def test_a_callers_autocast_changes_no_completion(parts, expected):
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(parts.sample(REQUESTS, LIMITS), expected)


def test_a_completion_does_not_depend_on_the_others(parts, expected):
    backwards = [Request(request.prompt, request.seeds[::-1]) for request in reversed(REQUESTS)]
    assert_same(parts.sample(backwards, LIMITS)[::-1], expected)


@pytest.mark.parametrize("options", [{}, {"pads": False, "max_rows": 3}, {"caches": False}], ids=str)
def test_the_general_sampler_gives_the_same_completions(parts, options):
    policy, limits = make_trainer().parts.policy, LIMITS._replace(length=12, stop_ids=[EOS, 4, 5])
    policy.fast = False
    assert_same(GeneralSampler(policy, **options)(REQUESTS, limits), parts.sample(REQUESTS, limits))


def test_a_model_that_fits_only_once_is_sampled_with_its_adapters_unmerged(parts, expected, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=parts.policy.size)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert_same(parts.sample(REQUESTS, LIMITS), expected)
    trainer = make_trainer()
    check_update(trainer, make_reference(trainer))


def test_sampling_leaves_bfloat16_weights_and_the_model_as_they_were():
    trainer = make_trainer(dtype="bfloat16")
    model, ids = trainer.model, torch.tensor([WORDS[:9]])
    before, logits = {name: weight.clone() for name, weight in model.state_dict().items()}, model(ids).logits
    for cycle in range(100):
        trainer.parts.sample([Request([BOS], [(cycle,)])], Limits(1, 1.0, []))
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert torch.equal(model(ids).logits, logits)


@PATHS
def test_tokens_follow_the_full_softmax_whatever_the_generation_config(kind):
    model = tiny_model(kind, initializer_range=0.2)
    model.generation_config.update(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0, suppress_tokens=[9], min_new_tokens=2
    )
    trainer, count = make_trainer(model), 4000
    drawn = tokens_of(trainer.parts.sample([Request(WORDS[:3], [(n,) for n in range(count)])], Limits(2, 1.0, [])))
    ids = torch.tensor([[*WORDS[:3], token] for token in range(VOCAB)])
    probs = trainer.model(ids).logits.detach().softmax(-1)
    for place, chances in enumerate([probs[0, -2], probs[0, -2] @ probs[:, -1]]):
        counts = torch.bincount(torch.tensor(drawn)[:, place], minlength=VOCAB)
        assert ((counts - count * chances).abs() < 4 * (count * chances).sqrt() + 1).all()
    assert model.generation_config.top_k == 1


@PATHS
def test_every_declared_stop_id_ends_a_completion_and_is_trained_on(kind):
    model = tiny_model(kind)
    model.generation_config.eos_token_id = [EOS, *range(10, VOCAB)]
    trainer = make_trainer(model, stop_tokens=[], max_completion_length=30)
    assert trainer.step().metrics["completions/clipped_ratio"] == 0
    _, groups = check_update(trainer, make_reference(trainer))
    for ids in (completion.ids for group in groups for completion in group.completions):
        assert [token == EOS or token >= 10 for token in ids] == [False] * (len(ids) - 1) + [True]


@PATHS
def test_eos_in_the_prompt_is_attended_to_and_ends_nothing(kind):
    """The tokenizer pads with EOS, and its template puts one after each turn."""
    trainer = make_trainer(
        tiny_model(kind),
        rewards=[lambda finished: [0.0 if ended else -1.0 for ended in finished]],
        prompts=[[{"role": "user", "content": text}] for text in ("hi", "how are you?")],
        tokenizer=tiny_tokenizer(),
        prompts_per_step=2,
        num_generations=12,
        stop_tokens=[],
        temperature=3,
    )
    metrics, groups = check_update(trainer, make_reference(trainer))
    assert all(EOS in group.prompt.ids for group in groups)
    ends = {(c.ids[-1] == EOS, s.total) for g in groups for c, s in zip(g.completions, g.scores, strict=True)}
    assert ends == {(True, 0), (False, -1)}
    assert metrics["sampler_gap"] < 1e-5


def test_sampled_ids_are_never_tokenised_again():
    tokenizer = tiny_tokenizer(chat_template=None)
    tokenizer.add_tokens(["xy"])
    trainer = make_trainer(tiny_model(vocab_size=VOCAB + 1), tokenizer=tokenizer)
    pieces, sample = tokenizer.convert_tokens_to_ids(["x", "y"]), trainer.actor.sample
    assert tokenizer.encode("xy", add_special_tokens=False) == [VOCAB]

    def stub(requests, limits):
        first, *others = sample(requests, limits)
        return [replace(first, ids=pieces, logprobs=[-4.0, -4.0], finished=False), *others]

    trainer.actor.sample = stub
    _, groups = check_update(trainer, make_reference(trainer))
    assert (groups[0].completions[0].ids, groups[0].scores[0].text) == (pieces, "xy")


@PATHS
def test_checkpointing_changes_neither_tokens_nor_gradient(kind, caplog):
    plain, model = make_trainer(tiny_model(kind)), tiny_model(kind)
    model.gradient_checkpointing_enable()
    checkpointed, before = make_trainer(model, gradient_checkpointing=True), flat(plain.model)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        steps = plain.step(), checkpointed.step()
    assert steps[0].groups == steps[1].groups
    assert relative_error(flat(checkpointed.model) - before, flat(plain.model) - before) < 1e-5
    assert not caplog.records


def test_seed_step_prompt_and_member_each_have_their_own_random_numbers():
    def drawn(seed):
        trainer = make_trainer(prompts=["same"] * 3, seed=seed, nudged=False, learning_rate=0, stop_tokens=[])
        return [tuple(c.ids) for _ in range(2) for group in trainer.step().groups for c in group.completions]

    first = drawn(0)
    assert first == drawn(0)
    assert max(Counter(ids for ids in first + drawn(1) if len(ids) > 3).values()) == 1


@given(st.integers(1, 700), st.integers(0, 2**31), st.sampled_from([0.1, 3, 100]), st.sampled_from([0, 0.9]))
def test_draw_picks_a_possible_token_and_reports_it_truly(vocab, seed, spread, banned):
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(8, vocab, generator=generator)
    logits[(torch.rand(8, vocab, generator=generator) < banned) & (logits < logits.amax(1, keepdim=True))] = -torch.inf
    numbers = random_numbers([None, *((seed, row) for row in range(7))], 1)[:, 0]
    numbers[1:5] = torch.cartesian_prod(*[torch.tensor([2.0**-24, 1.0])] * 2)  # the extremes
    token, logprob, entropy = draw(logits.clone(), numbers, True)
    exact = torch.distributions.Categorical(logits=logits.double())
    assert token[0] == logits[0].argmax()
    assert logprob.isfinite().all()
    assert logprob.tolist() == pytest.approx(exact.log_prob(token).tolist(), abs=1e-4)
    assert entropy.tolist() == pytest.approx(exact.entropy().tolist(), abs=1e-4)


def test_draw_follows_the_distribution_over_a_large_vocabulary():
    count, logits = 20_000, torch.randn(300, generator=torch.Generator().manual_seed(0))
    tokens, _, _ = draw(logits.repeat(count, 1), random_numbers([(0,)], count)[0], False)
    expected = count * logits.softmax(0)
    chi_squared = ((torch.bincount(tokens, minlength=300) - expected) ** 2 / expected).sum()
    assert chi_squared < 299 + 4 * (2 * 299) ** 0.5


def test_rows_drawn_in_chunks_get_the_same_tokens(parts, expected, monkeypatch):
    monkeypatch.setattr(type(parts.policy.head), "chunk_tokens", lambda *_: 4)
    assert_same(parts.sample(REQUESTS, LIMITS), expected)
