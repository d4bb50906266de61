"""The decode kernel's logic, in Triton's interpreter; and that it builds for real cards."""

from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, mangle_type

from rlhf_reinforce.engine.attention.cache import LayerShape
from rlhf_reinforce.engine.attention.interface import Rule
from rlhf_reinforce.engine.cuda import kernel
from tests.support.kernel_cases import CASES, cache_of, compare_with_plain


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

    cache = cache_of(LayerShape(2, size, size), 1, dtype, "cpu").layers["layer"]
    q, k, v = (torch.zeros(2, heads, 1, size, dtype=dtype) for heads in (12, 2, 2))
    table = torch.zeros(2, 4, dtype=torch.long)
    with mock.patch.object(JITFunction, "run", compile_only):
        kernel.KernelAttention(*cache, table, table[:, 0])("layer", q, k, v, rule)
    return built
