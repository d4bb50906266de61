"""What the samplers draw depends on the policy and the seed, and on nothing else."""

import logging
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import torch

from rlhf_reinforce.engine.attention.cache import Cache
from rlhf_reinforce.engine.policy import Policy
from rlhf_reinforce.engine.sampling.decoder import Decoder
from rlhf_reinforce.engine.sampling.generate import GenerateSampler
from rlhf_reinforce.engine.sampling.interface import Limits, Request
from rlhf_reinforce.engine.sampling.scheduler import Scheduler
from tests.support.memory import peak_bytes
from tests.support.reference import forward
from tests.support.sampling import LIMITS, REQUESTS, WORDS, assert_same, small_sampler, tokens_of, with_backend
from tests.support.tiny import BOS, EOS, VOCAB, tiny_model, tiny_tokenizer
from tests.support.updates import check_update, flat, make_reference, make_trainer, relative_error, stored_in

PATHS = pytest.mark.parametrize("kind", ["llama", "bloom"], ids=["fast", "general"])


@pytest.fixture(scope="module")
def parts():
    return make_trainer().parts


@pytest.fixture(scope="module")
def expected(parts):
    return parts.sample(REQUESTS, LIMITS)


def test_completions_come_in_order_with_the_models_own_log_probs(parts, expected):
    assert parts.policy.packs  # or the self-check has stepped down, and the paged sampler is not under test
    prompts = [request.prompt for request in REQUESTS for _ in request.seeds]
    assert {completion.finished for completion in expected} == {True, False}
    for prompt, completion in zip(prompts, expected, strict=True):
        assert EOS not in completion.ids[:-1]
        assert completion.ids[-1] == EOS if completion.finished else len(completion.ids) == LIMITS.length
        logprobs = forward(parts.policy.model, prompt, completion.ids, LIMITS.temperature)[0]
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(("rows", "pages"), [(1, None), (3, None), (256, 1), (256, 9), (256, 18), (6, 28)])
def test_few_rows_and_pages_give_the_same_completions(parts, expected, rows, pages):
    assert_same(small_sampler(parts.policy, rows, pages)(REQUESTS, LIMITS), expected)


def test_completions_that_outgrow_the_cache_wait_and_come_out_the_same():
    policy = make_trainer(tiny_model(max_position_embeddings=1024)).parts.policy
    requests, limits = [Request(WORDS[:n], [(n, 0), (n, 1)]) for n in (3, 40)], Limits(420, 1.0, [])
    layout, found, sizes = policy.new_sampler().layout, [], []
    for max_pages in (1000, 38):  # 38 admit all four completions, but do not hold them to their ends
        with policy.sampling():
            cache = Cache(layout, policy.device)
            found.append(Scheduler(Decoder(policy, cache), limits, max_pages).run(requests))
        sizes.append(cache.size)
        assert cache.used == 0
    assert_same(*found)
    assert sizes[0] > 50 and sizes[1] == 38


def test_short_replies_take_the_same_memory_under_any_length_limit():
    sample, found = make_trainer(tiny_model(max_position_embeddings=8192)).parts.sample, []
    requests = [Request(WORDS[:n], [(n, member) for member in range(8)]) for n in (5, 60)]
    limits = [Limits(length, 1.0, range(4, 12)) for length in (256, 4096)]
    low, high = (peak_bytes(lambda own=own: found.append(sample(requests, own))) for own in limits)
    assert_same(*found)
    assert all(completion.finished for completion in found[0])
    assert high == low


@pytest.mark.parametrize(("rows", "chunk"), [(256, 100), (256, 5), (13, 100)])
def test_completions_that_agree_so_far_run_as_one_row_and_come_out_the_same(parts, rows, chunk, monkeypatch):
    prompts = [WORDS[:60], WORDS[1:61], WORDS[:60], WORDS[:3]]
    requests = [Request(prompt, [(i, n) for n in range(6)]) for i, prompt in enumerate(prompts)]
    limits, run = Limits(20, 0.1, [EOS, 4, 5]), []
    alone, sample = small_sampler(parts.policy, 1)(requests, limits), small_sampler(parts.policy, rows)
    monkeypatch.setattr(Policy, "chunk_tokens", chunk)
    with parts.policy.base.register_forward_pre_hook(lambda _, __, inputs: run.append(inputs), with_kwargs=True):
        assert_same(sample(requests, limits), alone)
    decoded = sum(int((inputs["position_ids"] > 0).sum()) for inputs in run if inputs["input_ids"].shape[1] == 1)
    pasts = [(i // 6, *ids[:end]) for i, ids in enumerate(tokens_of(alone)) for end in range(1, len(ids))]
    assert decoded == len(set(pasts)) < 0.8 * len(pasts)
    assert len(set(map(tuple, tokens_of(alone)))) > 2 * len(prompts)


def test_a_callers_autocast_changes_no_completion(parts, expected):
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(parts.sample(REQUESTS, LIMITS), expected)


def test_a_completion_does_not_depend_on_the_others(parts, expected):
    backwards = [Request(request.prompt, request.seeds[::-1]) for request in reversed(REQUESTS)]
    assert_same(parts.sample(backwards, LIMITS)[::-1], expected)


@pytest.mark.parametrize(
    ("pads", "options"), [(True, {}), (False, {"max_rows": 3}), (True, {"caches": False})], ids=str
)
def test_the_general_sampler_gives_the_same_completions(parts, pads, options):
    policy, limits = with_backend(parts.policy, attention=None, pads=pads), Limits(12, 1.2, [EOS, 4, 5])
    assert_same(GenerateSampler(policy, **options)(REQUESTS, limits), parts.sample(REQUESTS, limits))


@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "lm_head"]])
def test_a_model_that_fills_the_memory_is_sampled_without_a_copy_of_its_weights(targets, monkeypatch):
    def started():
        model = tiny_model("qwen2", intermediate_size=4000, num_hidden_layers=8)
        return make_trainer(model, lora_r=3, lora_target_modules=targets)

    roomy, few, limits = started(), REQUESTS[2:3], LIMITS._replace(length=3)
    size = sum(weight.nbytes for weight in roomy.model.parameters())
    memory = psutil.virtual_memory()._replace(total=2 * size)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    tight = started()
    assert_same(tight.parts.sample(REQUESTS, LIMITS), roomy.parts.sample(REQUESTS, LIMITS))
    assert peak_bytes(lambda: tight.parts.sample(few, limits)) < size / 3
    check_update(tight, make_reference(tight))


def test_sampling_leaves_bfloat16_weights_and_the_model_as_they_were():
    trainer = make_trainer(stored_in(torch.bfloat16, tiny_model()))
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
    pieces, sample = tokenizer.convert_tokens_to_ids(["x", "y"]), trainer.actor.sampler
    assert tokenizer.encode("xy", add_special_tokens=False) == [VOCAB]

    def stub(requests, limits):
        first, *others = sample(requests, limits)
        return [replace(first, ids=pieces, logprobs=[-4.0, -4.0], finished=False), *others]

    trainer.actor.sampler = stub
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


def test_rows_drawn_in_chunks_get_the_same_tokens(parts, expected, monkeypatch):
    monkeypatch.setattr(Policy, "chunk_tokens", 4)
    assert_same(parts.sample(REQUESTS, LIMITS), expected)
