"""The backward alone, and accumulation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LinearGrads
from jaxops.ops.linear import oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import ACTIVATIONS, BF16, DTYPES, F32
from tests.support import assert_normwise, assert_rounded_once, layer_inputs, normal


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gives_the_bits_of_autodiff(implementation, activation):
    x, w, bias, dout = layer_inputs((4, 9), 21, 35, (BF16, F32, F32, BF16), True, True)
    options = {"activation": activation, "transpose_x": True, "transpose_w": True, "policy": "c=bf16"}
    options["implementation"] = implementation

    @jax.jit
    def by_autodiff(*inputs):
        """A layer that returns its pre-activation starts its backward from that."""
        layer = functools.partial(jaxops.linear, return_preactivation=True, **options)
        _, pullback, z = jax.vjp(layer, *inputs, has_aux=True)
        return z, pullback(dout)

    z, gradients = by_autodiff(x, w, bias)
    alone = jaxops.linear_grad(dout, x, w, preactivation=z, **options)
    for got, wanted in zip(alone, gradients, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(f64(got), f64(wanted))


def test_relu_takes_the_output_as_its_preactivation(implementation):
    x, w, bias, dout = layer_inputs((9,), 5, 7, F32)
    out = jaxops.linear(x, w, bias, activation="relu")
    gradients = jaxops.linear_grad(
        dout, x, w, preactivation=out, activation="relu", implementation=implementation
    )
    for got, exact in zip(gradients, oracle.linear(x, w, bias, dout, "relu")[1:], strict=True):
        assert_normwise(got, exact)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [0, 37, 3000])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_accumulates_with_one_rounding_in_the_accumulators_dtype(implementation, transpose_w, rows, dtype):
    x, w, _, dout = layer_inputs((rows,), 19, 150, BF16, transpose_w=transpose_w)
    before = LinearGrads(w=normal(4, w.shape, dtype), bias=normal(5, (150,), dtype))
    after = jaxops.linear_grad(
        dout, x, w, transpose_w=transpose_w, accumulate=before, implementation=implementation
    )
    _, _, dw, dbias = oracle.linear(x, w, None, dout, transpose_w=transpose_w)
    assert (after.x.dtype, after.w.dtype, after.bias.dtype) == (BF16, dtype, dtype)
    assert_rounded_once(after.w, f64(before.w) + dw, slack=1e-7 * rows)
    assert_rounded_once(after.bias, f64(before.bias) + dbias, slack=1e-7 * rows)
    # What wasn't donated is intact.
    np.testing.assert_array_equal(f64(before.w), f64(normal(4, w.shape, dtype)))


def test_donated_accumulators_are_updated_in_place():
    x, w, _, dout = layer_inputs((64,), 128, 256, BF16)

    def add(total):
        return jaxops.linear_grad(dout, x, w, wrt=("w", "bias"), accumulate=total, implementation="ffi")

    step = jax.jit(add, donate_argnums=0)
    total = LinearGrads(w=jnp.zeros(w.shape), bias=jnp.zeros(256))
    assert step.lower(total).compile().memory_analysis().temp_size_in_bytes < total.w.nbytes
    address = total.w.unsafe_buffer_pointer()
    total = step(step(total))
    assert total.w.unsafe_buffer_pointer() == address
    assert_normwise(total.w, 2 * oracle.linear(x, w, None, dout)[2])


def test_accumulates_over_a_scan_of_microbatches(implementation):
    x, w, _, dout = layer_inputs((6, 8), 5, 7, BF16)

    def step(total, batch):
        options = {"wrt": ("w", "bias"), "accumulate": total, "implementation": implementation}
        return jaxops.linear_grad(batch[1], batch[0], w, **options), None

    total, _ = jax.lax.scan(step, LinearGrads(w=jnp.zeros(w.shape), bias=jnp.zeros(7)), (x, dout))
    for got, exact in zip(total[1:], oracle.linear(x, w, None, dout)[2:], strict=True):
        assert_normwise(got, exact)


def test_wrt_takes_one_name_any_order_or_nothing():
    x, w, _, dout = layer_inputs((2,), 3, 4, BF16)

    def present(wrt):
        return [gradient is not None for gradient in jaxops.linear_grad(dout, x, w, wrt=wrt)]

    assert present("bias") == [False, False, True]
    assert present(["Bias", "x ", "x"]) == [True, False, True]
    assert present(()) == [False] * 3


def test_bias_gradient_has_the_weights_dtype_by_default():
    x, w, _, dout = layer_inputs((2,), 3, 4, (BF16, F32, F32, BF16))
    assert jaxops.linear_grad(dout, x, w).bias.dtype == F32
    assert jaxops.linear_grad(dout, x, w, bias_dtype=BF16).bias.dtype == BF16
