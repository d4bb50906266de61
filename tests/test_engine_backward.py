"""The backward passes that are written by hand give the true gradient, and keep little."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F

from rlhf_reinforce.engine import device, products
from rlhf_reinforce.engine.attention import Rule
from rlhf_reinforce.engine.blocks import PackedAttention
from rlhf_reinforce.engine.packing import Family, pack

from .test_update import check_update, flat, make_reference, make_trainer, relative_error
from .tiny import tiny_model


@pytest.mark.parametrize("rule", [Rule(0.4, None, None), Rule(0.4, 20, None), Rule(0.9, None, 1.5)], ids=str)
@pytest.mark.parametrize("keep", [False, True])
def test_attention_over_a_pack_has_the_gradient_of_a_plain_masked_softmax(rule, keep):
    packed = pack([Family([1] * 70, [[n] * 45 for n in range(2, 5)]), Family([1] * 9 + [7] * 30, [[2] * 20, [3]])])
    generator, count = torch.Generator().manual_seed(0), len(packed.tokens)
    shapes = [(1, 6, count, 8), (1, 2, count, 8), (1, 2, count, 5)]
    q, k, v = inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    grad = torch.randn(1, count, 6, 5, generator=generator)
    ours = PackedAttention(packed, q.device, keep)(None, q, k, v, rule)

    place, distance = torch.arange(count), packed.positions[:, None] - packed.positions
    seen = (place <= place[:, None]) & (place[:, None] < packed.reach) & (distance < (rule.window or count))
    scores = q.double() @ k.double().repeat_interleave(3, 1).mT * rule.scale
    scores = rule.cap * (scores / rule.cap).tanh() if rule.cap else scores
    plain = (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.double().repeat_interleave(3, 1)).transpose(1, 2)

    results = [[out.detach(), *torch.autograd.grad(out, inputs, grad)] for out in (ours, plain)]
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-5


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["k_proj", "down_proj"]},
        {"target_modules": "all-linear", "bias": "all", "use_rslora": True},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1], "rank_pattern": {"up_proj": 3}},
    ],
    ids=["some", "biases", "one layer"],
)
def test_the_lean_layer_trains_whichever_weights_an_adapter_names(adapter, monkeypatch):
    model = tiny_model(attention_bias=True, mlp_bias=True)
    mlp, trainer = type(model.model.layers[0].mlp), make_trainer(get_peft_model(model, LoraConfig(**adapter)))
    _, groups = check_update(trainer, make_reference(trainer))
    monkeypatch.setattr(mlp, "forward", None)
    assert trainer.learner.update(groups, 2)[0]["grad_norm"] > 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora_r", [0, 16])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_the_update_in_bfloat16_is_near_the_one_in_float32(kind, lora_r, checkpointing):
    def change(trainer):
        before = flat(trainer.model)
        trainer.learner.update(groups, 1)
        return flat(trainer.model) - before

    settings = {"lora_r": lora_r, "sampler_correction": None, "gradient_checkpointing": checkpointing}
    groups = make_trainer(tiny_model(kind), **settings).step().groups
    halved, exact = (make_trainer(tiny_model(kind), dtype=dtype, **settings) for dtype in ("bfloat16", "float32"))
    assert relative_error(change(halved), change(exact)) < 0.05


def test_what_a_layer_keeps_for_the_backward_pass_is_small_and_linear_in_the_tokens():
    def numbers_kept(layers, tokens):
        policy = make_trainer(tiny_model(num_hidden_layers=layers, max_position_embeddings=1024), lora_r=1).parts.policy
        weights, kept = {weight.data_ptr() for weight in policy.model.parameters()}, {}

        def note(x):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // 4
            return x

        with policy.training(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            hidden = policy.hidden([Family([1], [[5] * tokens])])
        assert hidden.requires_grad
        return sum(size for address, size in kept.items() if address not in weights)

    # Two states, attention's output, q and k, copies of k and v, the gate and up, and seven adapters of rank 1.
    per_token = 3 * 32 + (32 + 16) + 2 * 16 + 2 * 48 + 7
    for tokens in (64, 512):
        assert 0 < numbers_kept(3, tokens) - numbers_kept(2, tokens) <= per_token * tokens


@pytest.mark.parametrize("avx512", [False, device.ONEDNN])
def test_float32_products_are_right_through_either_library(avx512, monkeypatch):
    monkeypatch.setattr(products, "_AVX512", avx512)
    for kind, lora_r in [("llama", 16), ("llama", 0), ("gpt2", 16), ("gpt2", 0)]:
        trainer = make_trainer(tiny_model(kind), lora_r=lora_r)
        check_update(trainer, make_reference(trainer))


@pytest.mark.parametrize("avx512", [False, device.ONEDNN])
@pytest.mark.parametrize("biased", [False, True])
def test_a_packed_weight_gives_the_product_for_any_count_of_rows(avx512, biased, monkeypatch):
    monkeypatch.setattr(products, "_AVX512", avx512)
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(120, 70, generator=generator), torch.randn(120, generator=generator) if biased else None
    multiply = products.packed_product(weight, bias)
    for shape in [*((rows, 1) for rows in range(1, 36)), (1, 257), (3, 100), (64,)]:
        x = torch.randn(*shape, 90, generator=generator)[..., 20:]  # not contiguous
        torch.testing.assert_close(multiply(x), F.linear(x, weight, bias), atol=1e-4, rtol=0)
    assert multiply(torch.zeros(0, 70)).shape == (0, 120)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [1e-7, 0.02, 1e6])
def test_a_frozen_weight_gives_float32_products_however_it_was_stored(stored, scale):
    generator = torch.Generator().manual_seed(0)
    weight, x, bias = (torch.randn(shape, generator=generator) for shape in [(1100, 70), (2, 5, 70), (1100,)])
    weight, bias = (weight * scale).to(stored).nan_to_num().float(), bias * scale
    exact = F.linear(x.double(), weight.double(), bias.double())
    assert relative_error(products.frozen_product(weight, bias)(x), exact) < 5e-7


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_model_stored_in_bfloat16_and_run_in_float32_matches_the_reference(kind):
    model = tiny_model(kind)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    trainer = make_trainer(model, entropy_coef=0.1)
    metrics, _ = check_update(trainer, make_reference(trainer))
    assert metrics["sampler_gap"] < 1e-5


@pytest.mark.parametrize("threads", [4], indirect=True)
def test_several_threads_give_the_same_bits_each_time(threads):
    policy = make_trainer(tiny_model(num_hidden_layers=1, hidden_size=256)).parts.policy
    family, seen = Family([1, 5, 6], [[7 + n % 30] for n in range(1024)]), set()  # all predicted from one state
    grad = torch.randn(1024, 256, generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        with policy.training():
            grads = torch.autograd.grad(policy.hidden([family]), list(policy.weights.values()), grad)
        seen.add(torch.cat([x.flatten() for x in grads]).numpy().tobytes())
    assert len(seen) == 1 and not torch.are_deterministic_algorithms_enabled()


def test_passes_that_overlap_leave_torchs_deterministic_mode_as_it_was():
    first, second = (device.repeatable(torch.device("cpu")) for _ in range(2))  # as of reward models in two threads
    first.__enter__()
    with second:
        assert torch.are_deterministic_algorithms_enabled()
        first.__exit__(None, None, None)
    assert not torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
