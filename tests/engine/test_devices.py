"""Whole runs on a pretend CUDA or MPS device, which refuses what a real one would, give the CPU's results."""

import pytest
import torch

from rlhf_reinforce import RewardConfig, RewardTrainer
from rlhf_reinforce.rewards.model import RewardModel
from tests.support.classifiers import classifier
from tests.support.families import MODELS
from tests.support.pretend_device import pretend_device
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.toy_run import HELD_OUT, saved_state, toy
from tests.support.updates import check_update, make_reference, make_trainer, path_of

DEVICES = pytest.mark.parametrize("kind", ["cuda", "mps"])


@DEVICES
def test_the_pretend_device_refuses_what_a_real_one_does(kind):
    with pretend_device(kind) as pretend:
        there = torch.ones(3, device=kind) * 2
        assert (there.device.type, there.cpu().device.type, pretend.waits) == (kind, "cpu", 1)
        with pytest.raises(RuntimeError, match="mixes"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()
        with pytest.raises(RuntimeError, match="waits"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            there.sum().item()
        if kind == "mps":
            with pytest.raises(TypeError, match="float64"):
                there.double()


@DEVICES
def test_a_run_that_is_evaluated_saved_and_resumed_ends_as_on_cpu(kind, model_dir):
    settings = {"algorithm": "ppo", "num_iterations": 1, "beta": 0.1, "dtype": "float32", "held_out": HELD_OUT}
    settings |= {"optimizer": "sgd", "max_steps": 2}
    expected = toy(model_dir, output_dir="cpu", **settings).train()
    with pretend_device(kind):
        toy(model_dir, output_dir="run", callbacks=[lambda *_: True], **settings).train()
        trainer = toy(model_dir, output_dir="run", **settings)
        assert trainer.model.device.type == kind
        found = trainer.train(resume=True)
    assert found.after.metrics == pytest.approx(expected.after.metrics, abs=1e-4)
    torch.testing.assert_close(saved_state("run", 2), saved_state("cpu", 2), atol=1e-5, rtol=0)


@DEVICES
@pytest.mark.parametrize(("family", "path"), [("gpt2", "fast"), ("mixtral", "fast"), ("bloom", "general")])
def test_other_families_and_the_general_path_match_the_reference(kind, family, path):
    with pretend_device(kind):
        settings = {"gradient_checkpointing": True, "micro_batch_tokens": 40, "max_completion_length": 4}
        trainer = make_trainer(tiny_model(family, **MODELS[family]), learning_rate=0.5, **settings)
        assert path_of(trainer).startswith(path)
        check_update(trainer, make_reference(trainer))


def test_all_weights_train_in_bfloat16_on_a_card(cuda):
    trainer = make_trainer(lora_r=0, dtype="bfloat16", nudged=False, optimizer="adamw", learning_rate=1e-3)
    assert path_of(trainer) == "fast, with flash attention, the decode kernel, CUDA graphs, compiling"
    assert max(trainer.step().metrics["sampler_gap"] for _ in range(2)) < 0.05


@DEVICES
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_reward_models_train_and_score_as_on_cpu(kind, family):
    def trained_scores():
        pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "not so"} for n in range(10)]
        config = RewardConfig(optimizer="sgd", learning_rate=0.1, pairs_per_step=4)
        trainer = RewardTrainer(classifier(family), pairs, config, tokenizer=tiny_tokenizer())
        trainer.step()
        scores = RewardModel(trainer.model, tokenizer=tiny_tokenizer())(["a", "b"], ["yes", "not so"])
        return trainer.model.device.type, scores

    _, expected = trained_scores()
    with pretend_device(kind):
        assert trained_scores() == (kind, pytest.approx(expected, abs=1e-4))
