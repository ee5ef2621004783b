"""Each activation and its derivative, for float32 and float64. `ffi/cpu/vector/activations.h` is its twin.

SiLU and both GELUs are `x * F(x)` for a distribution function F with `F(x) = 1 - F(-x)`. They are computed
from the tail `F(-|x|)`, which keeps its relative accuracy where `1 + tanh` or `1 + erf` would cancel to zero.
`|x|` is clamped to where the tail is exactly 0, so infinities give the limits and not `inf * 0`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Activated(NamedTuple):
    value: Array
    slope: Array


def _size(x: Array, limit: float) -> Array:
    return jnp.minimum(jnp.where(x > 0, x, -x), limit)


def _positive_part(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


def _from_tail(x: Array, size: Array, tail: Array, slope: Array) -> Activated:
    """`slope` is the derivative at `-|x|`."""
    return Activated(_positive_part(x) - size * tail, jnp.where(x > 0, 1 - slope, slope))


def _logistic(u: Array) -> tuple[Array, Array]:
    """sigmoid(u) and sigmoid(-u), for u >= 0."""
    decay = jnp.exp(-u)
    head = 1 / (1 + decay)
    return head, decay * head


def _polynomial(x: Array, *coefficients: float) -> Array:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _relu(x: Array) -> Activated:
    positive = _positive_part(x)
    return Activated(positive, jnp.where(x > 0, 1, positive))  # The slope of NaN is NaN.


def _squared_relu(x: Array) -> Activated:
    positive = _positive_part(x)
    return Activated(positive * positive, 2 * positive)


def _sigmoid(x: Array) -> Activated:
    head, tail = _logistic(_size(x, 800))
    return Activated(jnp.where(x > 0, head, tail), head * tail)


def _silu(x: Array) -> Activated:
    size = _size(x, 800)
    head, tail = _logistic(size)
    return _from_tail(x, size, tail, tail * (1 - size * head))


def _gelu(x: Array) -> Activated:
    size = _size(x, 40)
    bell, density = jnp.exp(size * size * -0.5), 1 / math.sqrt(2 * math.pi)
    if x.dtype == jnp.float64:
        tail = 0.5 * lax.erfc(size * math.sqrt(0.5))
        return _from_tail(x, size, tail, tail - density * size * bell)
    # tail / bell, as a minimax fit: to a relative 2e-7 on [0, 2], and 2e-6 until the tail underflows.
    # It is faster than erfc, which Pallas can't lower.
    ratio = _polynomial(size, 0.5, 0.349782646, 0.112521566, 0.0153830834) / _polynomial(
        size, 1.0, 1.49744391, 0.919893503, 0.281740516, 0.0385684147
    )
    return _from_tail(x, size, bell * ratio, bell * (ratio - density * size))


def _gelu_tanh(x: Array) -> Activated:
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    size = _size(x, 40)
    square = size * size
    head, tail = _logistic(size * (square * cubic + linear))
    growth = size * (square * (3 * cubic) + linear)
    return _from_tail(x, size, tail, tail * (1 - growth * head))


ACTIVATIONS: dict[str, Callable[[Array], Activated]] = {
    "relu": _relu,
    "squared_relu": _squared_relu,
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def slope(activation: str, x: Array) -> Array:
    return ACTIVATIONS[activation](x).slope


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def activate(activation: str, x: Array) -> Array:
    """The activation's value. Its derivative is `slope`, not whatever autodiff makes of the formula."""
    return ACTIVATIONS[activation](x).value


@activate.defjvp
def _activate_jvp(activation: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return activate(activation, *primals), slope(activation, *primals) * tangents[0]
