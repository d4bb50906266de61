"""The self-check catches planted faults of each kind, and refuses no good model."""

from dataclasses import replace

import pytest
import torch

from rlhf_reinforce import RewardConfig, RewardTrainer
from rlhf_reinforce.engine import policy as policies
from rlhf_reinforce.engine.attention import packed
from rlhf_reinforce.engine.model import fused, projection
from rlhf_reinforce.engine.selfcheck import check_policy
from rlhf_reinforce.errors import Unsupported
from rlhf_reinforce.rewards.model import RewardModel
from tests.support.classifiers import classifier
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.updates import check_update, make_reference, make_trainer, path_of, stored_in
from tests.support.young_adapter import wide_model

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def test_a_sampler_that_merges_a_young_adapter_into_bfloat16_is_caught(monkeypatch):
    def merging(siblings, *_):
        weights = [x.weight if x.up is None else x.weight + x.scale * x.up @ x.down for x in siblings]
        return fused.plain_prepack(torch.cat(weights).bfloat16(), None)

    policy = make_trainer(wide_model(), nudged=False).parts.policy
    monkeypatch.setattr(policies, "fuse", merging)
    with pytest.raises(Unsupported, match="the sampler's"):
        check_policy(policy)


@DTYPES
def test_a_sampler_that_leaves_a_new_adapter_out_is_caught(dtype, monkeypatch):
    policy = make_trainer(stored_in(dtype, tiny_model()), nudged=False).parts.policy
    bare = lambda siblings, *rest: fused.fuse([replace(x, down=None, up=None) for x in siblings], *rest)  # noqa: E731
    monkeypatch.setattr(policies, "fuse", bare)
    with pytest.raises(Unsupported, match="the sampler's"):
        check_policy(policy)


def without_gradient_of_values(monkeypatch):
    own = packed._BlockAttention.backward

    def backward(ctx, grad):
        of_q, of_k, of_v, *rest = own(ctx, grad)
        return of_q, of_k, 0 * of_v, *rest

    monkeypatch.setattr(packed._BlockAttention, "backward", staticmethod(backward))


@DTYPES
def test_a_wrong_gradient_costs_the_fast_path(dtype, monkeypatch):
    without_gradient_of_values(monkeypatch)
    assert "gradient differed" in path_of(make_trainer(stored_in(dtype, tiny_model())))


def test_a_wrong_gradient_of_the_down_factors_costs_only_the_lean_layer(monkeypatch):
    def negated_downs(*args, own=projection._gradients):
        of_rows, of_weights = own(*args)
        return of_rows, [-grad if place % 4 == 2 else grad for place, grad in enumerate(of_weights)]

    monkeypatch.setattr(projection, "_gradients", negated_downs)
    trainer = make_trainer()
    assert path_of(trainer) == "fast"
    check_update(trainer, make_reference(trainer))


@pytest.mark.parametrize("faulty", [False, True])
def test_a_classifier_is_packed_only_if_its_gradient_is_right(faulty, monkeypatch):
    if faulty:
        without_gradient_of_values(monkeypatch)
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(10)]
    trainer = RewardTrainer(classifier(), pairs, RewardConfig(), tokenizer=tiny_tokenizer())
    assert trainer.classifier.packs != faulty


def with_offset(model):
    """In bfloat16, with logits that differ by far less than their size, as many published reward models' do."""
    model.score.bias = torch.nn.Parameter(torch.full([1], 100.0))
    return stored_in(torch.bfloat16, model)


def test_an_offset_in_a_classifiers_logits_hides_no_fault():
    def packs(model):
        return RewardModel(with_offset(model), tokenizer=tiny_tokenizer())._classifier.packs

    leaking, reading_first = classifier(), classifier()
    leaking.get_input_embeddings().register_forward_hook(lambda _, args, out: out.cumsum(1))

    def read_first(_, args, out):
        out.logits = reading_first.score(reading_first.model(args[0]).last_hidden_state[:, 0])

    reading_first.register_forward_hook(read_first)
    assert packs(classifier()) and not packs(leaking) and not packs(reading_first)


def test_a_classifier_that_padding_would_change_gets_none():
    model, tokenizer, texts = classifier("fnet", pad_token_id=2), tiny_tokenizer(), ["yes", "it may be so"]
    alone = [model(torch.tensor([tokenizer(text)["input_ids"]])).logits.item() for text in texts]
    assert RewardModel(model, tokenizer=tokenizer)(["", ""], texts) == pytest.approx(alone, abs=1e-5)


class TF32(torch.utils._python_dispatch.TorchDispatchMode):
    """Rounds the factors of each float32 product to 10 bits of mantissa, as a card does with TF32 switched on."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_", "linear", "matmul"):
            first = 1 if "add" in op.__name__ else 0
            args = [self.rounded(x) if first <= place < first + 2 else x for place, x in enumerate(args)]
        return op(*args, **kwargs or {})

    @staticmethod
    def rounded(x):
        return (x.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32) if x.dtype == torch.float32 else x


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_tf32_costs_a_good_float32_model_nothing_and_hides_no_fault(kind, monkeypatch):
    monkeypatch.setattr("rlhf_reinforce.engine.cpu.products.works", lambda _: False)  # so that all products round
    with TF32():
        trainer = make_trainer(tiny_model(kind))
        assert path_of(trainer) == "fast"
        assert trainer.step().metrics["sampler_gap"] > 1e-4
        assert RewardModel(classifier(kind), tokenizer=tiny_tokenizer())._classifier.packs
        model = tiny_model(kind)
        model.get_input_embeddings().register_forward_hook(lambda _, args, out: out + 0.01 * out.cumsum(1))
        assert path_of(make_trainer(model)).startswith("general")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_runs_where_the_caller_has_switched_gradients_off(mode):
    model, judge = tiny_model(), classifier()
    with mode():
        assert RewardModel(judge, tokenizer=tiny_tokenizer())._classifier.packs
    with torch.no_grad():
        assert path_of(make_trainer(model)) == "fast"
