import functools
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.ops.dropout import oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, DTYPES, F32
from tests.support import assert_rounded_once, custom_calls, normal, with_gradients

KEY, WORDS = jax.random.key(7), (0, 7)
MODES = ("upscale_in_train", "downscale_in_infer")


@functools.partial(jax.jit, static_argnames=("implementation", "mode", "broadcast_dims", "deterministic"))
def with_traced_rate(x, dout, rate, **options):
    return with_gradients(lambda x: jaxops.dropout(x, rate, key=KEY, **options), x, dout)


def with_static_rate(x, dout, rate, **options):
    return with_gradients(lambda x: jaxops.dropout(x, rate, key=KEY, **options), x, dout)


both_rates = pytest.mark.parametrize("run", [with_static_rate, with_traced_rate])


@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 5]), max_size=2).flatmap(
        lambda rows: st.sampled_from([(), *((*rows, cols) for cols in (0, 1, 31, 128, 333))])
    ),
    dtype=st.sampled_from(DTYPES),
    rate=st.sampled_from([0.1, 0.3, 0.5, 0.9]),
    mode=st.sampled_from(MODES),
    run=st.sampled_from([with_static_rate, with_traced_rate]),
    data=st.data(),
)
def test_any_shape_and_shared_axes(implementation, shape, dtype, rate, mode, run, data):
    dims = tuple(data.draw(st.sets(st.integers(-len(shape), len(shape) - 1), max_size=2))) if shape else ()
    keep = oracle.mask(WORDS, shape, rate, dims)
    np.testing.assert_array_equal(
        jaxops.dropout_mask(KEY, shape, rate, broadcast_dims=dims), keep, strict=True
    )
    inputs = normal(0, shape, dtype), normal(1, shape, dtype)
    results = run(*inputs, rate, mode=mode, broadcast_dims=dims, implementation=implementation)
    # A traced rate is stored in float32. Ten times a value is often a tie, which the rate's last bit decides.
    stored = Fraction(float(F32.type(rate))) if run is with_traced_rate else Fraction(str(rate))
    scale = float(1 / (1 - stored)) if mode == MODES[0] else 1
    for got, source in zip(results, inputs, strict=True):
        assert got.dtype == dtype
        assert_rounded_once(got, np.asarray(f64(source) * keep * scale))


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((30001, 1), ()), ((9001, 3), ()), ((7, 301, 12), (0,)), ((301, 63), ()), ((901, 12), (1,))],
)
def test_the_default_runs_narrow_rows_in_the_kernel(shape, dims):
    drop = jax.vmap(lambda x, key: jaxops.dropout(x, 0.5, key=key, broadcast_dims=dims))
    x, keys = normal(0, (2, *shape), BF16), jnp.stack([KEY, jax.random.key(8)])
    assert custom_calls(drop, x, keys) == ["dropout"]
    keep = np.stack([oracle.mask(words, shape, 0.5, dims) for words in (WORDS, (0, 8))])
    np.testing.assert_array_equal(f64(drop(x, keys)), 2 * f64(x) * keep)


def test_short_examples_with_their_own_keys_stay_with_xla():
    drop = jax.vmap(lambda x, key: jaxops.dropout(x, 0.5, key=key))
    (row,) = jaxops.explain(drop)(jnp.ones((1000, 12)), jax.random.split(KEY, 1000)).kernels
    assert row.implementation == "xla" and "examples of 12 elements" in row.why


def test_the_scale_is_not_rounded(implementation):
    out = jaxops.dropout(jnp.full(100, 1.0078125, BF16), 0.1, key=KEY, implementation=implementation)
    assert set(out.tolist()) == {0, 1.1171875}


@pytest.mark.many_tiles
def test_a_small_rate_in_bfloat16_over_many_tasks(implementation):
    shape = (1001, 999)
    out = jaxops.dropout(jnp.ones(shape, BF16), 0.001, key=KEY, implementation=implementation)
    np.testing.assert_array_equal(out != 0, oracle.mask(WORDS, shape, 0.001))
    assert 0.0009 < (out == 0).mean() < 0.0011


@both_rates
@pytest.mark.parametrize("mode", MODES)
def test_rates_0_and_1(implementation, mode, run):
    x = jnp.array([1.5, np.inf, -np.inf], BF16)
    assert [r.tolist() for r in run(x, x, 0, mode=mode, implementation=implementation)] == [x.tolist()] * 2
    assert [r.tolist() for r in run(x, x, 1, mode=mode, implementation=implementation)] == [[0] * 3] * 2
    inferred = run(x, x, 1, mode=mode, deterministic=True, implementation=implementation)
    assert [r.tolist() for r in inferred] == [x.tolist() if mode == MODES[0] else [0] * 3] * 2


@both_rates
def test_inference_downscales_with_one_rounding(implementation, run):
    x = normal(0, (1000,), BF16)
    for got in run(x, x, 0.1, mode=MODES[1], deterministic=True, implementation=implementation):
        assert_rounded_once(got, f64(x) * 0.9)


