"""Products through oneDNN equal torch's own, which stand in where its private operators are missing."""

import pytest
import torch
from torch.nn import functional as F

from rlhf_reinforce.engine.cpu import products
from tests.support.tiny import tiny_model
from tests.support.updates import check_update, make_reference, make_trainer, path_of

needs_onednn = pytest.mark.skipif(not products.works(torch.float32), reason="needs oneDNN")


@needs_onednn
@pytest.mark.parametrize("biased", [False, True])
def test_a_packed_weight_gives_the_product_for_any_count_of_rows(biased):
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(120, 70, generator=generator), torch.randn(120, generator=generator) if biased else None
    multiply = products.prepack(weight, bias)
    for shape in [*((rows, 1) for rows in range(1, 36)), (1, 257), (3, 100), (64,)]:
        x = torch.randn(*shape, 90, generator=generator)[..., 20:]  # not contiguous
        torch.testing.assert_close(multiply(x), F.linear(x, weight, bias), atol=1e-4, rtol=0)
    assert multiply(torch.zeros(0, 70)).shape == (0, 120)


@needs_onednn
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize(("kind", "lora_r"), [("llama", 16), ("llama", 0), ("gpt2", 16), ("gpt2", 0)])
def test_float32_updates_are_right_through_either_library(kind, lora_r, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    trainer = make_trainer(tiny_model(kind), lora_r=lora_r)
    check_update(trainer, make_reference(trainer))
    assert path_of(trainer) == "fast"


def test_a_torch_without_the_private_operators_keeps_the_fast_path(monkeypatch):
    monkeypatch.setattr(products, "_onednn", object())
    monkeypatch.setattr(products, "works", products.works.__wrapped__)
    trainer = make_trainer()
    check_update(trainer, make_reference(trainer))
    assert path_of(trainer) == "fast"
