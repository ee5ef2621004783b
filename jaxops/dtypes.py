"""The floating-point dtypes that ops accept, and the ones they compute in."""

import jax
import jax.numpy as jnp
import numpy as np

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = FLOATS = tuple(
    np.dtype(scalar) for scalar in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
)
FLOATS_IN_WORDS = "float16, bfloat16, float32 or float64"


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    """Promotes as `jax.numpy` does, even under strict promotion: mixing dtypes is what our ops are for."""
    return dtypes[0] if len(set(dtypes)) == 1 else working_dtype(*dtypes)


def working_dtype(*dtypes: np.dtype) -> np.dtype:
    """The dtype in which results are computed before their one rounding."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def result_dtype(*arrays: jax.Array) -> np.dtype:
    """The promoted dtype of arrays. Weakly typed ones, such as Python scalars, don't widen it."""
    strong = [array for array in arrays if not jax.typeof(array).weak_type]
    return common_dtype(*(array.dtype for array in strong or arrays))
