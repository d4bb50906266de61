"""The output head is exact, and never holds all logits."""

import threading
from contextlib import contextmanager

import psutil
import pytest
import torch

from rlhf_reinforce.engine import head as heads
from rlhf_reinforce.rollouts import Completion, Group, Prompt, Score

from .test_update import check_update, make_reference, make_trainer, relative_error
from .tiny import tiny_model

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
        metrics, _ = trainer.learner.update([group(16, 128)], 1)
    assert metrics["grad_norm"] > 0
    assert max(sizes) - sizes[0] < 2048 * VOCAB * 4 / 2


@pytest.mark.parametrize("settings", [{"lora_r": 0}, {"lora_target_modules": ["lm_head"]}], ids=str)
def test_a_head_that_learns_keeps_no_logits_for_the_backward_pass(settings):
    trainer, shapes = large_trainer(**settings), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        metrics, _ = trainer.learner.update([group(2, 10)], 1)
    assert metrics["grad_norm"] > 0
    assert shapes and (20, VOCAB) not in shapes


@pytest.mark.parametrize("lora_r", [0, 16])
def test_chunks_of_a_large_vocabulary_add_up_to_the_plain_update(lora_r):
    trainer = large_trainer(lora_r=lora_r, entropy_coef=0.5, learning_rate=0.5)
    check_update(trainer, make_reference(trainer), [group(2, 60)])


def test_log_probs_from_bfloat16_logits_are_exact_in_float32():
    head = make_trainer(tiny_model(initializer_range=1.0), dtype="bfloat16").parts.policy.head
    hidden, tokens = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.arange(40)
    logits = head.layer(hidden)
    exact = (logits.double() / 0.7).log_softmax(-1)[tokens, tokens]
    for learning in (False, True):
        logprobs = head.score(hidden.requires_grad_(learning), tokens, 0.7)[:, 0]
        assert (logits.dtype, logprobs.dtype) == (torch.bfloat16, torch.float32)
        assert logprobs.tolist() == pytest.approx(exact.tolist(), abs=1e-4)


@pytest.mark.parametrize("threads", [1, 3, 8], indirect=True)
@pytest.mark.parametrize(("vocab", "offset"), [(5, 0.0), (1501, 0.0), (1501, 10.0)])  # GPT-2's logits are far from 0
def test_a_head_run_as_attention_gives_the_plain_log_probs_and_gradient(vocab, offset, threads, monkeypatch):
    monkeypatch.setattr(heads, "is_avx2_float32", lambda weight: True)
    monkeypatch.delattr(heads.Head, "raw")
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, vocab, bias=False).requires_grad_(False)
    layer.weight.normal_()[:, 0] += offset
    hidden, tokens, grad = torch.randn(600, 24).requires_grad_(), torch.randint(vocab, (600,)), torch.randn(600, 1)
    found = heads.Head(layer, vocab, scale=1.3).score(hidden, tokens, 0.7)
    exact = (hidden.double() @ layer.weight.double().T * 1.3 / 0.7).log_softmax(-1).gather(1, tokens[:, None])
    torch.testing.assert_close(found, exact.float(), atol=3e-5, rtol=0)
    ours, plain = (torch.autograd.grad(scores, hidden, grad)[0] for scores in (found, exact))
    assert relative_error(ours, plain) < 1e-5


def test_no_tokens_get_no_scores():
    head = make_trainer().parts.policy.head
    assert head.score(torch.zeros(0, 32, requires_grad=True), torch.zeros(0, dtype=torch.long), 1.0).shape == (0, 1)


def test_a_frozen_head_that_the_caller_changes_is_followed():
    trainer = make_trainer(tiny_model(tie_word_embeddings=False))
    trainer.evaluate()
    trainer.model.get_output_embeddings().weight.data[7] *= 3
    assert check_update(trainer, make_reference(trainer))[0]["sampler_gap"] < 1e-5
