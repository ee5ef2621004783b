"""Compares trees of arrays, and describes their worst elements."""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxops.base import validate
from jaxops.testing.ulps import is_float, ulp_distance, widened


@dataclasses.dataclass(frozen=True)
class WorstElement:
    """The element of an array that is furthest off, among those that `atol` doesn't excuse."""

    name: str
    index: tuple[int, ...]
    value: Any
    expected: Any
    ulps: float
    dtype: np.dtype

    def __str__(self) -> str:
        place = f" at {list(self.index)}" if self.index else ""
        return (
            f"{self.name}{place} is {self.value!r}, expected {self.expected!r}: "
            f"{self.ulps:.0f} ulps of {self.dtype}"
        )


@dataclasses.dataclass(frozen=True)
class Tolerance:
    ulps: float
    atol: float
    signed_zeros: bool

    def __post_init__(self) -> None:
        validate.flag("signed_zeros", self.signed_zeros)
        for name, value in (("ulps", self.ulps), ("atol", self.atol)):
            is_number = isinstance(value, numbers.Real) or (is_float(value) and not np.shape(value))
            if not is_number or not 0 <= float(value) < np.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}")

    def distances(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        if not is_float(actual):
            return np.where(actual == expected, 0, np.inf)
        distances, ours, exact = ulp_distance(actual, expected), widened(actual), widened(expected)
        with np.errstate(invalid="ignore", over="ignore"):
            if self.signed_zeros:
                distances[(ours == 0) & (distances == 0) & (np.signbit(ours) != np.signbit(exact))] = np.inf
            if self.atol:
                distances[np.isfinite(distances) & (np.abs(ours - exact) <= float(self.atol))] = 0
        return distances


@dataclasses.dataclass(frozen=True)
class Comparison:
    worst: WorstElement
    failure: str  # Empty if the array is within its tolerance.


def _as_numpy(leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def _require_comparable(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if expected.dtype == object and actual.dtype != object:
        raise AssertionError(f"{name} is an array of {actual.dtype}, expected {expected}")
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, expected {expected.shape}")
    if actual.dtype.kind == "c" or expected.dtype.kind == "c":
        raise TypeError(f"compare the real and imaginary parts of {name} apart; got complex numbers")
    if is_float(expected) and not is_float(actual):
        raise AssertionError(f"{name} has dtype {actual.dtype}, expected floats")
    if is_float(expected) and expected.dtype != actual.dtype and expected.itemsize <= actual.itemsize:
        raise AssertionError(
            f"{name} has dtype {actual.dtype}, expected {expected.dtype}. "
            "The expected values come second, in the same dtype or a wider one."
        )


def _flush_hint(worst: WorstElement) -> str:
    if worst.value != 0 or worst.dtype not in (jnp.bfloat16, jnp.float32):
        return ""
    flushed = 0 < abs(worst.expected) < float(ml_dtypes.finfo(worst.dtype).tiny)
    return ". XLA may flush subnormals to zero, which atol=2**-126 allows" if flushed else ""


def compare(name: str, actual: Any, expected: Any, tolerance: Tolerance) -> Iterator[Comparison]:
    """One for each array that has elements. A wrong structure, shape or dtype fails at once."""
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(actual)
    try:
        # Stops at actual's arrays, so that a list may stand for one.
        expected_leaves = structure.flatten_up_to(expected)
    except ValueError:
        raise AssertionError(f"{name} is {structure}, expected {jax.tree.structure(expected)}") from None
    for (path, leaf), expected_leaf in zip(leaves, expected_leaves, strict=True):
        label, ours, exact = name + jax.tree_util.keystr(path), _as_numpy(leaf), _as_numpy(expected_leaf)
        _require_comparable(label, ours, exact)
        if not ours.size:
            continue
        distances = tolerance.distances(ours, exact)
        index = tuple(map(int, np.unravel_index(distances.argmax(), distances.shape)))
        worst = WorstElement(
            label, index, ours.item(index), exact.item(index), distances.item(index), ours.dtype
        )
        wrong = np.count_nonzero(distances > float(tolerance.ulps))
        failure = f"{worst} ({wrong} of {ours.size} beyond {tolerance.ulps}){_flush_hint(worst)}"
        yield Comparison(worst, failure if wrong else "")


def verdict(comparisons: Sequence[Comparison]) -> WorstElement | None:
    """Raises with a line for each array that fails, worst first. Otherwise returns the worst of all."""
    __tracebackhide__ = True
    ranked = sorted(comparisons, key=lambda comparison: -comparison.worst.ulps)
    if failures := [comparison.failure for comparison in ranked if comparison.failure]:
        raise AssertionError("\n".join(failures))
    return ranked[0].worst if ranked else None


def assert_within_ulps(
    actual: Any, expected: Any, ulps: float = 1, *, atol: float = 0, signed_zeros: bool = False
) -> None:
    """Asserts that each element is at most `ulps` from the correctly rounded value, as `ulp_distance` counts.

    A NaN equals a NaN, and an infinity equals a value that overflows to it. Subnormals are steps like any
    others. XLA flushes those of float32 and bfloat16 on a CPU, which `atol=2**-126` allows. Nothing is
    broadcast.

    Args:
        actual: An array, or a pytree of them. Integers, booleans and keys must be equal.
        expected: The same structure and shapes, in the same dtypes or wider ones.
        ulps: The steps allowed in `actual`'s dtype. 0 demands correct rounding.
        atol: An absolute error that passes too, for results that cancel or are flushed to zero.
        signed_zeros: Whether a zero must also have the expected sign.

    Raises:
        AssertionError: With the worst element of each array that fails.

    Example:
        >>> import jax.numpy as jnp, jaxops.testing
        >>> jaxops.testing.assert_within_ulps({"w": jnp.array([1, 260], jnp.bfloat16)}, {"w": [1.001, 256.5]})
        Traceback (most recent call last):
        AssertionError: actual['w'] at [1] is 260.0, expected 256.5: 2 ulps of bfloat16 (1 of 2 beyond 1)
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    verdict(list(compare("actual", actual, expected, Tolerance(ulps, atol, signed_zeros))))
