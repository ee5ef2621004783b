"""`rms_norm` and `layer_norm` against float64. The spec's subjects cover transformations and sharding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.backends.native.call import call
from jaxops.ops.norm import oracle
from jaxops.ops.norm.spec import bound_of
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, compiled_text, normal, rounding, saved_for_backward

NORMS = {"rms": jaxops.rms_norm, "layer": jaxops.layer_norm}
both = pytest.mark.parametrize("kind", NORMS)


@pytest.fixture
def implementation(implementation):
    if implementation.startswith("pallas"):
        pytest.skip("the norms have no Pallas kernels")
    return implementation


def operands(kind, shape, x=BF16, vectors=F32, residual=None):
    arrays = {"x": normal(0, shape, x)}
    if residual:
        arrays["residual"] = normal(1, shape, residual)
    if vectors:
        names = ("scale", "bias") if kind == "layer" else ("scale",)
        arrays |= {name: normal(2 + i, shape[-1:], vectors) for i, name in enumerate(names)}
    return arrays


@functools.cache
def step(kind, **options):
    """Cached, so that the instruction sets share one compilation."""

    def run(arrays, cotangents):
        results, pullback = jax.vjp(lambda arrays: jax.tree.leaves(NORMS[kind](**arrays, **options)), arrays)
        (gradients,) = pullback(
            [each.astype(out.dtype) for each, out in zip(cotangents, results, strict=False)]
        )
        return dict(zip(("out", "sum"), results, strict=False)) | {f"d{k}": v for k, v in gradients.items()}

    return rounding(run)


def assert_exact(kind, arrays, implementation, out_dtype=None, **options):
    dout, dsum = (normal(seed, arrays["x"].shape, BF16).astype(F16) for seed in (7, 8))
    results = step(kind, implementation=implementation, out_dtype=out_dtype, **options)(arrays, (dout, dsum))
    exact, sizes = oracle.norm(
        kind == "layer", dout=dout, dsum=dsum if "residual" in arrays else 0, **arrays, **options
    )
    dtypes = {f"d{name}": array.dtype for name, array in arrays.items()}
    dtypes |= {"out": out_dtype or arrays["x"].dtype}
    for name, got in jax.device_get(results).items():
        dtype = dtypes.get(name) or jnp.promote_types(arrays["x"].dtype, arrays["residual"].dtype)
        shape = arrays.get(name[1:], arrays["x"]).shape
        bound_of(exact[name], sizes[name], shape, dtype)(got)
    return results


CASES = {
    "bfloat16": ((3, 50, 576), {"vectors": BF16}, {}),
    "float16, a residual": ((301, 37), {"x": F16, "residual": F16}, {"scale_offset": 1.0}),
    "a float32 stream": ((70, 100), {"residual": F32}, {"epsilon": 0.5}),
    "one long row": ((9001,), {"x": F32, "vectors": None}, {"out_dtype": F16, "epsilon": 0}),
}


@both
@pytest.mark.parametrize("case", CASES)
def test_every_result_is_rounded_once(kind, case, implementation):
    shape, dtypes, options = CASES[case]
    assert_exact(kind, operands(kind, shape, **dtypes), implementation, **options)


@pytest.mark.parametrize("mean", [1e3, -1e6, 3e7])
def test_a_large_mean_cancels_nothing(mean, implementation):
    arrays = operands("layer", (9, 333), F32)
    assert_exact("layer", arrays | {"x": arrays["x"] + mean}, implementation)


@both
def test_constant_rows_and_rows_that_overflow_float16_when_squared(kind, implementation):
    x = jnp.array([[300], [0], [-65504], [0.1]], F16) * jnp.ones(99, F16)
    results = assert_exact(kind, {"x": x}, implementation, epsilon=1e-3)
    assert all(np.isfinite(f64(each)).all() for each in results.values())


@both
def test_a_bad_value_spoils_only_its_row(kind, implementation):
    x = normal(0, (4, 99), F16).at[1, 5].set(np.nan).at[2, -1].set(np.inf)
    results = assert_exact(kind, {"x": x}, implementation, epsilon=1e-3)
    assert np.isnan(f64(results["dx"])).all(-1).tolist() == [False, True, True, False]


@both
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
@pytest.mark.parametrize("name", ["xla", "ffi"])
def test_empty_arrays(kind, shape, name):
    arrays = operands(kind, shape)
    with jax.debug_nans():
        results = step(kind, implementation=name)(arrays, [arrays["x"]])
    assert results["out"].shape == results["dx"].shape == shape
    np.testing.assert_array_equal(results["dscale"], np.zeros(shape[-1]))


def test_float64():
    with jax.enable_x64():
        arrays = operands("layer", (5, 33), np.float64, np.float64)
        results = step("layer")(arrays, [arrays["x"][::-1]])
        exact, _ = oracle.norm(True, dout=arrays["x"][::-1], **arrays)
    for name in ("out", "dx"):
        np.testing.assert_allclose(results[name], exact[name], rtol=0, atol=1e-13)


@both
@pytest.mark.parametrize(
    ("residual", "large"), [(None, [BF16]), (BF16, [BF16, BF16]), (F32, [F32])], ids=["alone", "bf16", "f32"]
)
def test_only_the_input_and_the_statistics_are_saved(kind, residual, large):
    saved = saved_for_backward(
        lambda arrays: NORMS[kind](**arrays), operands(kind, (6, 40), residual=residual)
    )
    expected = (
        [((6, 40), dtype) for dtype in large] + [((6,), F32)] * (1 + (kind == "layer")) + [((40,), F32)]
    )
    assert sorted(str((each.shape, each.dtype)) for each in saved) == sorted(map(str, expected))


@pytest.mark.parametrize("name", ["x", "residual", "scale", "bias"])
def test_only_the_gradients_asked_for_are_computed(name):
    arrays, dout = operands("layer", (60, 64), residual=BF16), normal(7, (60, 64), BF16)

    def gradient(array):
        return jax.vjp(lambda each: jaxops.layer_norm(**arrays | {name: each})[0], array)[1](dout)[0]

    results = re.findall(r'results = "([\w,]+)"', compiled_text(gradient, arrays[name]))
    assert sorted(results) == [f"d{name}", "mean,rstd"]
    exact, sizes = oracle.norm(True, dout=dout, **arrays)
    like = arrays[name]
    bound_of(exact[f"d{name}"], sizes[f"d{name}"], like.shape, like.dtype)(
        np.asarray(jax.jit(gradient)(like))
    )


def test_a_cotangent_of_the_sum_alone_passes_through():
    arrays, dsum = operands("rms", (3, 8), residual=F32), normal(7, (3, 8), BF16).astype(F32)
    (gradients,) = jax.vjp(lambda arrays: jaxops.rms_norm(**arrays)[1], arrays)[1](dsum)
    for name, wanted in {"x": dsum, "residual": dsum, "scale": np.zeros(8)}.items():
        assert gradients[name].dtype == arrays[name].dtype
        np.testing.assert_array_equal(f64(gradients[name]), wanted)


def test_autocast_rounds_no_input_although_only_a_product_reads_the_result():
    def model(x, w):
        return jaxops.layer_norm(x @ w + 1000) @ w

    x, w = normal(0, (8, 16), F32), jnp.eye(16)
    assert_normwise(rounding(jaxops.autocast(model, "c=bf16"))(x, w), f64(model(x, w)), BF16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": jnp.float32(1)}, ValueError, r"x must have an axis.*got shape \(\)"),
        ({"x": jnp.ones((2, 4), int)}, TypeError, "x must be .*got int32"),
        ({"x": [1.0]}, TypeError, "x must be an array; got list"),
        ({"scale": jnp.ones((1, 4))}, ValueError, r"scale must have shape \(4,\).*got \(1, 4\)"),
        ({"bias": jnp.ones(3)}, ValueError, r"bias must have shape \(4,\).*got \(3,\)"),
        ({"bias": jnp.ones(4, bool)}, TypeError, "bias must be .*got bool"),
        ({"residual": jnp.ones(4)}, ValueError, r"residual must have shape \(2, 4\).*got \(4,\)"),
        ({"epsilon": -1e-6}, ValueError, "epsilon must be 0 or more; got -1e-06"),
        ({"epsilon": np.nan}, ValueError, "epsilon must be finite; got nan"),
        ({"epsilon": "1e-6"}, TypeError, "epsilon must be a number.*got '1e-6'"),
        ({"epsilon": jnp.ones(2)}, TypeError, r"epsilon must be a number.*got Array\(\[1"),
        ({"scale_offset": np.inf}, ValueError, "scale_offset must be finite; got inf"),
        ({"scale_offset": True}, TypeError, "scale_offset must be a number.*got True"),
        ({"out_dtype": jnp.int8}, TypeError, "out_dtype must be .*got int8"),
        ({"implementation": "triton"}, ValueError, "got 'triton'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxops.layer_norm(**{"x": jnp.ones((2, 4))} | arguments)


def test_epsilon_is_static_but_may_be_an_array():
    x = jnp.zeros(4) + 3
    assert jaxops.rms_norm(x, epsilon=jnp.bfloat16(7)).tolist() == [0.75] * 4
    with pytest.raises(TypeError, match="static under jit"):
        jax.jit(lambda epsilon: jaxops.rms_norm(x, epsilon=epsilon))(1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(6, F32)}, "x must have two axes; got [6]"),
        ({"scale": np.ones(2, F32)}, "scale must have shape [3]; got [2]"),
        ({"rstd": np.ones(2, F16)}, "rstd must be float32"),
        ({"mean": None}, "buffer mean is missing"),
    ],
)
def test_the_handler_checks_its_buffers(changes, message):
    buffers = dict.fromkeys(("x", "dout"), np.ones((2, 3), F32)) | dict.fromkeys(
        ("mean", "rstd"), np.ones(2, F32)
    )
    buffers = {name: each for name, each in (buffers | changes).items() if each is not None}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=re.escape(message)):
        jax.block_until_ready(
            call("jaxops_layer_norm_backward", buffers, {"dx": ((2, 3), F32)}, scale_offset=np.float32(0))
        )


@pytest.mark.parametrize(("cols", "expected"), [(8, "xla"), (32, "ffi"), (33, "xla"), (48, "ffi")])
def test_the_default_leaves_short_rows_to_xla(cols, expected):
    (row,) = jaxops.explain(jaxops.rms_norm)(jnp.ones((512, cols))).kernels
    assert (row.implementation, f"rows of {cols}" in row.why) == (expected, expected == "xla")