def test_no_key_is_needed_when_nothing_is_dropped():
    x = jnp.ones(3)
    assert jaxops.dropout(x, 0.5, deterministic=True) is jaxops.dropout(x, 0) is x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_traced_rate_out_of_range_gives_nan(implementation, mode, deterministic):
    x = jnp.ones(200, BF16)
    for rate in (-0.1, 1.5, np.nan):
        results = with_traced_rate(
            x, x, rate, mode=mode, deterministic=deterministic, implementation=implementation
        )
        assert np.isnan(f64(results)).all()


def test_gradient_of_the_rate(implementation):
    x = normal(0, (7, 50), F32)
    gradient = jax.grad(lambda rate: jaxops.dropout(x, rate, key=KEY, implementation=implementation).sum())(
        0.25
    )
    np.testing.assert_allclose(
        gradient, (f64(x) * oracle.mask(WORDS, x.shape, 0.25)).sum() / 0.75**2, rtol=3e-5
    )


def test_under_checkpoint_the_gradient_of_ones_is_the_output(implementation):
    fn = jax.checkpoint(lambda x: jaxops.dropout(x, 0.5, key=KEY, implementation=implementation))
    out, gradient = with_gradients(fn, jnp.ones((9, 99)), jnp.ones((9, 99)))
    np.testing.assert_array_equal(out, gradient)
    np.testing.assert_array_equal(out, 2 * oracle.mask(WORDS, (9, 99), 0.5))


@pytest.mark.parametrize("spec", [jax.P("a"), jax.P(None, ("a", "b")), jax.P(None, "b", "a")], ids=str)
@pytest.mark.parametrize("dims", [(), (0, 2)], ids=str)
def test_a_sharded_array_has_the_unsharded_mask(implementation, spec, dims):
    shape = (4, 8, 300)
    x = jax.device_put(jnp.ones(shape), jax.NamedSharding(jax.make_mesh((2, 2), ("a", "b")), spec))
    for got in with_traced_rate(x, x, 0.5, broadcast_dims=dims, implementation=implementation):
        assert got.sharding.is_equivalent_to(x.sharding, 3)
        np.testing.assert_array_equal(got, 2 * oracle.mask(WORDS, shape, 0.5, dims))


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (0, None, 0)], ids=str)
def test_vmap_equals_the_loop_over_examples(implementation, axes):
    def fn(x, key, rate):
        return jaxops.dropout(x, rate, key=key, broadcast_dims=(0,), implementation=implementation)

    batched = normal(0, (3, 2, 5, 70), BF16), jax.random.split(KEY, 3), jnp.array([0.1, 0.5, 0.9])

    def example(i):
        return [array[0 if axis is None else i] for array, axis in zip(batched, axes, strict=True)]

    inputs = [array[0] if axis is None else array for array, axis in zip(batched, axes, strict=True)]
    np.testing.assert_array_equal(f64(jax.vmap(fn, axes)(*inputs)), f64([fn(*example(i)) for i in range(3)]))


@pytest.mark.parametrize("axis_name", [None, "a"])
def test_under_shard_map_axis_name_gives_each_shard_its_own_mask(implementation, axis_name):
    def local(x):
        out, gradient = with_gradients(
            lambda x: jaxops.dropout(x, 0.5, key=KEY, axis_name=axis_name, implementation=implementation),
            x,
            x,
        )
        return out, gradient, 2 * x * jaxops.dropout_mask(KEY, x.shape, 0.5, axis_name=axis_name)

    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    results = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")))(
        jnp.ones((4, 200))
    )
    keys = [oracle.threefry(WORDS, (2**32 - 1, shard)) if axis_name else WORDS for shard in range(4)]
    for result in results:
        np.testing.assert_array_equal(result, [2 * oracle.mask(key, (200,), 0.5) for key in keys])


def test_the_backward_regenerates_the_mask():
    x = jnp.ones((256, 256), BF16)
    fn = functools.partial(jaxops.dropout, rate=0.1, key=KEY)
    assert sum(leaf.size for leaf in jax.tree.leaves(jax.vjp(fn, x)[1])) < 10
    assert custom_calls(functools.partial(with_gradients, fn), x, x) == ["dropout"] * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rate": 1.5}, ValueError, "rate must be in [0, 1]; got 1.5"),
        ({"rate": -0.1, "deterministic": True}, ValueError, "got -0.1"),
        ({"rate": np.array(np.nan)}, ValueError, "got nan"),
        ({"rate": "0.1"}, TypeError, "got '0.1'"),
        ({"rate": np.ones(2)}, TypeError, "rate must be one number"),
        ({"key": None}, ValueError, "needs a key unless deterministic=True"),
        ({"key": 0}, TypeError, "jax.random.PRNGKey; got 0"),
        ({"key": np.zeros((3, 2), np.uint32)}, TypeError, "got uint32 with shape (3, 2)"),
        ({"mode": "upscale"}, ValueError, "'downscale_in_infer'; got 'upscale'"),
        ({"broadcast_dims": (2,)}, ValueError, "broadcast_dims=2 is out of range for shape (2, 3)"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jaxops.dropout(jnp.ones((2, 3)), **({"rate": 0.5, "key": KEY} | change))
