"""The CUDA call's Python side, lowered on a CPU. `.ci/cuda` tests the library itself."""

import functools
import os
import re
import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops.backends.native import cuda
from jaxops.backends.native.loader import Loader
from tests.backends.pallas import targets
from tests.constants import BF16, F16, F32

M, K, N = 2048, 64, 512


@pytest.fixture
def built(monkeypatch):
    """Lowering needs only the handler's name."""
    monkeypatch.setattr(cuda, "is_built", lambda: True)
    monkeypatch.setattr(cuda, "why_unavailable", lambda: None)
    monkeypatch.setattr(cuda, "target", lambda handler: handler)
    yield
    jax.clear_caches()


def arrays(dtype, w_dtype=None, m=M, n=N):
    shapes = [((m, n), dtype), ((m, K), dtype), ((K, n), w_dtype or dtype)]
    return [jax.ShapeDtypeStruct(*pair) for pair in shapes]


def gradients(dout, x, w, *sums, activation="gelu", **options):
    accumulate = jaxops.LinearGrads(None, *sums)
    return jaxops.linear_grad(
        dout, x, w, preactivation=dout, activation=activation, accumulate=accumulate, **options
    )


def lowered_call(*arguments, implementation="ffi", **options):
    fn = jax.jit(functools.partial(gradients, implementation=implementation, **options))
    text = fn.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" not in text
    (line,) = (line for line in text.splitlines() if "@jaxops_cuda_linear_backward" in line)
    dtypes = re.findall(r"x(b?f\d\d)>", line.rpartition(" : ")[2])
    names = [
        name
        for side in ("operands", "results")
        for name in re.search(f'{side} = "(.*?)"', line)[1].split(",")
    ]
    return line, dict(zip(names, dtypes, strict=True))


def test_a_float32_weight_gets_its_gradient_in_place_and_unrounded(built):
    dout, x, w = arrays(BF16, F32)
    line, buffers = lowered_call(dout, x, w, w, policy="c=bf16")
    halves = dict.fromkeys(("x", "dout", "w", "preactivation", "dx", "dz"), "bf16")
    assert buffers == halves | dict.fromkeys(("w_sum", "dw", "dbias", "workspace"), "f32")
    assert "output_tuple_indices = [1], operand_index = 4" in line


def test_a_dtype_that_cublaslt_cannot_write_goes_through_float32(built):
    _, buffers = lowered_call(*arrays(F16), wrt="x", activation=None, policy="c=bf16")
    assert buffers == {"dout": "f16", "w": "bf16", "dx": "f32", "dz": "bf16", "workspace": "f32"}


@pytest.mark.parametrize(("precision", "tf32"), [(None, "true"), ("high", "true"), ("highest", "false")])
def test_precision(built, precision, tf32):
    assert f"tf32 = {tf32}" in lowered_call(*arrays(F32), precision=precision)[0]


def test_refusals_give_the_value(built):
    with pytest.raises(ValueError, match="not with precision=BF16_BF16_F32"):
        lowered_call(*arrays(F32), precision="BF16_BF16_F32")
    with pytest.raises(ValueError, match=r"sides under 2\*\*31; got 2147483648"):
        lowered_call(*arrays(BF16, m=2**31))
    with jax.enable_x64(), pytest.raises(ValueError, match="no float64"):
        lowered_call(*arrays(jnp.float64))
    turing = "cuda", jax.sharding.AbstractDevice("Tesla T4", 40, "gpu")
    with targets.pretending(turing), pytest.raises(ValueError, match=r"8\.0 or more, and this is Tesla T4"):
        lowered_call(*arrays(BF16))


@targets.as_if_proven()
def test_once_proven_it_is_the_default_for_a_large_epilogue(built):
    def implementation(*arguments, **options):
        (row,) = jaxops.explain(functools.partial(gradients, **options), platform="cuda")(*arguments).kernels
        return row.implementation

    assert implementation(*arrays(BF16)) == "ffi"
    assert implementation(*arrays(BF16, m=8)) == "xla"
    assert implementation(*arrays(BF16, n=50257)) == "xla"
    assert implementation(*arrays(BF16, n=50264)) == "ffi"
    assert implementation(*arrays(BF16), activation=None, wrt=("x", "w")) == "xla"


@pytest.mark.skipif(cuda.is_built(), reason="the CUDA library is built")
def test_without_the_library_the_default_is_quiet_and_naming_it_says_how_to_build():
    with warnings.catch_warnings(action="error"):
        (row,) = jaxops.explain(gradients, platform="cuda")(*arrays(BF16)).kernels
    assert row.implementation != "ffi"
    with pytest.raises(ValueError, match=r"was not built.*JAXOPS_CUDA=ON"):
        lowered_call(*arrays(BF16))


def test_a_library_that_does_not_load_is_reported(monkeypatch):
    monkeypatch.setenv("A_LIBRARY", os.devnull)
    why = Loader("CUDA", "A_LIBRARY", "Build it.").why_unavailable()
    assert re.fullmatch(f"the native CUDA library is unavailable: {os.devnull}.*Build it.", why)
