"""The output head is exact, and never holds all logits."""

import threading
from contextlib import contextmanager

import psutil
import pytest
import torch

from rlhf_reinforce.rollouts import Completion, Group, Prompt, Score
from tests.support.tiny import tiny_model
from tests.support.updates import check_update, learn, make_reference, make_trainer, stored_in

VOCAB = 150_000


def large_trainer(**settings):
    model = tiny_model(vocab_size=VOCAB, hidden_size=8, num_hidden_layers=1)
    return make_trainer(model, micro_batch_tokens=4096, sampler_correction=None, **settings)


def group(size, length):
    ids = torch.randint(VOCAB, (size, length), generator=torch.Generator().manual_seed(0)).tolist()
    completions = [Completion(row, [0.0] * length, 0.0, True) for row in ids]
    return Group(Prompt([1, 5], ""), completions, [Score("", [n * n / length] * length) for n in range(size)])


@contextmanager
def watching_memory():
    """Yields a list that fills with the process's size."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def test_an_update_takes_less_memory_than_one_tensor_of_logits():
    trainer = large_trainer()
    with watching_memory() as sizes:
        metrics, _ = learn(trainer, [group(16, 128)], 1)
    assert metrics["grad_norm"] > 0
    assert max(sizes) - sizes[0] < 2048 * VOCAB * 4 / 2


@pytest.mark.parametrize("settings", [{"lora_r": 0}, {"lora_target_modules": ["lm_head"]}], ids=str)
def test_a_head_that_learns_keeps_no_logits_for_the_backward_pass(settings):
    trainer, shapes = large_trainer(**settings), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        metrics, _ = learn(trainer, [group(2, 10)], 1)
    assert metrics["grad_norm"] > 0
    assert shapes and (20, VOCAB) not in shapes


@pytest.mark.parametrize("lora_r", [0, 16])
def test_chunks_of_a_large_vocabulary_add_up_to_the_plain_update(lora_r):
    trainer = large_trainer(lora_r=lora_r, entropy_coef=0.5, learning_rate=0.5)
    check_update(trainer, make_reference(trainer), [group(2, 60)])


@pytest.mark.parametrize("targets", ["all-linear", ["lm_head"]], ids=["frozen", "learning"])
def test_log_probs_from_bfloat16_logits_are_exact_in_float32(targets):
    model = stored_in(torch.bfloat16, tiny_model(initializer_range=1.0))
    policy = make_trainer(model, lora_target_modules=targets).parts.policy
    hidden, tokens = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.arange(40)
    with policy.training():
        logits = policy.head.layer(hidden)
        exact = (logits.double() / 0.7).log_softmax(-1)[tokens, tokens]
        for learning in (False, True):
            logprobs = policy.score(hidden.requires_grad_(learning), tokens, 0.7)[:, 0]
            assert (logits.dtype, logprobs.dtype) == (torch.bfloat16, torch.float32)
            assert logprobs.tolist() == pytest.approx(exact.tolist(), abs=1e-4)


def test_no_tokens_get_no_scores():
    policy = make_trainer().parts.policy
    assert policy.score(torch.zeros(0, 32, requires_grad=True), torch.zeros(0, dtype=torch.long), 1.0).shape == (0, 1)


def test_a_frozen_head_that_the_caller_changes_is_followed():
    trainer = make_trainer(tiny_model(tie_word_embeddings=False))
    trainer.evaluate()
    trainer.model.get_output_embeddings().weight.data[7] *= 3
    assert check_update(trainer, make_reference(trainer))[0]["sampler_gap"] < 1e-5
