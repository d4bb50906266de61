"""A bfloat16 model with an adapter that merging would round away whole, although it decides what the model says."""

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from .tiny import tiny_model
from .updates import plain_copy, stored_in

SIZE = 2.0**-4  # every adapted weight lies between this and twice this, in magnitude
SPACING = SIZE * 2.0**-7


@torch.no_grad()
def wide_model():
    model = tiny_model(hidden_size=256, intermediate_size=256, head_dim=32, num_hidden_layers=3, initializer_range=0.08)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(module.weight.sign() * SIZE * (1.05 + 0.5 * torch.rand_like(module.weight)))
    return stored_in(torch.bfloat16, model)


def with_young_adapter(prompt):
    """Returns the model and a word. The adapter makes that word, which was third after `prompt`, the likeliest.

    Each weight changes by an eighth of bfloat16's spacing there, in the direction of the gradient's first singular
    vectors.
    """
    model = get_peft_model(wide_model(), LoraConfig(r=1, lora_alpha=1, target_modules="all-linear"))
    exact = plain_copy(model, torch.float32).requires_grad_()
    logprobs = exact(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    word = int(logprobs.topk(3).indices[-1])
    logprobs[word].backward()
    for layer, twin in zip(model.modules(), exact.modules(), strict=True):
        if isinstance(layer, LoraLayer):
            left, _, right = torch.linalg.svd(twin.base_layer.weight.grad)
            layer.lora_A.default.weight.data = right[:1].sign() * SIZE
            layer.lora_B.default.weight.data = left[:, :1].sign() * SPACING / 8 / SIZE
    return model, word
