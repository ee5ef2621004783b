"""On a CPU with bfloat16 matrix units, the default is our epilogues around XLA's products."""

import functools
from pathlib import Path

import jax
import pytest

import jaxops
from jaxops import LinearGrads
from jaxops.backends.native import cpu
from jaxops.ops.linear import oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, custom_calls, layer_inputs, normal, with_gradients


@pytest.fixture(autouse=True, params=cpu.instruction_sets())
def matrix_units(request, monkeypatch):
    before = cpu.instruction_set()
    cpu.use_instruction_set(request.param)
    monkeypatch.setenv("JAXOPS_CPU_BF16_PRODUCTS", " XLA")
    yield
    cpu.use_instruction_set(before)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("transposed", [False, True])
def test_results(activation, transposed):
    inputs = layer_inputs((3, 111), 40, 1100, BF16, transposed, transposed)
    options = {"activation": activation, "transpose_x": transposed, "transpose_w": transposed}
    step = jax.jit(functools.partial(with_gradients, functools.partial(jaxops.linear, **options)))
    assert sorted(custom_calls(step, *inputs)) == ["linear_backward_epilogue"] + [
        "linear_forward_epilogue"
    ] * bool(activation)
    for got, exact in zip(step(*inputs), oracle.linear(*inputs, **options), strict=True):
        assert_normwise(got, exact)


@pytest.mark.parametrize("rows", [0, 20000])
def test_accumulation(rows):
    x, w, _, dout = layer_inputs((rows,), 33, 600, BF16)
    total = LinearGrads(w=normal(4, w.shape, F32), bias=normal(5, (600,), F32))
    step = jax.jit(lambda dout, x, total: jaxops.linear_grad(dout, x, w, accumulate=total))
    assert custom_calls(step, dout, x, total) == ["linear_backward_epilogue"]
    expected = oracle.linear(x, w, None, dout)
    for got, before, exact in zip(step(dout, x, total)[1:], total[1:], expected[2:], strict=True):
        assert_normwise(got, f64(before) + exact)


def test_explain_says_so_and_other_calls_stay_fused():
    def layer(x, w, **options):
        return jaxops.linear(x, w, activation="gelu", **options)

    x, w, _, _ = layer_inputs((200,), 100, 100, BF16)
    assert "matmuls go to XLA" in jaxops.explain(layer)(x, w).kernels[0].why
    assert custom_calls(functools.partial(layer, implementation="ffi"), x, w) == ["linear_forward"]
    assert custom_calls(layer, x.astype(F16), w.astype(F16)) == ["linear_forward"]


def test_avx512_bf16_alone_keeps_the_products_native(monkeypatch):
    cpu = set(Path("/proc/cpuinfo").read_text().split())
    if "avx512_bf16" not in cpu or "amx_bf16" in cpu:
        pytest.skip("needs a CPU with AVX-512 BF16 and without AMX")
    monkeypatch.delenv("JAXOPS_CPU_BF16_PRODUCTS")
    x, w, _, _ = layer_inputs((200,), 100, 100, BF16)
    assert custom_calls(jaxops.linear, x, w) == ["linear_forward"]
