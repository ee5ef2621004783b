"""`linear` and `gated_mlp` in 8 bits, against NumPy."""

import functools
import pickle
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops import Format, Recipe
from jaxops.ops.activations.oracle import activate
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, F16, F32
from tests.support import custom_calls, layer_inputs, normal, saved_for_backward, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:this device has no unit")
formats = pytest.mark.parametrize("quantize", ["int8", "fp8"])
# Of one matmul of normal values, with a margin of a quarter: about 1% in int8, 3.7% and 5.9% in fp8.
NOISE = {"int8": 0.013, "fp8": 0.075}
SIGNS = np.array([(-1) ** bin(i % 8 & i // 8).count("1") for i in range(64)])
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.fixture
def kernels(implementation):
    if implementation.startswith("pallas") or (implementation == "ffi" and jax.default_backend() != "cpu"):
        pytest.skip("8 bits have only CPU kernels")
    return implementation


def error(got, exact):
    return np.linalg.norm(f64(got) - f64(exact)) / np.linalg.norm(f64(exact))


def in_int8(matrix):
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 64)))
    turned = (padded.reshape(len(matrix), -1, 64) * SIGNS @ scipy.linalg.hadamard(64) / 8).reshape(
        padded.shape
    )
    step = np.abs(turned).max(1, keepdims=True) / 127
    return np.rint(turned / step) * step


def in_fp8(dtype, matrix):
    scale = 2.0 ** np.ceil(np.log2(np.abs(matrix).max() / float(ml_dtypes.finfo(dtype).max)))
    return f64((matrix / scale).astype(np.float32).astype(dtype)) * scale


def product(quantize, a, b, dtypes):
    if quantize is None:
        return a @ b.T
    left, right = (
        in_int8(x) if quantize == "int8" else in_fp8(dtype, x)
        for x, dtype in zip((a, b), dtypes, strict=True)
    )
    return left @ right.T


def emulated(names, compute, x, w, bias, dout, activation=None):
    x, w = (rounded(f64(each), compute) for each in (x, w))
    out, slope = activate(activation, product(names[0], x, w.T, (E4M3, E4M3)) + f64(bias))
    dz = rounded(f64(dout) * slope, compute)
    return (
        out,
        product(names[1], dz, w, (E5M2, E4M3)),
        product(names[2], x.T, dz.T, (E4M3, E5M2)),
        (f64(dout) * slope).sum(0),
    )


def layer(quantize, **options):
    return jax.jit(
        functools.partial(with_gradients, functools.partial(jaxops.linear, quantize=quantize, **options))
    )


@pytest.mark.parametrize("compute", [BF16, F16, F32])
@pytest.mark.parametrize(
    ("transpose_x", "transpose_w"), [(False, False), (True, False), (False, True), (True, True)]
)
@pytest.mark.parametrize(
    "names", [("int8",) * 3, ("fp8",) * 3, ("int8", "int8", None), (None, None, "int8")], ids=str
)
def test_it_gives_the_emulated_numbers(kernels, names, transpose_x, transpose_w, compute):
    x, w, bias, dout = layer_inputs((5, 27), 70, 131, (F32, F32, F32, compute))
    options = {
        "policy": f"c={compute}",
        "out_dtype": F32,
        "transpose_x": transpose_x,
        "transpose_w": transpose_w,
    }
    stored = jnp.moveaxis(x, -1, 0) if transpose_x else x, w.T if transpose_w else w
    run = layer(Recipe(*names), **options, implementation=None if "fp8" in names else kernels)
    out, dx, dw, dbias = run(*stored, bias, dout.astype(F32))
    got = out, jnp.moveaxis(dx, 0, -1) if transpose_x else dx, dw.T if transpose_w else dw, dbias
    assert {each.dtype for each in got} == {F32}
    for ours, exact in zip(
        got, emulated(names, compute, x.reshape(-1, 70), w, bias, dout.reshape(-1, 131)), strict=True
    ):
        # A value that lies halfway between two levels may go either way.
        assert error(ours.reshape(exact.shape), exact) < 5e-4


@pytest.mark.parametrize("activation", ["relu", "gelu", "squared_relu"])
def test_an_activation_and_a_bias(kernels, activation):
    inputs = layer_inputs((90,), 128, 96, F32)
    got = layer("int8", activation=activation, implementation=kernels)(*inputs)
    for ours, exact in zip(got, emulated(["int8"] * 3, F32, *inputs, activation), strict=True):
        assert error(ours, exact) < 1e-3


