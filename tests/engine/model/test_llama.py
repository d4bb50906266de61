"""The lean layer gives the model's own results and gradients, and keeps little."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlhf_reinforce.engine.attention.packing import TokenGroup
from tests.support.tiny import tiny_model
from tests.support.updates import check_update, flat, learn, make_reference, make_trainer, relative_error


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
    assert learn(trainer, groups, 2)[0]["grad_norm"] > 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora_r", [0, 16])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_the_update_in_bfloat16_is_near_the_one_in_float32(kind, lora_r, checkpointing):
    def change(trainer):
        before = flat(trainer.model)
        learn(trainer, groups, 1)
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
            hidden = policy.hidden([TokenGroup([1], [[5] * tokens])])
        assert hidden.requires_grad
        return sum(size for address, size in kept.items() if address not in weights)

    # Two states, attention's output, q and k, copies of k and v, the gate and up, and seven adapters of rank 1.
    per_token = 3 * 32 + (32 + 16) + 2 * 16 + 2 * 48 + 7
    for tokens in (64, 512):
        assert 0 < numbers_kept(3, tokens) - numbers_kept(2, tokens) <= per_token * tokens
