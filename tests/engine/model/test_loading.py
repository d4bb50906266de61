"""A caller's model keeps its values, and is followed in whatever state peft has it."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rlhf_reinforce import RewardConfig, RewardTrainer, UserError
from rlhf_reinforce.rewards.model import RewardModel
from tests.support.classifiers import classifier
from tests.support.families import FAST
from tests.support.reference import forward
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.updates import check_rounded_update, make_trainer, nudge, path_of, stored_in

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def values(model):
    """By parameter, since peft renames them."""
    return {weight: weight.detach().float().clone() for weight in model.parameters()}


def unchanged(before):
    return all(weight.float().equal(value) for weight, value in before.items())


@pytest.mark.parametrize("setting", ["auto", "float32", "bfloat16"])
@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_no_weight_is_rounded_whatever_the_dtypes(stored, setting):
    model, judge = stored_in(stored, tiny_model()), stored_in(stored, classifier())
    before = values(model) | values(judge)
    trainer = make_trainer(model, dtype=setting)
    assert trainer.step().metrics["grad_norm"] > 0 and path_of(trainer) == "fast"
    assert len(RewardModel(judge, tokenizer=tiny_tokenizer(), dtype=setting)(["a"], ["b"])) == 1
    assert unchanged(before)
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("card", "copies"), [(5, True), (3, False)])
def test_a_float16_model_is_copied_for_sampling_only_if_that_fits(card, copies, trusted_cuda, caplog):
    model = stored_in(torch.float16, tiny_model())
    trusted_cuda.total_memory = card * sum(weight.nbytes for weight in make_trainer().model.parameters()) // 2
    trainer = make_trainer(model, dtype="auto")
    assert (trainer.parts.policy.backend.prepack is not None) == copies
    assert trainer.step().metrics["sampler_gap"] < 0.05
    assert "Load it in bfloat16" in caplog.text


def test_a_float32_model_computes_in_bfloat16_when_asked():
    model = stored_in(torch.float32, stored_in(torch.bfloat16, tiny_model()))
    metrics, _ = check_rounded_update(make_trainer(model, dtype="bfloat16"))
    assert metrics["sampler_gap"] > 0


@pytest.mark.parametrize("lora_r", [16, 0])
def test_a_router_that_transformers_keeps_in_float32_stays_so_and_computes_so(lora_r):
    experts = {
        "first_k_dense_replace": 0,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    tiny = tiny_model("deepseek_v3", **FAST["deepseek_v3"], **experts, moe_intermediate_size=8)
    tiny.model.layers[0].mlp.gate.e_score_correction_bias.normal_(std=0.01)
    tiny.save_pretrained("model")
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    router, seen = model.model.layers[0].mlp.gate, set()
    before = {name: x.float().clone() for name, x in router.state_dict().items()}
    assert torch.float32 in {x.dtype for x in router.state_dict().values()}
    targets = {"lora_target_modules": ["o_proj"]} if lora_r else {}
    trainer = make_trainer(model, nudged=False, lora_r=lora_r, learning_rate=0, **targets)
    router.register_forward_hook(lambda _, args, out: seen.update(x.dtype for x in out if x.is_floating_point()))
    trainer.step()
    assert all(x.float().equal(before[name]) for name, x in router.state_dict().items())
    assert seen == {torch.float32} and path_of(trainer) == "fast"


def test_a_head_that_its_owner_keeps_in_float32_computes_so():
    model = stored_in(torch.bfloat16, tiny_model(tie_word_embeddings=False))
    model.lm_head.float().weight.data += 1e-4
    before, trainer, seen = values(model), make_trainer(model), set()
    model.lm_head.register_forward_hook(lambda _, args, out: seen.update([out.dtype] if out.numel() else []))
    assert trainer.step().metrics["sampler_gap"] < 0.05
    assert unchanged(before) and seen == {torch.float32}


class Packed(torch.nn.Parameter):
    """As bitsandbytes holds 4-bit numbers, which it can store in any dtype."""


def as_fp8(model):
    model.model.layers[0].mlp.up_proj.to(torch.float8_e4m3fn)


def as_packed(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = Packed(layer.weight.data, requires_grad=False)


def as_declared(model):
    model.is_quantized = True  # as for GPTQ, whose numbers are buffers


@pytest.mark.parametrize("quantise", [as_fp8, as_packed, as_declared])
def test_a_quantised_model_is_refused_untouched(quantise):
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(10)]
    for model, start in [
        (tiny_model(), lambda model: make_trainer(model, dtype="float32")),
        (classifier(), lambda model: RewardTrainer(model, pairs, RewardConfig(), tokenizer=tiny_tokenizer())),
    ]:
        quantise(stored_in(torch.float16, model))
        before, kinds = values(model), [(name, weight.dtype) for name, weight in model.named_parameters()]
        with pytest.raises(UserError, match="quantised.*Load it in bfloat16 or float32"):
            start(model)
        assert unchanged(before) and kinds == [(name, weight.dtype) for name, weight in model.named_parameters()]


def assert_evaluates_as_peft_does(trainer):
    """Returns what it sampled."""
    groups = trainer.evaluate().groups
    model = copy.deepcopy(trainer.model).cpu()
    for group in groups:
        expected = forward(model, group.prompt.ids, group.completions[0].ids, 1.0)[0]
        assert group.completions[0].logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    return [logprob for group in groups for logprob in group.completions[0].logprobs]


@pytest.mark.parametrize(
    ("kind", "dora", "device"),
    [
        ("llama", False, "cpu"),
        ("gpt2", False, "cpu"),
        ("bloom", False, "cpu"),
        ("llama", False, "cuda"),
        ("llama", True, "cuda"),
    ],
)
def test_evaluation_follows_an_adapter_that_is_disabled_merged_or_switched(kind, dora, device, request):
    if device == "cuda":
        request.getfixturevalue("trusted_cuda")
    lora = LoraConfig(target_modules="all-linear", use_dora=dora, fan_in_fan_out=kind == "gpt2")
    model = get_peft_model(tiny_model(kind), lora)
    trainer = make_trainer(model, max_completion_length=4)
    adapted = assert_evaluates_as_peft_does(trainer)
    with model.disable_adapter():
        assert assert_evaluates_as_peft_does(trainer) != pytest.approx(adapted, abs=1e-3)
    model.merge_adapter()
    assert assert_evaluates_as_peft_does(trainer) == pytest.approx(adapted, abs=1e-4)
    with model.disable_adapter():  # which unmerges it
        assert assert_evaluates_as_peft_does(trainer) != pytest.approx(adapted, abs=1e-3)
    assert assert_evaluates_as_peft_does(trainer) == pytest.approx(adapted, abs=1e-4)
    model.add_adapter("other", copy.deepcopy(lora))
    model.set_adapter("other")
    nudge(model.to(model.device), seed=5)
    assert assert_evaluates_as_peft_does(trainer) != pytest.approx(adapted, abs=1e-3)


def test_an_adapter_that_could_get_no_gradient_is_not_trained():
    trainer = make_trainer()
    with trainer.model.disable_adapter(), pytest.raises(UserError, match="outside `disable_adapter"):
        trainer.step()
    trainer.model.merge_adapter()
    for start in (trainer.step, lambda: make_trainer(trainer.model)):
        with pytest.raises(UserError, match="unmerge_adapter"):
            start()
    trainer.model.unmerge_adapter()
    trainer.model.add_adapter("other", LoraConfig())
    trainer.model.set_adapter("other")
    with pytest.raises(UserError, match="set_adapter"):
        trainer.step()
    trainer.model.set_adapter("default")
    assert trainer.step().metrics["grad_norm"] > 0 and trainer.steps == 1
