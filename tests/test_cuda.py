"""The GPU path on a CPU, with slow stand-ins for the three things that need a card: two kernels, and graphs."""

import gc
import logging
import weakref
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("triton")

from rlhf_reinforce.engine import network, products  # noqa: E402
from rlhf_reinforce.engine.attention import Rule  # noqa: E402
from rlhf_reinforce.engine.blocks import PackedAttention  # noqa: E402
from rlhf_reinforce.engine.cache import Cache, PagedAttention  # noqa: E402
from rlhf_reinforce.engine.cuda import choice, decoding, flash, kernel  # noqa: E402
from rlhf_reinforce.engine.cuda.compiling import Compiler  # noqa: E402
from rlhf_reinforce.engine.draw import Limits, Request  # noqa: E402
from rlhf_reinforce.engine.packing import Family, pack  # noqa: E402
from rlhf_reinforce.errors import UserError  # noqa: E402

from .test_engine_models import FAST  # noqa: E402
from .test_engine_sampler import LIMITS, REQUESTS, WORDS, assert_same  # noqa: E402
from .test_update import check_update, make_reference, make_trainer, nudge  # noqa: E402
from .tiny import EOS, tiny_model  # noqa: E402

aten = torch.ops.aten
FEW, SHORT = REQUESTS[2:4], Limits(9, 0.8, [EOS])


def slow_paged(q, k, v, keys, values, table, positions, scale, window, cap):
    cache = Cache({}, 0, q.dtype, q.device)
    cache.layers["layer"] = keys, values
    rule = Rule(scale, window, cap or None)
    return PagedAttention(cache, table, positions)("layer", *(x[:, :, None] for x in (q, k, v)), rule)[:, 0]


def slow_weights(q, k, starts, key_starts, max_q, max_k, scale, window_size_left, window_size_right):
    """[heads, queries, keys], by flash attention's rules: a sequence's last query lines up with its last key."""
    assert starts.dtype == key_starts.dtype == torch.int32 and q.is_contiguous() and k.is_contiguous()
    assert (starts[-1], key_starts[-1]) == (len(q), len(k))
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        assert b - a <= max_q and d - c <= max_k
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        seen[a:b, c:d] = (ahead <= window_size_right) & ((ahead >= -window_size_left) | (window_size_left < 0))
    return (by_head(q, q) @ by_head(k, q).mT * scale).masked_fill(~seen, -torch.inf).softmax(-1)


def by_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def slow_flash(q, k, v, *layout, **options):
    out = (slow_weights(q, k, *layout[:4], **options) @ by_head(v, q)).transpose(0, 1).to(q.dtype).contiguous()
    return out, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def slow_flash_backward(grad, q, k, v, _out, _lse, *layout, **options):
    weights, grad = slow_weights(q, k, *layout[:4], **options), by_head(grad, q)
    of_weights = grad @ by_head(v, q).mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * options["scale"]
    grads = of_scores @ by_head(k, q), of_scores.mT @ by_head(q, q), weights.mT @ grad
    summed = (g.unflatten(0, (x.shape[1], -1)).sum(1) for g, x in zip(grads, (q, k, v), strict=True))
    return tuple(g.transpose(0, 1).to(q.dtype).contiguous() for g in summed)


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the memory that they first used, and runs none of the model's code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op in (aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default):
            raise RuntimeError(f"{op} waits for the device")
        out = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, out))))
        return out

    def replay(self):
        for op, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new)


def record(step, graphs):
    with Graph() as graph:
        step()
    graphs.append(graph)
    return graph.replay


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", slow_flash, "CPU")
        library.impl("_flash_attention_backward", slow_flash_backward, "CPU")
        patch.setitem(kernel._paged_attention._backend_fns, None, slow_paged)
        patch.setattr(decoding, "capture", record)
        patch.setattr(products, "ONEDNN", False)
        yield
    torch._dynamo.reset()


def trainer_of(kind="llama", **settings):
    return make_trainer(tiny_model(kind, **FAST[kind]), learning_rate=0.5, **settings)


def sped_up(trainer, *on, backend=None):
    """Returns the plain sampler, and gives the trainer the other."""
    trainer.actor.sample = choice.SpeedUps(trainer.parts.sample, Compiler(backend)).switch(on)
    return trainer.parts.sample


sequences = st.lists(st.integers(0, 1), min_size=1, max_size=6)  # two tokens, so that much is shared
families = st.lists(st.builds(Family, sequences, st.lists(sequences, min_size=1, max_size=3)), min_size=1, max_size=3)


