"""Shapes that cross the edges of the Pallas kernels' tiles, blocks and pipelines, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.arithmetic import oracle as arithmetic_oracle
from jaxops.ops.gated import oracle as gated_oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import (
    assert_normwise,
    assert_rounded_once,
    assert_summed_once,
    jitted_with_gradients,
    layer_inputs,
    normal,
    with_gradients,
)

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_tpu"], indirect=True),
]


@pytest.mark.parametrize("length", [1, 10, 4096, 4096 + 7, 5 * 4096 + 300, 2**17 + 1])
def test_one_dimension_of_any_length(implementation, length):
    x, scale, dout = normal(0, (length,), BF16), normal(1, (), F32), normal(2, (length,), F32)
    _, dx, dscale = jitted_with_gradients(jaxops.multiply, implementation=implementation)(x, scale, dout)
    _, exact, terms = arithmetic_oracle.arithmetic("multiply", x, scale, dout)
    assert_rounded_once(dx, exact)
    assert_summed_once(dscale, terms)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((1061, 136), (136,)),
        ((37, 1100), (37, 1)),
        ((3, 70, 128), (3, 1, 128)),
        ((2, 3, 9, 13), (3, 1, 1)),
        ((2, 5, 3, 16), (5, 1, 16)),
    ],
)
def test_sums_leave_out_what_lies_past_the_edge(implementation, x_shape, y_shape):
    """There, a quotient is 0 / 0."""
    x, y, dout = normal(0, x_shape, BF16), 2 + abs(normal(1, y_shape, BF16)), normal(2, x_shape, BF16)
    _, dx, dy = jitted_with_gradients(jaxops.divide, implementation=implementation)(x, y, dout)
    _, exact, terms = arithmetic_oracle.arithmetic("divide", x, y, dout)
    assert_rounded_once(dx, exact)
    assert_summed_once(dy, terms)


@pytest.mark.parametrize(
    ("shape", "axis"), [((70, 128), -1), ((37, 1280), -1), ((3, 70, 136), 1), ((8200,), 0)]
)
def test_both_halves_of_glu(implementation, shape, axis):
    x = normal(0, shape, BF16)
    up, gate = jnp.split(x, 2, axis)
    dout = normal(1, up.shape, BF16)
    out, dx = jitted_with_gradients(jaxops.glu, axis=axis, implementation=implementation)(x, dout)
    exact, dgate, dup = gated_oracle.gated(gate, up, dout, "sigmoid")
    assert_rounded_once(out, exact)
    assert_rounded_once(dx, np.concatenate([dup, dgate], axis))


@pytest.mark.parametrize(
    ("shape", "shared"),
    [((4096 + 700,), ()), ((170, 648), ()), ((3, 2, 40, 128), (1,)), ((3, 40, 256), (1,))],
)
def test_dropout_has_the_shared_mask(implementation, shape, shared):
    options = {"key": jax.random.key(3), "broadcast_dims": shared}
    out = jaxops.dropout(jnp.ones(shape, BF16), 0.5, **options, implementation=implementation)
    np.testing.assert_array_equal(f64(out), 2.0 * jaxops.dropout_mask(shape=shape, rate=0.5, **options))


@pytest.mark.parametrize(
    ("m", "k", "n", "transpose_x", "transpose_w", "out_dtype"),
    [
        (136, 320, 192, False, False, BF16),
        (131, 320, 64, False, True, F32),
        (192, 128, 128, True, False, BF16),
        (64, 64, 128, True, True, BF16),
        (1, 1088, 64, False, False, BF16),
        (1160, 64, 64, False, False, BF16),
    ],
)
def test_the_fused_product(implementation, m, k, n, transpose_x, transpose_w, out_dtype):
    transposes = {"transpose_x": transpose_x, "transpose_w": transpose_w}
    x, w, bias, _ = layer_inputs((m,), k, n, BF16, **transposes)
    layer = functools.partial(
        jaxops.linear, activation="gelu", out_dtype=out_dtype, implementation=implementation, **transposes
    )
    assert not jaxops.explain(layer)(x, w, bias).kernels[0].why  # It is our product, and not XLA's.
    out, z = layer(x, w, bias, return_preactivation=True)
    exact = (f64(x).T if transpose_x else f64(x)) @ (f64(w).T if transpose_w else f64(w)) + f64(bias)
    assert_normwise(z, exact)
    assert_normwise(out, gated_oracle.gated(exact, 1.0, 1.0, "gelu")[0])


def test_many_independent_kernels_in_one_program(implementation):
    """An interpreter that ran inside their callbacks would find all of XLA's threads taken."""
    layer = functools.partial(jaxops.linear, activation="relu", implementation=implementation)
    w, xs = jnp.ones((512, 128), F32), [jnp.full((64, 512), i + 1, F32) for i in range(12)]
    results = jax.jit(lambda xs: [with_gradients(layer, x, w, x[:, :128])[1] for x in xs])(xs)
    assert [float(dx[-1, -1]) for dx in results] == [128.0 * (i + 1) for i in range(12)]
