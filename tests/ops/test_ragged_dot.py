"""`ragged_dot`, against a loop in float64 and against JAX's own."""

import functools
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.ragged import groups, oracle, xla
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, compiled_text, custom_calls, normal

M, K, N = 24, 10, 14
X, W, DOUT = normal(0, (M, K), F32), normal(1, (4, K, N), F32), normal(2, (M, N), F32)
both = pytest.mark.parametrize("implementation", ["xla", "ffi"])
SIZES = {
    "even": [6, 6, 6, 6],
    "empty groups": [0, 17, 0, 7],
    "one group": [0, 0, 24, 0],
    "too few": [3, 0, 5, 1],
    "none": [0, 0, 0, 0],
    "too many": [20, 9, 100, 1],
}


def step(op, x, w, sizes, dout=DOUT, **options):
    out, pull_back = jax.vjp(lambda x, w: op(x, w, sizes, **options), x, w)
    return out, *pull_back(jnp.zeros_like(out) + dout.astype(out.dtype))


@functools.cache
def jitted(**options):
    return jax.jit(functools.partial(step, jaxops.ragged_dot, **options))


def assert_all_close(results, expected, dtype=F32):
    for got, exact in zip(results, expected, strict=True):
        assert_normwise(np.asarray(got), f64(exact), dtype)


@both
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_it_equals_jaxs(implementation, sizes):
    results = jitted(implementation=implementation)(X, W, np.array(sizes))
    assert_all_close(results, step(lax.ragged_dot, X, W, np.array(sizes)))
    assert not results[2][np.equal(sizes, 0)].any() and not results[0][sum(sizes) :].any()


@both
@hypothesis.given(
    strategies.lists(
        strategies.integers(-3, 12) | strategies.integers(-(2**31), 2**31 - 1), min_size=4, max_size=4
    )
)
def test_any_sizes_stay_in_bounds(implementation, sizes):
    results = jitted(implementation=implementation)(X, W, np.array(sizes, np.int32))
    assert_all_close(results, oracle.ragged_dot(X, W, sizes, DOUT))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64])
def test_sizes_of_any_integer_dtype(dtype):
    with jax.enable_x64(dtype == np.int64):
        found = groups.bounds(jnp.array([100, 100, np.iinfo(dtype).max, 1], dtype), 300, 4)
    assert np.array_equal(found["ends"], [100, 200, 300, 300])


def test_sizes_whose_sum_overflows():
    ends = groups.bounds(jnp.full(9, 2**29), groups.MOST_ROWS, 9)["ends"]
    assert np.array_equal(ends, [2**29] + [groups.MOST_ROWS] * 8)


@both
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_float32_weights_get_unrounded_gradients(implementation, dtype):
    sizes, dout = SIZES["empty groups"], DOUT.astype(dtype)
    results = jitted(implementation=implementation, policy=f"c={dtype}")(
        X.astype(dtype), W, np.array(sizes), dout
    )
    assert [each.dtype for each in results] == [dtype, dtype, F32]
    expected = oracle.ragged_dot(X, W, sizes, dout, dtype)
    assert_all_close(results, expected, dtype)
    assert_normwise(results[2], expected[2])


@both
def test_a_nan_stays_in_its_row_or_group(implementation):
    x, w = X.at[0].set(np.nan).at[20].set(np.nan), W.at[1].set(np.nan).at[3].set(np.inf)
    out, dx, dw = jitted(implementation=implementation)(x, w, np.array([3, 0, 5, 1]))
    assert np.array_equal(np.flatnonzero(~np.isfinite(out).all(1)), [0, 8])
    assert np.array_equal(np.flatnonzero(~np.isfinite(dx).all(1)), [8])
    assert np.array_equal(np.flatnonzero(~np.isfinite(dw).all((1, 2))), [0])


@both
@pytest.mark.parametrize(
    ("m", "k", "n", "count"), [(0, 3, 4, 2), (5, 0, 4, 2), (5, 3, 0, 2), (5, 3, 4, 0), (1, 1, 1, 9)]
)
def test_empty_and_tiny_arrays(implementation, m, k, n, count):
    inputs = (
        normal(0, (m, k), F32),
        normal(1, (count, k, n), F32),
        np.ones(count, np.int32),
        normal(2, (m, n), F32),
    )
    assert_all_close(jitted(implementation=implementation)(*inputs), oracle.ragged_dot(*inputs))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("offset", [None, 1])