@given(families, st.sampled_from([None, 1, 3]), st.booleans())
def test_flash_attention_over_a_pack_equals_the_plain_blocks(families, window, recompute):
    packed = pack(families)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(packed.tokens), 8, requires_grad=True) for heads in (4, 2, 2)]
    ours, results = flash.FlashAttention(packed, "cpu"), []
    ours.recompute = recompute
    for attend in (ours, PackedAttention(packed, torch.device("cpu"))):
        out = attend(None, *inputs, Rule(0.4, window, None))
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "rows", "pages", "on"),
    [
        ("llama", 512, None, ["kernel"]),
        ("llama", 6, 14, ["kernel", "graphs"]),  # rows and pages change hands while others idle
        ("gemma2", 9, None, ["kernel", "graphs"]),
        ("deepseek_v3", 512, None, ["kernel"]),
    ],
)
def test_the_static_decoder_draws_what_the_plain_one_does(kind, rows, pages, on):
    trainer = trainer_of(kind)
    limits = LIMITS._replace(length=37, stop_ids=[EOS, 7])
    expected = trainer.parts.sample(REQUESTS, limits)
    assert {completion.finished for completion in expected} == {True, False}
    sped_up(trainer, *on)
    trainer.actor.sample.max_rows, trainer.actor.sample.max_pages = rows, pages
    assert_same(trainer.actor.sample(REQUESTS, limits), expected)


@pytest.mark.parametrize("settings", [{}, {"lora_r": 0}, {"lora_target_modules": ["q_proj"]}], ids=str)
def test_graphs_are_kept_across_steps_and_see_the_new_weights(settings):
    trainer = trainer_of("qwen2", **settings)
    plain, sampler = sped_up(trainer, "kernel", "graphs"), trainer.actor.sample
    sampler(FEW, SHORT)
    decoder = sampler.decoder
    nudge(trainer.model, 0.1)
    longer = [Request(request.prompt + WORDS[:3], request.seeds) for request in FEW]
    assert_same(sampler(longer, SHORT), plain(longer, SHORT))
    assert sampler.decoder is decoder and len(decoder.graphs) == 1


def test_graphs_are_made_anew_when_what_they_froze_changes():
    trainer = trainer_of(lora_r=0)
    plain, sampler = sped_up(trainer, "kernel", "graphs"), trainer.actor.sample
    for limits in (
        SHORT,
        SHORT._replace(temperature=2.0),
        SHORT._replace(stop_ids=[5, 6, 7]),
        SHORT._replace(length=1),
    ):
        assert_same(sampler(FEW, limits), plain(FEW, limits))
    before = sampler(FEW, SHORT)
    with plain.policy.using({name: weight.data * 1.5 for name, weight in plain.policy.weights.items()}):
        assert_same(sampler(FEW, SHORT), plain(FEW, SHORT))
    assert_same(sampler(FEW, SHORT), before)
    assert_same(sampler(REQUESTS, SHORT), plain(REQUESTS, SHORT))


def test_memory_goes_back_at_once_when_the_update_needs_it(monkeypatch):
    trainer = trainer_of()
    plain, sampler = sped_up(trainer, "kernel", "graphs"), trainer.actor.sample
    expected = plain(FEW, SHORT)
    sampler(FEW, SHORT)
    held = [weakref.ref(x) for x in (*tree_leaves(sampler.decoder.cache.layers), *sampler.merged.values())]
    monkeypatch.setattr(network, "free_memory", lambda _: plain.policy.size)
    gc.disable()
    try:
        assert_same(sampler(FEW, SHORT), expected)
        assert held and not any(reference() is not None for reference in held)
    finally:
        gc.enable()
    assert_same(sampler(FEW, SHORT), expected)  # now with the adapters unmerged


def test_an_interrupted_call_leaves_nothing_behind(monkeypatch):
    trainer = trainer_of()
    plain, sampler = sped_up(trainer, "kernel"), trainer.actor.sample
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(decoding.StaticDecoder, "advance", lambda _: 1 / 0)
        sampler(FEW, SHORT)
    assert_same(sampler(FEW, SHORT), plain(FEW, SHORT))


# The graphs: a decoding layer and a training layer for each kind of attention, the draw, and the head. Gemma 2's cap
# rules out flash attention, so training compiles only its MLP.
@pytest.mark.parametrize(
    ("kind", "on", "graphs"), [("llama", ["flash"], 4), ("qwen2", ["flash"], 6), ("gemma2", [], 5)]
)
def test_a_few_compiled_graphs_serve_all_layers_lengths_and_batch_sizes(kind, on, graphs):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    kinds = {"layer_types": FAST[kind]["layer_types"] * 2} if kind != "llama" else {}
    model = tiny_model(kind, **FAST[kind] | kinds, num_hidden_layers=4)
    trainer = make_trainer(model, learning_rate=0.5)
    reference = make_reference(trainer)
    plain = sped_up(trainer, *on, "kernel", "compile", backend=counter)
    counts = []
    for _ in range(2):
        metrics, _ = check_update(trainer, reference)
        assert metrics["sampler_gap"] < 1e-5
        counts.append(counter.frame_count)
    assert_same(trainer.actor.sample(REQUESTS, SHORT), plain(REQUESTS, SHORT))
    assert counts == [graphs] * 2 == [counter.frame_count] * 2


