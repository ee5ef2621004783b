"""More than 2**31 elements. These need about 17 GB, and run with `make test-slow`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.dropout import oracle as dropout_oracle
from jaxops.ops.gated import oracle as gated_oracle
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, F32
from tests.support import assert_normwise, assert_rounded_once, normal

pytestmark = pytest.mark.slow
ROWS, COLS = 2**21 + 1, 1024


@pytest.fixture
def implementation(implementation):
    if implementation.startswith("pallas"):
        pytest.skip("the kernels refuse so long an axis, and their interpreters would run out of memory")
    return implementation


def ones_ending_in_3(shape):
    """Built in place. NumPy takes the elements, since indexing in JAX stops at 2**31."""
    memory = np.empty(np.prod(shape) + 32, BF16)
    start = -memory.ctypes.data % 64 // 2  # JAX copies an array that isn't aligned.
    array = memory[start : start + np.prod(shape)]
    array[:], array[-1] = 1, 3
    return jax.device_put(array.reshape(shape))


def tail(array):
    return np.asarray(array).reshape(-1)[-COLS:].copy()


def test_linear():
    x, w = ones_ending_in_3((ROWS, 1)), normal(0, (1, COLS), BF16)
    out = jaxops.linear(x, w, implementation="ffi")
    last = f64(tail(out))
    np.testing.assert_array_equal(last, rounded(3 * f64(w[0]), BF16))
    dx, _, dbias = jaxops.linear_grad(out, x, w, bias_dtype=F32, implementation="ffi")
    assert_rounded_once(dx[-1], f64(w) @ last)
    assert_normwise(dbias, (ROWS - 1) * f64(w[0]) + last)


def test_gated(implementation):
    x = ones_ending_in_3((ROWS * COLS,))
    out, _, dup = gated_oracle.gated(tail(x), tail(x), tail(x), "silu")
    assert_rounded_once(tail(jaxops.swiglu(x, x, implementation=implementation)), out)
    gradient = jax.jit(
        lambda x: jax.vjp(lambda up: jaxops.swiglu(x, up, implementation=implementation), x)[1](x)[0]
    )
    assert_rounded_once(tail(gradient(x)), dup)


def test_multiply():
    x, row = ones_ending_in_3((ROWS, COLS)), jnp.full(COLS, 2, F32)

    @jax.jit
    def gradients(x):
        return jax.vjp(lambda x, row: jaxops.multiply(x, row, out_dtype=BF16, implementation="ffi"), x, row)[
            1
        ](x)

    assert tail(jaxops.multiply(x, row, out_dtype=BF16))[-1] == 6
    dx, drow = gradients(x)
    assert (tail(dx)[-1], drow[0], drow[-1]) == (6, ROWS, ROWS + 8)


@pytest.mark.parametrize("shape", [(ROWS * COLS,), (ROWS, COLS)], ids=str)
def test_dropout(implementation, shape):
    x = ones_ending_in_3(shape)
    out = jaxops.dropout(x, 0.5, key=jax.random.key(7), implementation=implementation)
    keep = dropout_oracle.keep((0, 7), x.size // shape[-1] - 1, np.arange(shape[-1] - COLS, shape[-1]), 0.5)
    np.testing.assert_array_equal(f64(tail(out)), 2 * f64(tail(x)) * keep)
