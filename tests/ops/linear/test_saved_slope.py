"""The backward's slope is that of the unrounded `x @ w + bias`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.activations import SAVE_THEIR_SLOPE
from jaxops.ops.linear import oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32, HALVES
from tests.support import assert_normwise, layer_inputs, rounding

each_activation = pytest.mark.parametrize("activation", SAVE_THEIR_SLOPE)


@each_activation
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_it_is_off_by_a_rounding_of_its_distance_from_0_or_1(implementation, activation, dtype):
    """With one row, the bias's gradient is the slope."""
    x, w, bias = jnp.ones((1, 1), dtype), jnp.zeros((1, 1024), dtype), jnp.linspace(-4.8, 9, 1024)
    options = {"activation": activation, "policy": dtype, "implementation": implementation}
    got = rounding(jax.grad(lambda bias: jaxops.linear(x, w, bias, **options).sum()))(bias)

    exact = oracle.linear(x, w, bias, np.ones((1, 1024)), activation)[-1]
    rounded = np.where(exact > 0.75, np.abs(1 - exact) + 14 / 256, np.abs(exact))
    in_float32 = 3e-5 * np.abs(exact) + 2e-7 * (f64(bias) > -2)
    assert (np.abs(f64(got) - exact) <= float(jnp.finfo(dtype).eps) / 2 * rounded + in_float32).all()


@each_activation
def test_it_has_the_right_derivative(implementation, activation):
    x, w, bias, _ = layer_inputs((1,), 8, 64, (BF16, BF16, F32, F32))

    def second(**options):
        def total(bias):
            return jaxops.linear(x, w, bias, activation=activation, **options).sum()

        return rounding(jax.grad(lambda bias: jax.grad(total)(bias).sum()))(bias)

    exact = second(policy="c=f32", implementation="xla")
    assert_normwise(second(policy="c=bf16", implementation=implementation), f64(exact), BF16)
