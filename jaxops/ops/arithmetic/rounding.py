"""`stochastic_round`: rounding that is right on average."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.base import validate
from jaxops.base.dtypes import FLOAT16
from jaxops.base.settings import FULL_PRECISION_SCOPE, current_settings


def _round(dtype: np.dtype, x: Array, noise: Array) -> Array:
    # Noise added below the last kept bit carries into it with a probability of the distance covered.
    dropped = np.uint32((1 << 23 - jnp.finfo(dtype).nmant) - 1)
    bits = lax.bitcast_convert_type(x, np.uint32)
    rounded = lax.bitcast_convert_type((bits + (noise & dropped)) & ~dropped, np.float32)
    if dtype == FLOAT16:
        # Its subnormals are evenly spaced, unlike the float32 values among them.
        steps = jnp.abs(x) * 2.0**24
        up = noise < ((steps - jnp.floor(steps)) * 2.0**32).astype(np.uint32)
        subnormal = jnp.copysign((jnp.floor(steps) + up.astype(np.float32)) * 2.0**-24, x)
        rounded = jnp.where(jnp.abs(x) < 2.0**-14, subnormal, rounded)
    # Subtracting zero gives a cast's gradient. JAX 0.10 loses a custom_jvp in a second derivative of scan.
    is_normal = jnp.isfinite(x) & (jnp.abs(x) >= 2.0**-126)
    return jnp.where(is_normal, lax.stop_gradient(rounded) - (lax.stop_gradient(x) - x), x).astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
def _stochastic_round(x: Array, dtype: np.dtype, key: Array) -> Array:
    sharding = jax.typeof(x).sharding
    noise = jax.random.bits(
        key, x.shape, np.uint32, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
    return _round(dtype, x.astype(np.float32), noise)


def stochastic_round(
    x: ArrayLike, dtype: DTypeLike, *, key: Array, implementation: str | None = None
) -> Array:
    """Rounds to one of the two nearest values, with probabilities that make the result's mean `x`.

    Values that the dtype holds, infinities and NaN are unchanged. The gradient is that of a cast.

    Args:
        x: A float array. float64 is first rounded to float32.
        dtype: bfloat16 or float16.
        key: A typed or legacy JAX key.
        implementation: Checked, and otherwise unused: this op is always XLA's.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> rounded = jaxops.stochastic_round(jnp.full(10000, 256.5), jnp.bfloat16, key=jax.random.key(0))
        >>> set(rounded.tolist()), round(float(rounded.mean(dtype=jnp.float32)), 1)
        ({256.0, 258.0}, 256.5)
    """
    current_settings(implementation)
    x, dtype = validate.float_array("x", x), validate.float_dtype("dtype", dtype)
    if dtype.itemsize != 2:
        raise TypeError(f"dtype must be bfloat16 or float16; got {dtype}")
    with jax.named_scope(FULL_PRECISION_SCOPE):
        return _stochastic_round(x, dtype, validate.random_key(key))