def test_the_form_for_a_tpu(is_transposed, offset):
    sizes, w = np.array([3, 0, 5, 7]), W if offset is None else W[1:3]
    layer = make_layer(F32, None, transpose_w=is_transposed)
    edges = groups.bounds(jnp.asarray(sizes), M, len(w), offset and jnp.asarray(offset))
    operands = {"x": X, "w": w.mT if is_transposed else w, "dout": DOUT, **edges}
    out, dx, dw = xla.by_jax(
        layer, offset is None, operands, dict.fromkeys(("out", "dx", "dw"), F32)
    ).values()
    expected = oracle.ragged_dot(X, W if offset is None else W.at[0].set(0).at[3].set(0), sizes, DOUT)
    assert_all_close(
        (out, dx, dw.mT if is_transposed else dw), (*expected[:2], expected[2][offset : offset and 3])
    )


def test_a_tpu_gets_jaxs_own_and_a_gpu_one_product_each():
    traced = jitted().trace(X, W, np.array(SIZES["even"]))
    tpu, gpu = (traced.lower(lowering_platforms=(each,)).as_text() for each in ("tpu", "cuda"))
    assert len(re.findall(r"= .chlo.ragged_dot\b.\(", tpu)) == 3 and "dot_general" not in tpu
    assert gpu.count("stablehlo.dot_general") == 3 and "ragged_dot " not in gpu and "while" not in gpu


def test_one_native_call_each_way():
    assert custom_calls(jitted(), X, W, np.array(SIZES["even"])) == ["grouped_forward", "grouped_backward"]


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "experts"), (kind,) * 2)


@both
def test_group_offset_in_shard_map(implementation):
    def local(x, w, sizes):
        offset = lax.axis_index("experts") * len(w)
        return lax.psum(
            jaxops.ragged_dot(x, w, sizes, group_offset=offset, implementation=implementation), "experts"
        )

    op = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("experts"), P()), out_specs=P())
    sizes = np.array([3, 8, 0, 9])
    assert_all_close(jax.jit(functools.partial(step, op))(X, W, sizes), oracle.ragged_dot(X, W, sizes, DOUT))


@pytest.mark.parametrize("offset", [-(2**31), -2, 4, 2**31 - 1])
def test_a_traced_offset_past_the_groups_gives_zeros(offset):
    assert not jax.jit(jaxops.ragged_dot)(X, W[:2], np.array(SIZES["even"]), group_offset=offset).any()


LAYOUTS = {
    "experts": (P(), P("experts")),
    "rows and experts": (P("data"), P("experts")),
    "rows and depth": (P("data", "experts"), P(None, "experts")),
    "both over one axis": (P("data"), P("data", None, "experts")),
}


@both
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_experts(implementation, kind, layout):
    sizes = np.array([3, 11, 0, 8])
    with jax.set_mesh(mesh_of(kind)):
        inputs = (*jax.device_put((X, W), LAYOUTS[layout]), sizes)
        run = jax.jit(functools.partial(step, jaxops.ragged_dot, implementation=implementation))
        results, text = run(*inputs), compiled_text(run, *inputs)
    assert_all_close(results, oracle.ragged_dot(X, W, sizes, DOUT))
    assert layout == "both over one axis" or "all-gather" not in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lhs": X[0]}, "got lhs (10,) and rhs (4, 10, 14)"),
        ({"rhs": W.mT}, "got lhs (24, 10) and rhs (4, 14, 10)"),
        ({"lhs": np.ones((M, K), int)}, "lhs"),
        ({"group_sizes": [1.0, 2, 3, 4]}, "group_sizes must hold integers; got float32"),
        ({"group_sizes": "1234"}, "group_sizes must hold integers; got '1234'"),
        ({"group_sizes": [[1, 2, 3, 4]]}, "got the shape (1, 4)"),
        ({"group_sizes": [1, 2, 3]}, "each of the 4 groups in rhs; got 3"),
        ({"group_sizes": [1, 2, 3], "group_offset": 0}, "at least the 4 groups in rhs; got 3"),
        ({"group_offset": 1}, "group_offset must be from 0 to 0; got 1"),
        ({"group_offset": [0, 1]}, "got the shape (2,)"),
        ({"out_dtype": F32, "preferred_element_type": F32}, "give out_dtype or preferred_element_type"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jaxops.ragged_dot(**{"lhs": X, "rhs": W, "group_sizes": [1, 2, 3, 4]} | changes)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("axes", [(0, None, None), (0, None, 0), (None, 0, None), (None, None, 0)], ids=str)
def test_a_vmap_lowers_for_accelerators(platform, axes):
    inputs = X, W, np.array(SIZES["even"])
    stacked = (
        each if axis is None else jnp.stack([each] * 2) for each, axis in zip(inputs, axes, strict=True)
    )
    text = jax.jit(jax.vmap(jitted(), axes)).trace(*stacked).lower(lowering_platforms=(platform,)).as_text()
    assert ("chlo.ragged_dot" in text) == (platform == "tpu")
