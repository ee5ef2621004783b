"""ulp_distance and assert_within_ulps, against distances read from bit patterns."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxops.ops.specs.float64 import f64
from jaxops.testing import assert_within_ulps, ulp_distance
from tests.constants import BF16, DTYPES, F16, F32, HALVES

F64 = np.dtype(np.float64)
INF, NAN = np.inf, np.nan


def from_bits(bits, dtype):
    return np.asarray(bits, f"u{np.dtype(dtype).itemsize}").view(dtype)


def largest_bits(dtype):
    return int(np.array(ml_dtypes.finfo(dtype).max).view(f"u{np.dtype(dtype).itemsize}"))


def fails(message, *arguments, error=AssertionError, **options):
    with pytest.raises(error, match=re.escape(message)):
        assert_within_ulps(*arguments, **options)


@pytest.mark.parametrize("dtype", [*DTYPES, F64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2], ids=str)
def test_the_distance_is_that_of_the_bit_patterns(dtype):
    top = largest_bits(dtype)
    a, b = np.random.default_rng(0).integers(top, size=(2, 5000), endpoint=True)
    a[:3], b[:3], b[-100:] = (0, 1, top), (top, 0, top), np.maximum(a[-100:] - 1, 0)
    x, y = from_bits(a, dtype), from_bits(b, dtype)
    np.testing.assert_array_equal(ulp_distance(x, y), f64(abs(a - b)))
    np.testing.assert_array_equal(ulp_distance(-x, f64(-y)), f64(abs(a - b)))
    np.testing.assert_allclose(
        ulp_distance(x, -y), f64(a.astype(np.uint64) + b.astype(np.uint64)), rtol=3e-16
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_tie_rounds_to_even_and_its_neighbours_round_once(dtype):
    bits = np.arange(largest_bits(dtype))
    below, above = from_bits(bits, dtype), from_bits(bits + 1, dtype)
    tie = (f64(below) + f64(above)) / 2
    np.testing.assert_array_equal(ulp_distance(below, tie), bits % 2)
    assert (ulp_distance(below, np.nextafter(tie, 0)) == 0).all()
    assert (ulp_distance(below, np.nextafter(tie, INF)) == 1).all()


@pytest.mark.parametrize(
    ("actual", "expected", "distance"),
    [
        (1, 2, 1024),
        (0.0, -0.0, 0),
        (2.0**-24, -(2.0**-24), 2),
        (0, 2.0**-14, 1024),
        (0, 1e-300, 0),
        (NAN, -NAN, 0),
        (NAN, 1, INF),
        (1, NAN, INF),
        (NAN, INF, INF),
        (-INF, -INF, 0),
        (INF, -INF, INF),
        (INF, 65520, 0),
        (-INF, -1e300, 0),
        (INF, 65519.9, INF),
        (65504, 65519.9, 0),
        (65504, 65520, INF),
    ],
)
@pytest.mark.filterwarnings("error")
def test_known_float16_distances(actual, expected, distance):
    assert ulp_distance(jnp.float16(actual), expected) == distance


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_subnormals_count_unless_atol_allows_a_flush(dtype):
    subnormal = jnp.asarray(from_bits([3], dtype))
    fails("3 ulps", subnormal, [0.0])
    fails("atol=2**-126 allows", jnp.zeros(1, dtype), subnormal)
    assert_within_ulps(jnp.zeros(1, dtype), subnormal, 0, atol=2**-126)


def test_it_names_the_worst_element_of_each_array_and_the_worst_first():
    actual = {"a": jnp.array([1, 1 + 2**-9], F16), "b": [jnp.array([[1, 262], [270, 3]], BF16)]}
    expected = {"a": [1, 1], "b": [np.array([[1, 256], [256.5, 3]])]}
    assert_within_ulps(actual, expected, 7)
    fails("(1 of 4 beyond 6)", actual, expected, 6)
    fails(
        "actual['b'][0] at [1, 0] is 270.0, expected 256.5: 7 ulps of bfloat16 (2 of 4 beyond 1)\n"
        "actual['a'] at [1] is 1.001953125, expected 1: 2 ulps of float16 (1 of 2 beyond 1)",
        actual,
        expected,
    )


def test_atol_excuses_small_errors_but_no_overflow_or_nan():
    fails("at [1] is 1004.0", jnp.array([1e-3, 1004], F16), [0, 1000], atol=0.01)
    fails("inf ulps", jnp.float16(65504), 65520.0, atol=100)
    fails("is nan", jnp.float16(NAN), 0.0, 1e30, atol=1e30)


def test_the_sign_of_zero_counts_on_request():
    zeros = jnp.array([0.0, -0.0], F16)
    assert_within_ulps(zeros, [-0.0, 0.0], 0)
    assert_within_ulps(zeros, [1e-30, -1e-30], 0, signed_zeros=True)
    fails("at [1] is -0.0, expected 0.0", zeros, [0.0, 0.0], signed_zeros=True)
    fails("is 0.0, expected -0.0", zeros[0], -0.0, signed_zeros=True)


def test_other_leaves_must_be_equal():
    def tree(step=2**60, key=0):
        float0 = np.zeros(2, jax.dtypes.float0)
        return [
            np.int64(step),
            jax.random.key(key),
            jnp.array([True]),
            None,
            "name",
            jnp.ones((0, 2)),
            float0,
        ]

    assert_within_ulps(tree(), tree())
    fails(f"actual[0] is {2**60 + 1}, expected {2**60}", tree(step=2**60 + 1), tree(), 100)
    fails("actual[1] at [1] is 1, expected 0", tree(key=1), tree())


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.ones((2, 1)), np.ones(2), "actual has shape (2, 1), expected (2,)"),
        (np.ones(2), 1.0, "actual has shape (2,), expected ()"),
        (np.ones(1, F32), np.ones(1, BF16), "actual has dtype float32, expected bfloat16"),
        (np.ones(1, F16), np.ones(1, BF16), "actual has dtype float16, expected bfloat16"),
        (np.ones(1, np.int32), np.ones(1), "actual has dtype int32, expected floats"),
        ({"a": 1.0}, {"b": 1.0}, "actual is PyTreeDef({'a': *}), expected PyTreeDef({'b': *})"),
        (None, 1.0, "actual is PyTreeDef(None), expected PyTreeDef(*)"),
        (1.0, None, "actual is an array of float64, expected None"),
        (1.0, {"b": 1.0}, "actual is an array of float64, expected {'b': 1.0}"),
    ],
)
def test_a_mismatch_of_form_fails(actual, expected, message):
    fails(message, actual, expected)


def test_bad_arguments_are_shown():
    for ulps in (-1, NAN, INF, "2", None):
        fails(f"ulps must be a finite number, 0 or more; got {ulps!r}", 1.0, 1.0, ulps, error=ValueError)
    fails("atol must be", 1.0, 1.0, atol=np.ones(2), error=ValueError)
    fails("got 'no'", 1.0, 1.0, signed_zeros="no", error=TypeError)
    fails("got complex numbers", 1j, 1j, error=TypeError)
    fails("expected must hold real numbers; got <U1", 1.0, "1", error=TypeError)
    with pytest.raises(TypeError, match="got int32"):
        ulp_distance(np.int32(1), 1)
    with pytest.raises(ValueError, match=re.escape("shape (2,); got (1,)")):
        ulp_distance(np.ones(2), np.ones(1))
