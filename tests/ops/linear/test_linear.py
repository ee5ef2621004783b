"""The numbers that `linear` and its gradients give, on every implementation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.ops.activations import oracle as activations_oracle
from jaxops.ops.activations.oracle import root_slack
from jaxops.ops.linear import oracle as linear_oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import ACTIVATIONS, BF16, DTYPES, F16, F32, HALVES
from tests.support import (
    NORMWISE,
    all_values,
    assert_normwise,
    assert_rounded_once,
    flushed,
    jitted_with_gradients,
    layer_inputs,
    with_gradients,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def run(inputs, implementation, **options):
    return jitted_with_gradients(jaxops.linear, implementation=implementation, **options)(*inputs)


def check(inputs, implementation, **options):
    results = run(inputs, implementation, **options)
    for got, exact in zip(results, linear_oracle.linear(*inputs, **options), strict=True):
        assert got.dtype == inputs[0].dtype
        assert_normwise(got, exact)


@each_dtype
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_activations(implementation, activation, dtype):
    check(layer_inputs((3, 23), 45, 77, dtype), implementation, activation=activation)


@each_dtype
@pytest.mark.parametrize(("transpose_x", "transpose_w"), list(itertools.product([False, True], repeat=2)))
def test_transposes_over_several_blocks(implementation, transpose_x, transpose_w, dtype):
    inputs = layer_inputs((5, 61), 291, 270, dtype, transpose_x, transpose_w)
    check(inputs, implementation, activation="gelu", transpose_x=transpose_x, transpose_w=transpose_w)


@pytest.mark.parametrize(("m", "k", "n"), [(5000, 7, 33), (7, 5000, 33), (7, 33, 5000), (1200, 600, 700)])
@pytest.mark.many_tiles
def test_long_axes(implementation, m, k, n):
    check(layer_inputs((m,), k, n, F32), implementation, activation="silu")


sizes = st.sampled_from([0, 1, 2, 5, 6, 7, 13, 16, 17, 31, 32, 33, 65])
dtypes = st.sampled_from(DTYPES)


@given(
    rows=st.lists(sizes, max_size=2),
    k=sizes,
    n=sizes,
    stored=st.tuples(dtypes, dtypes, dtypes, dtypes),
    compute=st.none() | dtypes,
    transposes=st.tuples(st.booleans(), st.booleans()),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    has_bias=st.booleans(),
)
def test_any_shapes_and_dtypes(implementation, rows, k, n, stored, compute, transposes, activation, has_bias):
    x, w, bias, dout = layer_inputs(rows, k, n, stored, *transposes)
    bias = bias if has_bias else None
    options = {"activation": activation, "transpose_x": transposes[0], "transpose_w": transposes[1]}
    policy = compute and f"c={compute}"
    results = run((x, w, bias, dout), implementation, policy=policy, out_dtype=stored[3], **options)
    expected = linear_oracle.linear(x, w, bias, dout, compute=compute, **options)

    # A few terms can cancel, so errors are measured against the sizes of the terms.
    scales = linear_oracle.linear(abs(x), abs(w), None, abs(dout), None, *transposes)
    through = compute or jnp.result_type(x, w)
    for got, exact, scale, like in zip(results, expected, scales, (dout, x, w, bias), strict=True):
        if like is not None:
            assert (got.dtype, got.shape) == (like.dtype, like.shape)
            bound = max(NORMWISE[got.dtype], NORMWISE[through])
            assert np.linalg.norm(f64(got) - exact) <= bound * max(
                np.linalg.norm(exact), np.linalg.norm(scale)
            )


@each_dtype
@pytest.mark.parametrize("wrt", [(0, 1, 2), (1, 2), (1,), (0, 1), (0,), (2,), (0, 2)], ids=str)
def test_paddles_case_for_each_subset_of_gradients(implementation, wrt, dtype):
    rng = np.random.default_rng(0)
    shapes = [(8, 4), (4, 128), (128,), (8, 128)]
    x, w, bias, dout = (jnp.asarray(rng.uniform(-0.5, 0.5, shape), dtype) for shape in shapes)
    expected = linear_oracle.linear(x, w, bias, dout)[1:]

    def loss(x, w, bias):
        return (jaxops.linear(x, w, bias, implementation=implementation) * dout).sum()

    names = [jaxops.LinearGrads._fields[i] for i in wrt]
    alone = jaxops.linear_grad(dout, x, w, wrt=names, implementation=implementation)
    assert [i for i, gradient in enumerate(alone) if gradient is not None] == list(wrt)
    for i, gradient in zip(wrt, jax.grad(loss, wrt)(x, w, bias), strict=True):
        assert_rounded_once(gradient, expected[i], slack=1e-7)
        np.testing.assert_array_equal(f64(alone[i]), f64(gradient))


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_half_value_through_each_activation(implementation, activation, dtype):
    z = all_values(dtype)
    x, w, dout = jnp.zeros((1, 1), dtype), jnp.zeros((1, z.size), dtype), jnp.ones((1, z.size), dtype)
    out, _, _, dbias = run((x, w, z, dout), implementation, activation=activation)
    value, slope = activations_oracle.activate(activation, flushed(z))
    assert_rounded_once(out[0], value)
    assert_rounded_once(dbias, slope, root_slack(activation, z))


@pytest.mark.optimised
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float32_activations_keep_their_tails(implementation, activation):
    z = np.concatenate(
        [np.linspace(-90, 90, 20000), np.linspace(-14, 2, 40000), [-6, np.inf, -np.inf, np.nan]]
    )
    z = z.astype(F32)
    inputs = jnp.zeros((1, 1)), jnp.zeros((1, z.size)), z, jnp.ones((1, z.size))
    out, _, _, dbias = run(inputs, implementation, activation=activation)
    value, slope = activations_oracle.activate(activation, z)
    assert_rounded_once(out[0], value)
    assert_rounded_once(dbias, slope, root_slack(activation, z))


def test_bias_gradient_is_summed_in_float32(implementation):
    dout = jnp.array([256, *[1] * 30, 2], BF16)[:, None]
    inputs = jnp.ones((32, 1), BF16), jnp.ones((1, 1), BF16), jnp.zeros(1, BF16), dout
    _, _, dw, dbias = run(inputs, implementation)
    assert (dw.item(), dbias.item()) == (288, 288)


def test_bias_gradient_sums_unrounded_terms(implementation):
    x, w, bias, dout = layer_inputs((300,), 8, 40, BF16)
    _, z = jaxops.linear(x, w, bias, return_preactivation=True)
    gradients = jaxops.linear_grad(
        dout, x, w, preactivation=z, activation="gelu", bias_dtype=F32, implementation=implementation
    )
    assert_normwise(gradients.bias, (f64(dout) * activations_oracle.activate("gelu", z)[1]).sum(0))


def test_float32_weight_used_in_bfloat16_gets_an_unrounded_gradient(implementation):
    x, w = jnp.array([[256], [1]], BF16), jnp.full((1, 1), 1 + 2**-10, F32)
    out, _, dw, dbias = run((x, w, jnp.zeros(1), jnp.ones((2, 1), BF16)), implementation, policy="c=bf16")
    assert out.tolist() == [[256], [1]]
    assert (dw.dtype, dw.item(), dbias.dtype) == (F32, 257, F32)


def test_policy_rounds_operands_but_not_the_bias(implementation):
    nearly_one = jnp.full((1, 1), 1 + 2**-10)
    options = {"policy": "c=bf16", "out_dtype": F32, "implementation": implementation}
    assert jaxops.linear(nearly_one, nearly_one, nearly_one[0], **options).item() == 2 + 2**-10


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_output_is_rounded_once(implementation, dtype):
    x, w, bias, dout = layer_inputs((64,), 300, 64, dtype)
    out = jaxops.linear(x, w, bias, activation="sigmoid", implementation=implementation)
    assert_rounded_once(out, linear_oracle.linear(x, w, bias, dout, "sigmoid")[0])


def test_empty_contraction(implementation):
    inputs = jnp.ones((3, 0)), jnp.ones((0, 2)), jnp.array([1.0, 2.0]), jnp.ones((3, 2))
    out, dx, dw, dbias = run(inputs, implementation)
    assert (out.tolist(), dx.shape, dw.shape, dbias.tolist()) == ([[1, 2]] * 3, (3, 0), (0, 2), [3, 3])


def test_no_rows_give_zero_gradients(implementation):
    _, _, dw, dbias = run(layer_inputs((0,), 2, 3, BF16), implementation, activation="gelu")
    assert (dw.tolist(), dbias.tolist()) == ([[0] * 3] * 2, [0] * 3)


def test_overflow_gives_inf_and_subnormals_survive(implementation):
    x, w = jnp.array([[300], [2**-12]], F16), jnp.array([[300, 2**-12]], F16)
    out, dx, _, _ = run((x, w, None, jnp.array([[300, 0], [0, 2**-12]], F16)), implementation)
    assert (out[0, 0], out[1, 1], dx[0, 0], dx[1, 0]) == (np.inf, 2**-24, np.inf, 2**-24)


def test_nan_reaches_only_what_depends_on_it(implementation):
    x, w, bias, dout = layer_inputs((13,), 9, 35, BF16)
    out, dx, dw, _ = run((x.at[12, 8].set(np.nan), w, bias, dout), implementation, activation="relu")
    for result in (out, dx):
        assert np.isnan(f64(result[12])).all()
        assert np.isfinite(f64(result[:12])).all()
    assert np.isnan(f64(dw)).all()


def test_relu_gradient_survives_an_output_that_underflows(implementation):
    inputs = jnp.full((1, 1), 1e-9), jnp.ones((1, 1)), None, jnp.ones((1, 1), F16)
    out, dx, _, _ = run(inputs, implementation, activation="relu", out_dtype=F16)
    assert (out.item(), dx.item()) == (0, 1)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("uses_out", [False, True])
def test_gradient_through_the_returned_preactivation(implementation, activation, uses_out):
    x, w, bias, dout = layer_inputs((9,), 5, 7, F32)

    def fn(*inputs):
        out, z = jaxops.linear(
            *inputs, activation=activation, return_preactivation=True, implementation=implementation
        )
        return out + z if uses_out else z

    through_z, through_out = (linear_oracle.linear(x, w, bias, dout, name) for name in (None, activation))
    for got, first, second in zip(with_gradients(fn, x, w, bias, dout), through_z, through_out, strict=True):
        assert_normwise(got, first + uses_out * second)


@pytest.mark.parametrize(
    "stored", list(itertools.product(DTYPES, repeat=3)), ids=lambda dtypes: "-".join(map(str, dtypes))
)
def test_dtypes_promote_as_in_jax_numpy(stored):
    x, w, bias, _ = layer_inputs((2,), 2, 2, (*stored, F32))
    assert jax.eval_shape(jaxops.linear, x, w, bias).dtype == (x @ w + bias).dtype


@pytest.mark.parametrize("transposed", [False, True])
def test_transposes_next_to_a_bfloat16_product(transposed):
    x, w, _, _ = layer_inputs((36,), 21, 35, BF16)

    @jax.jit
    def fn(x, w):
        options = {"transpose_x": transposed, "transpose_w": transposed, "implementation": "xla"}
        return jaxops.linear(x.T, w.T, out_dtype=F32, **options).T

    assert_normwise(fn(x, w) if transposed else fn(x.T, w.T), (f64(x) @ f64(w)).T)


def test_weakly_typed_arrays_do_not_widen_the_result():
    assert jaxops.linear(jnp.full((2, 2), 0.5), jnp.ones((2, 2), BF16), jnp.full(2, 1.0)).dtype == BF16


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float64(activation):
    with jax.enable_x64():
        inputs = layer_inputs((9,), 5, 7, np.float64)
        results = with_gradients(functools.partial(jaxops.linear, activation=activation), *inputs)
    for got, exact in zip(results, linear_oracle.linear(*inputs, activation), strict=True):
        assert got.dtype == np.float64
        np.testing.assert_allclose(got, exact, rtol=1e-12, atol=1e-14)
