"""The decode kernel's logic, in Triton's interpreter; and that it builds for real cards."""

import copy
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402
from triton.runtime.jit import JITFunction, mangle_type  # noqa: E402

from rlhf_reinforce.engine.attention import Rule  # noqa: E402
from rlhf_reinforce.engine.cache import Cache, LayerShape, PagedAttention, page_size  # noqa: E402
from rlhf_reinforce.engine.cuda import kernel  # noqa: E402

PAGE = page_size(torch.device("cuda"))
# Query heads, the layer's shape, the rule, and each row's position.
CASES = {
    "uneven": (4, LayerShape(2, 16, 16), Rule(0.25, None, None), [0, 63, 64, 150]),
    "odd sizes": (3, LayerShape(1, 24, 10), Rule(0.3, None, None), [5, 130]),
    "window": (2, LayerShape(1, 8, 8), Rule(0.5, 70, None), [20, 69, 70, 197]),
    "window of one": (1, LayerShape(1, 8, 8), Rule(0.5, 1, None), [0, 128]),
    "cap": (2, LayerShape(2, 8, 8), Rule(4.0, 8, 1.5), [3, 66]),
    "large heads": (18, LayerShape(1, 256, 200), Rule(0.1, None, None), [100]),
    "long": (2, LayerShape(1, 8, 8), Rule(0.5, None, None), [2500]),
}


@pytest.fixture(autouse=True)
def pages_of_a_gpu(monkeypatch):
    monkeypatch.setattr("rlhf_reinforce.engine.cache.page_size", lambda device: PAGE)


def compare_with_plain(case, dtype, device, tolerance):
    heads, shape, rule, positions = CASES[case]
    rows, width = len(positions), max(positions) // PAGE + 1
    torch.manual_seed(0)
    plain = Cache({"layer": shape}, rows * width, torch.float32, device)
    for tensor in plain.layers["layer"]:
        tensor.copy_(torch.randn(tensor.shape).to(dtype))
    ours = [tensor.to(dtype) for tensor in copy.deepcopy(plain.layers["layer"])]
    table, positions = (
        (torch.randperm(rows * width).view(rows, width) + 1).to(device),
        torch.tensor(positions).to(device),
    )
    sizes = [(heads, shape.key_size), (shape.heads, shape.key_size), (shape.heads, shape.value_size)]
    q, k, v = (torch.randn(rows, count, 1, size).to(device, dtype) for count, size in sizes)
    last = table.gather(1, positions[:, None] // PAGE)[:, 0]
    for page, position in zip(last, positions, strict=True):  # what an earlier row left there must not matter
        ours[0][page, :, :, position % PAGE :] = ours[1][page, :, position % PAGE :] = torch.nan

    expected = PagedAttention(plain, table, positions)("layer", q.float(), k.float(), v.float(), rule)
    found = kernel.KernelAttention(*ours, table, positions)("layer", q, k, v, rule)
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)
    for tensor, written in zip(ours, plain.layers["layer"], strict=True):
        assert tensor.float().where(~tensor.isnan(), written).equal(written)
    assert ours[0][last, :, :, positions % PAGE].equal(k[:, :, 0])
    assert ours[1][last, :, positions % PAGE].equal(v[:, :, 0])


@pytest.fixture
def interpreted(monkeypatch):
    """TRITON_INTERPRET would have to be set before torch imports Triton, and would then hold for every test."""
    monkeypatch.setattr(JITFunction, "run", lambda self, *args, **more: InterpretedFunction(self.fn).run(*args, **more))
    monkeypatch.setattr(
        JITFunction, "__call__", lambda self, *args, **more: InterpretedFunction(self.fn)(*args, **more)
    )
    language = [triton.language, triton.language.core, triton.language.math]
    before = [dict(vars(module)) for module in language]
    yield
    for module, names in zip(language, before, strict=True):  # the interpreter leaves some of its patches behind
        vars(module).update(names)


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_equals_plain_paged_attention(case, interpreted):
    compare_with_plain(case, torch.float32, "cpu", 2e-5)


def test_the_kernel_needs_no_splits_when_rows_are_many(interpreted, monkeypatch):
    monkeypatch.setattr(kernel, "_PROGRAMS", 1)
    compare_with_plain("uneven", torch.float16, "cpu", 3e-3)  # the interpreter has no bfloat16


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "shared_memory"),
    [(90, torch.bfloat16, 128, 227 * 1024), (75, torch.float32, 64, 64 * 1024)],
    ids=["H100", "T4"],
)
def test_the_kernels_build_for_real_cards(capability, dtype, size, shared_memory, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = build(capability, dtype, size, Rule(0.1, 100, 30.0))
    assert len(built) == 2
    assert all(binary.asm["cubin"] and binary.metadata.shared <= shared_memory for binary in built)


def build(capability, dtype, size, rule):
    """Compiles what a call would launch."""
    built = []

    def compile_only(function, *args, grid, warmup, **options):
        given = list(zip(function.params, args, strict=True))
        types = {p.name: "constexpr" if p.is_constexpr else mangle_type(value) for p, value in given}
        aligned = {(p.num,): [["tt.divisibility", 16]] for p, value in given if isinstance(value, torch.Tensor)}
        source = ASTSource(function, types, {p.name: value for p, value in given if p.is_constexpr}, aligned)
        built.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    cache = Cache({"layer": LayerShape(2, size, size)}, 1, dtype, "cpu").layers["layer"]
    q, k, v = (torch.zeros(2, heads, 1, size, dtype=dtype) for heads in (12, 2, 2))
    table = torch.zeros(2, 4, dtype=torch.long)
    with mock.patch.object(JITFunction, "run", compile_only):
        kernel.KernelAttention(*cache, table, table[:, 0])("layer", q, k, v, rule)
    return built
