import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.specs.float64 import f64, ulp
from tests.constants import BF16, F16, F32, HALVES
from tests.support import all_values

KEY = jax.random.key(0)
each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)


@each_half
def test_values_that_the_dtype_holds_are_unchanged(dtype):
    values = all_values(dtype)
    np.testing.assert_array_equal(
        f64(jaxops.stochastic_round(values.astype(F32), dtype, key=KEY)), f64(values)
    )


@each_half
@pytest.mark.parametrize("value", [1.0003, -1.9999, 300.1, 6.1e-5, -3.3e-6, 1e-8, 1e-10])
def test_is_unbiased_between_the_two_neighbours(dtype, value):
    count, value = 2**18, float(np.float32(value))
    results = f64(jaxops.stochastic_round(jnp.full(count, value), dtype, key=KEY))
    step = float(ulp(value, dtype))
    share = value / step % 1
    assert set(results) == {np.floor(value / step) * step, np.ceil(value / step) * step}
    assert abs(results.mean() - value) < 4 * step * (share * (1 - share) / count) ** 0.5


def test_overflow_gives_inf_and_any_nan_stays_nan():
    assert jaxops.stochastic_round(jnp.array([1e5, -1e30]), F16, key=KEY).tolist() == [np.inf, -np.inf]
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF] * 50, np.uint32).view(F32)
    assert np.isnan(f64(jaxops.stochastic_round(nans, BF16, key=jax.random.PRNGKey(0)))).all()


def test_the_gradient_is_that_of_a_cast():
    gradient = jax.grad(lambda x: 3 * jaxops.stochastic_round(x, BF16, key=KEY))(1.001)
    assert (gradient.dtype, gradient.item()) == (F32, 3)


def test_bad_arguments():
    with pytest.raises(TypeError, match="bfloat16 or float16; got float32"):
        jaxops.stochastic_round(1.0, F32, key=KEY)
    with pytest.raises(TypeError, match="PRNGKey; got None"):
        jaxops.stochastic_round(1.0, BF16, key=None)