def test_compiled_layers_give_the_reference_and_the_policy_the_same_graph(monkeypatch):
    monkeypatch.setattr(flash, "_RECOMPUTE_ABOVE", 0)
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    trainer = trainer_of(algorithm="grpo", beta=0.2, entropy_coef=0.5, gradient_checkpointing=True)
    reference = make_reference(trainer)
    sped_up(trainer, "flash", "compile", backend=counter)
    check_update(trainer, reference)
    assert counter.frame_count == 3  # the layer, and the head with and without its gradient


def choose(caplog, model=None, backend="eager", dtype="bfloat16", steady=False):
    """What start-up on a GPU does."""
    torch._dynamo.reset()
    trainer = make_trainer(model, nudged=False, dtype=dtype, temperature=1.0)
    before = [weight.clone() for weight in trainer.model.parameters()]
    with caplog.at_level(logging.WARNING), pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice.logger, "handlers", [caplog.handler])
        trainer.actor.sample, on = choice.SpeedUps(trainer.parts.sample, Compiler(backend)).choose()
    assert all(map(torch.equal, before, trainer.model.parameters()))
    with torch._dynamo.config.patch(error_on_recompile=steady):  # training runs the very code that was checked
        assert trainer.step().metrics["sampler_gap"] < 0.05
    return on


def test_the_self_check_keeps_what_works(caplog, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "graphs")  # the stand-in cannot record compiled code
    assert choose(caplog, steady=True) == ["flash", "kernel", "compile"]
    monkeypatch.setenv(choice.SWITCH, "compile")
    assert choose(caplog) == ["flash", "kernel", "graphs"]
    assert "without" not in caplog.text


def second_page_only(q, k, v, keys, values, table, *rest):
    return slow_paged(q, k, v, keys, values, table[:, [1, *range(1, table.shape[1])]], *rest)


def bad_gradient(q, k, v, *rest, varlen=flash.varlen_attn, **options):
    return varlen(q, k, 2 * v.detach() - v if options["window_size"] == (-1, 0) else v, *rest, **options)


def bad_window(*args, window_size, varlen=flash.varlen_attn, **options):
    return varlen(*args, window_size=(-1, 0), **options)


def stale_graph(step, graphs):
    """Replays all but the embedding, as if the tokens had been frozen into the graph."""
    replay = record(step, graphs)
    graphs[-1].calls = [call for call in graphs[-1].calls if call[0] is not aten.embedding.default]
    return replay


@pytest.mark.parametrize(
    ("module", "name", "fault", "left", "notice"),
    [
        (kernel, "_paged_attention", second_page_only, ["flash"], "the sampler's log-probs differ"),
        (decoding, "capture", stale_graph, ["flash", "kernel"], "the sampler's log-probs differ"),
        (flash, "varlen_attn", bad_gradient, ["kernel", "graphs"], "the gradient differs"),
        (flash, "varlen_attn", bad_window, ["kernel", "graphs"], "under a sliding window differs"),
        (choice, "find_spec", lambda _: None, ["flash"], "needs Triton"),
    ],
)
def test_a_fault_costs_only_the_speed_up_that_has_it(module, name, fault, left, notice, caplog, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "compile")
    monkeypatch.setattr(module, name, fault)
    assert choose(caplog) == left
    assert notice in caplog.text


def test_an_old_card_with_no_c_compiler_runs_in_plain_torch(caplog, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernel, "_paged_attention", no_compiler)
    assert choose(caplog, backend=no_compiler, dtype="float32") == []
    assert "needs bfloat16" in caplog.text
    for name in ("compiling", "the decode kernel"):
        assert any(f"without {name}" in line and "C compiler" in line for line in caplog.messages)


def test_a_model_that_waits_for_the_device_runs_without_graphs(caplog, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "compile")
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert choose(caplog, tiny_model(rope_parameters=rope, max_position_embeddings=48)) == ["flash", "kernel"]


def test_a_misspelt_speed_up_is_refused(monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "flash,grafs")
    with pytest.raises(UserError, match="grafs"):
        choice.SpeedUps(trainer_of().parts.sample).choose()
