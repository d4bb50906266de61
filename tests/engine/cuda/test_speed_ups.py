"""Start-up on a pretend card keeps the speed-ups that work, and steps down from those that do not."""

import pytest
import torch

pytest.importorskip("triton")

from rlhf_reinforce import UserError
from rlhf_reinforce.engine.cuda import decoder, flash, kernel, speed_ups
from tests.support.families import FAST
from tests.support.tiny import tiny_model
from tests.support.updates import make_trainer, path_of, stored_in

pytestmark = pytest.mark.usefixtures("cuda")


def speed_ups_of(model=None, dtype=torch.bfloat16):
    """Those that start-up leaves on. A step has to work with them."""
    model = stored_in(dtype, model or tiny_model())
    before = {weight: weight.detach().clone() for weight in model.parameters()}
    trainer = make_trainer(model, nudged=False, max_completion_length=4)
    assert all(weight.cpu().equal(value) for weight, value in before.items())
    assert not any(weight.any() for name, weight in trainer.parts.policy.weights.items() if "lora_B" in name)
    assert trainer.step().metrics["sampler_gap"] < 0.05
    return [name for name, words in speed_ups.SPEED_UPS.items() if words in path_of(trainer)]


def test_a_good_model_gets_them_all_unless_they_are_switched_off(caplog, monkeypatch):
    assert speed_ups_of() == ["flash", "kernel", "graphs", "compile"]
    monkeypatch.setenv(speed_ups.SWITCH, "compile, flash")
    assert speed_ups_of() == ["kernel", "graphs"]
    assert "without" not in caplog.text


def second_page_only(q, k, v, keys, values, table, *rest, own=kernel._paged_attention):
    return own(q, k, v, keys, values, torch.cat([table[:, 1:2], table[:, 1:]], 1), *rest)


def bad_gradient(q, k, v, *rest, varlen=flash.varlen_attn, **options):
    return varlen(q, k, 2 * v.detach() - v if options["window_size"] == (-1, 0) else v, *rest, **options)


def bad_window(*args, window_size, varlen=flash.varlen_attn, **options):
    return varlen(*args, window_size=(-1, 0), **options)


def stale_graph(*args, capture=decoder.capture):
    """Replays all but the embedding, as if the tokens had been frozen into the graph."""
    graph = capture(*args)
    graph.calls = [call for call in graph.calls if call[0] is not torch.ops.aten.embedding.default]
    return graph


@pytest.mark.parametrize(
    ("module", "name", "fault", "left", "notice"),
    [
        (kernel, "_paged_attention", second_page_only, ["flash"], "the sampler's log-probs differed"),
        (decoder, "capture", stale_graph, ["flash", "kernel"], "the sampler's log-probs differed"),
        (flash, "varlen_attn", bad_gradient, ["kernel", "graphs"], "gradient differed"),
        (flash, "varlen_attn", bad_window, ["kernel", "graphs"], "under a sliding window differed"),
        (speed_ups, "find_spec", lambda _: None, ["flash"], "needs Triton"),
    ],
)
def test_a_fault_costs_only_the_speed_up_that_has_it(module, name, fault, left, notice, caplog, monkeypatch):
    monkeypatch.setenv(speed_ups.SWITCH, "compile")
    monkeypatch.setattr(module, name, fault)
    assert speed_ups_of() == left
    assert notice in caplog.text


def test_a_card_with_no_c_compiler_runs_in_plain_torch(caplog, monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_paged_attention", no_compiler)
        patch.setattr(torch, "compile", lambda *_, **__: no_compiler)
        assert speed_ups_of(dtype=torch.float32) == []
    assert "needs bfloat16" in caplog.text
    for name in ("compiling", "the decode kernel"):
        assert any(f"without {name}" in line and "C compiler" in line for line in caplog.messages)


def test_a_card_too_old_for_triton_is_not_asked_to_try(cuda, caplog):
    cuda.capability = (6, 1)
    assert speed_ups_of(dtype=torch.float32) == []
    assert "compute capability 7.0" in caplog.text


def test_a_model_with_an_attention_cap_goes_without_flash():
    assert speed_ups_of(tiny_model("gemma2", **FAST["gemma2"])) == ["kernel", "graphs", "compile"]


def test_a_model_that_waits_for_the_device_runs_without_graphs(cuda):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert speed_ups_of(tiny_model(rope_parameters=rope, max_position_embeddings=48)) == ["flash", "kernel", "compile"]
    assert cuda.sync_mode == 0


def test_a_misspelt_speed_up_is_refused(monkeypatch):
    monkeypatch.setenv(speed_ups.SWITCH, "flash,grafs")
    with pytest.raises(UserError, match="grafs"):
        make_trainer()