def test_outliers_along_each_sum_are_withstood(kernels):
    x, w, bias, dout = layer_inputs((256,), 256, 256, F32)
    x, w = x.at[:, 7].multiply(60), w.at[7].divide(60)
    exact = emulated([None] * 3, F32, x, w, bias, dout)
    unturned = Format("int8")
    assert error(layer(Recipe(unturned))(x, w, bias, dout)[0], exact[0]) > 0.08
    assert error(layer("int8", implementation=kernels)(x, w, bias, dout)[0], exact[0]) < 0.04
    # A common offset is no outlier either.
    x, w = normal(0, (256, 256), F32) + 4, w - w.mean(0)
    assert (
        error(layer("int8", implementation=kernels)(x, w, bias, dout)[0], f64(x) @ f64(w) + f64(bias)) < 0.06
    )


def test_a_sum_past_int32_is_right(kernels):
    x, w = jnp.ones((2, 300_032), BF16), -jnp.ones((300_032, 3), BF16)
    out = jaxops.linear(x, w, quantize="int8", out_dtype=F32, implementation=kernels)
    np.testing.assert_allclose(out, -300_032, rtol=1e-6)
    dw = jaxops.linear_grad(
        w, x.T, jnp.ones((2, 3)), policy="c=bf16", quantize="int8", wrt="w", implementation=kernels
    ).w
    np.testing.assert_allclose(dw, -300_032, rtol=1e-6)


@formats
def test_zeros_stay_zeros_at_any_scale(kernels, quantize):
    x, w, bias, dout = layer_inputs((40,), 64, 48, F32)
    run = layer(quantize, implementation=kernels if quantize == "int8" else None)
    out, dx, dw, _ = run(x.at[3].set(0).at[:, 1].set(0), w.at[:, 5].set(0), 0 * bias, dout.at[4].set(0))
    assert not (out[3].any() or out[:, 5].any() or dx[4].any() or dw[1].any())
    assert not any(each.any() for each in run(0 * x, 0 * w, 0 * bias, 0 * dout))
    for size in (2.0**-90, 2.0**100):
        np.testing.assert_array_equal(
            run(x * size, w, 0 * bias, dout)[0] / size, run(x, w, 0 * bias, dout)[0]
        )


@formats
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_an_inf_or_a_nan_is_never_hidden(kernels, quantize, value, place):
    inputs = list(layer_inputs((70,), 65, 33, BF16))
    inputs[place] = inputs[place].at[2, 3].set(value)
    got = layer(quantize, implementation=kernels if quantize == "int8" else None)(*inputs)
    for ours, plain in zip(got, with_gradients(lambda x, w, bias: x @ w + bias, *inputs), strict=True):
        assert not (np.isfinite(f64(ours)) & ~np.isfinite(f64(plain))).any()


@formats
@pytest.mark.parametrize(("rows", "k", "n"), [((0,), 5, 3), ((4,), 0, 3), ((4,), 5, 0), ((), 1, 1)])
def test_empty_and_tiny_shapes(quantize, rows, k, n):
    inputs = layer_inputs(rows, k, n, F32)
    for ours, plain in zip(layer(quantize)(*inputs), layer(None)(*inputs), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=0.2)


@formats
def test_a_gated_mlp_is_close_and_saves_its_input_in_8_bits(quantize):
    x, dout = normal(0, (128, 64), BF16), normal(1, (128, 64), BF16)
    weights = normal(2, (64, 192), F32, 0.1), normal(3, (64, 192), F32, 0.1), normal(4, (192, 64), F32, 0.1)
    mlp = functools.partial(jaxops.gated_mlp, policy="c=bf16", quantize=quantize)
    exact = with_gradients(
        lambda x, a, b, c: jax.nn.silu(x @ a) * (x @ b) @ c, x.astype(F32), *weights, dout.astype(F32)
    )
    for ours, wanted in zip(
        jax.jit(functools.partial(with_gradients, mlp))(x, *weights, dout), exact, strict=True
    ):
        assert 0.008 < error(ours, wanted) < 2 * NOISE[quantize]
    for op, inputs in ((mlp, weights), (functools.partial(jaxops.linear, quantize=quantize), weights[:1])):
        assert [
            each.dtype.itemsize for each in saved_for_backward(op, x, *inputs) if each.size == x.size
        ] == [1]


def test_layers_that_share_an_input_round_it_once_each_way():
    x, w, _, _ = layer_inputs((128,), 64, 64, BF16)
    calls = custom_calls(
        jax.grad(lambda ws: sum((jaxops.linear(x, w, quantize="int8") ** 2).sum() for w in ws)), [w, w, w]
    )
    assert (calls.count("quantize"), calls.count("multiply_levels")) == (2 + 3 + 3, 6)


