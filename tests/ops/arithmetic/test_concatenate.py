import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, DTYPES, F16, F32
from tests.support import normal, with_gradients


@pytest.mark.parametrize("out_dtype", [None, *DTYPES], ids=str)
@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_mixed_and_empty_parts(implementation, axis, out_dtype):
    sizes = [3, 0, 1, 2] * 3  # More than ten, so that parts can't be ordered by name.
    parts = [normal(i, np.insert([2, 2], axis % 3, size), DTYPES[i % 3]) for i, size in enumerate(sizes)]
    whole = np.concatenate([f64(part) for part in parts], axis)
    dout = normal(99, whole.shape, out_dtype or F32)

    def join(*parts):
        return jaxops.concatenate(parts, axis, out_dtype=out_dtype, implementation=implementation)

    out, *gradients = with_gradients(join, *parts, dout)
    assert out.dtype == dout.dtype
    np.testing.assert_array_equal(f64(out), rounded(whole, out.dtype))
    for gradient, part, piece in zip(
        gradients, parts, np.split(f64(dout), np.cumsum(sizes)[:-1], axis), strict=True
    ):
        assert gradient.dtype == part.dtype
        np.testing.assert_array_equal(f64(gradient), rounded(piece, part.dtype))


def test_parts_promote_as_in_jax_numpy():
    assert jaxops.concatenate([jnp.ones(1, F16), jnp.ones(0, BF16)]).dtype == F32
    assert jaxops.concatenate(jnp.ones((2, 3), BF16)).dtype == BF16


@pytest.mark.parametrize(
    ("arrays", "axis", "error", "message"),
    [
        ([], 0, ValueError, "at least one array; got []"),
        (3.0, 0, TypeError, "got float"),
        ([np.ones((2, 3)), np.ones((2, 4))], 0, ValueError, "got arrays[0] (2, 3) and arrays[1] (2, 4)"),
        ([np.ones((2, 3)), np.ones(3)], 0, ValueError, "arrays[1] (3,)"),
        ([np.ones(2)], -2, ValueError, "axis=-2 is out of range for shape (2,)"),
        ([np.ones(2), np.ones(2, bool)], 0, TypeError, "arrays[1] must be float16"),
    ],
)
def test_bad_arguments(arrays, axis, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jaxops.concatenate(arrays, axis)
