"""What the CUDA call computes, from its Python wrapper down, run on the double."""
# ruff: noqa: ANN001, ANN201, ANN202

import functools
import itertools

import jax
import numpy as np
import pytest
from jax import lax

from jaxops.ops.activations import oracle as activations_oracle
from jaxops.ops.activations.oracle import root_slack
from jaxops.ops.linear import oracle as linear_oracle
from jaxops.ops.linear.cuda import KERNELS
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.stages import LinearBackward
from jaxops.ops.specs.float64 import f64, rounded, ulp
from tests.constants import ACTIVATIONS, BF16, DTYPES, F16, F32, HALVES
from tests.support import all_values, assert_rounded_once, assert_summed_once, layer_inputs, normal

pytestmark = pytest.mark.usefixtures("double")
HIGHEST = (lax.Precision.HIGHEST,) * 2


def backward(dtypes, compute, activation=None, transposes=(False, False), precision=HIGHEST):
    layer = Layer(
        activation=activation,
        transpose_x=transposes[0],
        transpose_w=transposes[1],
        compute_dtype=compute,
        precision=precision,
    ).in_dtype(compute)
    stage = LinearBackward(layer=layer, result_dtypes=tuple(dtypes.items()))
    return jax.jit(functools.partial(KERNELS[LinearBackward][0].run, stage))


def check(rows, k, n, compute, stored, activation="gelu", transposes=(False, False), wanted=None, sums=False):
    x, w, _, dout = layer_inputs(rows, k, n, stored, *transposes)
    operands = {"x": x, "w": w, "dout": dout, "preactivation": normal(4, dout.shape, compute)}
    if sums:
        operands |= {"w_sum": normal(5, w.shape, stored), "bias_sum": normal(6, (n,), stored)}
    dtypes = dict.fromkeys(wanted or ("dx", "dw", "dbias"), stored)
    got = backward(dtypes, compute, activation, transposes)(operands)
    assert {name: result.dtype for name, result in got.items()} == dtypes

    dz = f64(dout) * activations_oracle.activate(activation, operands["preactivation"])[1]
    w_sum, bias_sum = (f64(operands.get(name, 0)) for name in ("w_sum", "bias_sum"))
    if "dbias" in got:
        assert_summed_once(
            got["dbias"], np.concatenate([dz.reshape(int(np.prod(rows)), n), bias_sum * np.ones((1, n))])
        )

    def products(x, w, dz):
        return linear_oracle.linear(x, w, None, dz, None, *transposes, compute)[1:3]

    # A dz that is all but halfway between two values may round either way.
    doubt = rounded(np.abs(dz) * (1 + 2e-6) + 2e-7, compute) - rounded(
        np.abs(dz) * (1 - 2e-6) - 2e-7, compute
    )
    slacks = products(np.abs(x), np.abs(w), doubt + 1e-6 * np.abs(dz))
    for name, exact, slack, addend in zip(
        ("dx", "dw"), products(x, w, rounded(dz, compute)), slacks, (0, w_sum), strict=True
    ):
        if name in got:
            assert got[name].shape == exact.shape
            bound = ulp(exact + addend, stored) / 2 + slack + 1e-7 * np.abs(addend)
            assert (np.abs(f64(got[name]) - exact - addend) <= bound).all(), name


@pytest.mark.parametrize("transposes", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("shape", [((3, 5), 7, 24), ((1,), 1, 1), ((0,), 3, 8), ((4,), 0, 8), ((4,), 3, 0)])
def test_layouts(shape, transposes):
    for sums in (False, True):
        check(*shape, BF16, BF16, transposes=transposes, sums=sums)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("compute", "stored"), list(itertools.product(DTYPES, repeat=2)))
def test_dtypes(compute, stored, activation):
    for n in (16, 13):
        check((37,), 5, n, compute, stored, activation, sums=True)


@pytest.mark.parametrize(
    ("m", "n"), [(64, 256), (65, 264), (200, 33), (4500, 8), (2049, 1), (3, 1000), (4200, 136)]
)
def test_tiles_and_slices(m, n):
    check((m,), 1, n, F16, F32, sums=True)


@pytest.mark.parametrize("wanted", [("dx",), ("dw",), ("dbias",), ("dx", "dbias")])
def test_only_what_is_wanted_is_computed(double, wanted):
    check((9,), 4, 8, F16, F16, None, wanted=wanted, sums=True)
    assert double.double_calls(b"cublasLtMatmul") == len(set(wanted) - {"dbias"})
    assert double.double_calls(b"cudaLaunchKernel") == ("dbias" in wanted)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_slope_at_every_16_bit_value(activation, dtype):
    z = all_values(dtype)[None]
    operands = {"dout": np.ones_like(z), "preactivation": z, "x": np.ones((1, 1), dtype)}
    got = backward({"dw": dtype, "dbias": F32}, dtype, activation)(operands)
    exact, slack = activations_oracle.activate(activation, z[0])[1], root_slack(activation, z[0])
    normal_input = ~(np.abs(f64(z[0])) < 2.0**-126)  # XLA's CPU threads flush the others.
    for result in (got["dw"][0], got["dbias"]):
        assert_rounded_once(np.asarray(result)[normal_input], exact[normal_input], slack[normal_input])


def test_the_bias_gradient_is_rounded_once():
    dout = np.tile(np.array([256, *[1] * 30, 2], BF16)[:, None], (1, 8))
    assert (backward({"dbias": BF16}, BF16)({"dout": dout})["dbias"] == 288).all()


def test_the_order_of_threads_changes_no_bit(double):
    run = backward({"dbias": F32}, F32)
    operands = {"dout": normal(0, (700, 264), F32)}
    forwards = np.asarray(run(operands)["dbias"])
    double.double_reset(0, True, b"")
    np.testing.assert_array_equal(run(operands)["dbias"], forwards)


@pytest.mark.parametrize(
    ("precision", "tf32"),
    [
        ((lax.Precision.DEFAULT,) * 2, True),
        ((lax.Precision.HIGH,) * 2, True),
        ((lax.Precision.DEFAULT, lax.Precision.HIGHEST), False),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, True),
        (lax.DotAlgorithmPreset.F32_F32_F32, False),
    ],
)
def test_precision(precision, tf32):
    fine, one = np.full((1, 1), 1 + 2**-20, F32), np.ones((1, 1), F32)
    got = backward({"dx": F32, "dw": F32}, F32, precision=precision)({"dout": one, "x": fine, "w": fine})
    assert got["dx"] == got["dw"] == (one if tf32 else fine)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    rows, n = 2**15 + 1, 2**16
    dout = np.zeros((rows, n), BF16)
    dout[-1] = 3
    got = backward({"dbias": F32}, BF16)({"dout": dout})
    assert (got["dbias"] == 3).all()