@formats
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "specs", [(P("a", "b"), P()), (P("a", None, "b"), P("b")), (P("a"), P("a", "b"))], ids=str
)
def test_sharding_costs_no_accuracy(quantize, kind, specs):
    inputs = layer_inputs((4, 50), 200, 96, (BF16, F32, F32, BF16))
    run, mesh = layer(quantize, policy="c=bf16"), jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    exact, whole = layer(None)(*(each.astype(F32) for each in inputs)), run(*inputs)
    placed = [
        jax.device_put(each, NamedSharding(mesh, spec))
        for each, spec in zip(inputs, [*specs, P(), P()], strict=True)
    ]

    def loss(x, w, bias):
        return (jaxops.linear(x, w, bias, policy="c=bf16", quantize=quantize).astype(F32) * placed[3]).sum()

    with jax.set_mesh(mesh):
        parts = jax.jit(jax.grad(loss, (0, 1, 2)))(*placed[:3])
        out = jaxops.linear(*placed[:3], policy="c=bf16", quantize=quantize)
    for ours, alone, wanted in zip((out, *parts), whole, exact, strict=True):
        assert error(ours, wanted) <= 1.1 * error(alone, wanted) + 1e-6


@formats
def test_transformations(quantize):
    x, w, _, _ = layer_inputs((3, 70), 64, 64, F32)

    def results(op):
        def loss(w, x):
            return jnp.tanh(op(jnp.tanh(op(x, w)), w)).sum()

        def scanned(w):
            return jax.lax.scan(jax.checkpoint(lambda total, rows: (total + loss(w, rows), None)), 0.0, x)[0]

        with jaxops.config(forward_mode=True):
            curvature = jax.jvp(jax.grad(lambda w: loss(w, x)), (w,), (w,))[1]
        return (
            curvature,
            jax.vmap(jax.grad(loss), (None, 0))(w, x),
            jax.grad(scanned)(w),
            jax.vmap(op)(x, jnp.stack([w] * 3)),
        )

    op = functools.partial(jaxops.linear, quantize=quantize)
    for ours, plain in zip(
        jax.jit(lambda: results(op))(), jax.jit(lambda: results(jnp.matmul))(), strict=True
    ):
        assert error(ours, plain) < 3 * NOISE[quantize]
    with pytest.raises(TypeError, match="saved in 8 bits"):
        jax.grad(lambda w: jax.grad(lambda w: (op(x, w) ** 2).sum())(w).sum())(w)


@formats
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_three_8_bit_matmuls(quantize, platform):
    traced = layer(quantize, policy="c=bf16").trace(
        *layer_inputs((128,), 64, 192, F32)[:3], normal(0, (128, 192), BF16)
    )
    dots = [
        line
        for line in traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        if "dot_general" in line
    ]
    assert sum(line.count("xi8>") + line.count("xf8E") for line in dots) == 6


def test_a_device_without_the_unit_warns_once():
    x = jnp.ones((4, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        jax.make_jaxpr(lambda x: jaxops.linear(jaxops.linear(x, x, quantize="fp8"), x, quantize="fp8"))(x)
    assert ["no speed is gained" in str(each.message) for each in caught] == [True] * (
        jax.default_backend() == "cpu"
    )


def test_recipes_are_plain_data_and_bad_ones_are_refused():
    recipe = Recipe(" INT8", Format(jnp.float8_e4m3fn, "tensor"), least_side=3)
    assert pickle.loads(pickle.dumps(recipe)) == eval(repr(recipe)) == recipe
    x = jnp.ones((4, 4))
    assert jaxops.explain(jaxops.linear)(x, x, quantize=Recipe()).kernels[0].op == "linear_forward"
    for bad, shown in [
        (lambda: jaxops.linear(x, x, quantize="int4"), "got 'int4'"),
        (lambda: jaxops.gated_mlp(x, x, x, x, quantize=True), "got True"),
        (lambda: Recipe(dw=8), "dw must .* got 8"),
        (lambda: Recipe((Format("int8"), Format("float8_e5m2"))), "both be int8"),
        (lambda: Recipe(least_side=-1), "got -1"),
        (lambda: Format("int8", "block"), "got 'block'"),
        (lambda: jaxops.linear(x, x, quantize="fp8", implementation="ffi"), "only the format"),
    ]:
        with pytest.raises((TypeError, ValueError), match=shown):
            bad()
