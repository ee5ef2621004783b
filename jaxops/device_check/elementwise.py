"""The cases of the ops that multiply no matrices."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops.device_check import oracles
from jaxops.device_check.bounds import Bound, elementwise, require, summed
from jaxops.device_check.case import DTYPES, Case, Shapes, normal, special, turn_of, with_gradients
from jaxops.dtypes import FLOAT32
from jaxops.ops.activations import ACTIVATIONS
from jaxops.testing import assert_within_ulps
from jaxops.testing.ulps import widened

_KEY, _RATE = (0x243F6A88, 0x85A308D3), float(np.float32(0.1))


def _key() -> jax.Array:
    return jax.random.wrap_key_data(jax.device_put(np.array(_KEY, np.uint32)), impl="threefry2x32")


def _gated_exactly(activation: str, gate: Any, up: Any, dout: Any) -> tuple[np.ndarray, ...]:
    """out, dgate, dup, and the error that dgate is allowed near the derivative's root."""
    value, slope = oracles.activate(activation, gate)
    slack = 2e-7 * oracles.near_slope_root(activation, gate) * np.abs(dout * up)
    return value * up, dout * up * slope, dout * value, slack


def gated(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(activation: str, *arguments: np.ndarray) -> dict[str, Bound]:
        out, dgate, dup, slack = _gated_exactly(activation, *arguments)
        return {
            "out": elementwise(out, dtype),
            "dgate": elementwise(dgate, dtype, slack),
            "dup": elementwise(dup, dtype),
        }

    choices = [shapes.tidy, shapes.ragged_rows, shapes.ragged, (math.prod(shapes.ragged),)]
    for turn, activation in enumerate(ACTIVATIONS, turn_of(dtype)):
        shape, op = choices[turn % 4], functools.partial(jaxops.gated, activation=activation)
        arguments = special(0, shape, dtype), normal(1, shape, dtype), normal(2, shape, dtype)
        yield Case(
            f"{activation} {shape}", with_gradients(op), arguments, functools.partial(bounds, activation)
        )


def glu(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(axis: int, x: np.ndarray, dout: np.ndarray) -> dict[str, Bound]:
        up, gate = np.split(x, 2, axis)
        out, dgate, dup, _ = _gated_exactly("sigmoid", gate, up, dout)
        return {"out": elementwise(out, dtype), "dx": elementwise(np.concatenate([dup, dgate], axis), dtype)}

    for axis in (0, 1):
        shape, op = shapes[turn_of(dtype) + axis], functools.partial(jaxops.glu, axis=axis)
        x = np.concatenate([normal(0, shape, dtype), special(1, shape, dtype)], axis)
        arguments = x, normal(2, shape, dtype)
        yield Case(
            f"{x.shape} along axis {axis}", with_gradients(op), arguments, functools.partial(bounds, axis)
        )


def arithmetic(name: str, dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(y_dtype: np.dtype, x: np.ndarray, y: np.ndarray, dout: np.ndarray) -> dict[str, Bound]:
        out, dx, dy = oracles.arithmetic(name, x, y, dout)
        return {
            "out": elementwise(out, dtype),
            "dx": elementwise(dx, dtype),
            "dy": summed(dy, y.shape, y_dtype),
        }

    op = with_gradients(functools.partial(getattr(jaxops, name), out_dtype=dtype))
    first = turn_of(dtype) + ("add", "subtract", "multiply", "divide").index(name)
    for turn in (first, first + 2):
        rows, cols = shape = shapes[turn]
        y_shape = [(cols,), (rows, 1), shape, ()][turn % 4]
        y_dtype = [dtype, *DTYPES.values()][(turn + turn_of(dtype)) % 4]
        y = normal(1, y_shape, FLOAT32)
        # One NaN would be all that a scalar's gradient shows.
        x = (special if y_shape else normal)(0, shape, dtype)
        arguments = x, np.asarray(y + np.copysign(0.5, y)).astype(y_dtype), normal(2, shape, dtype)
        yield Case(f"{shape} with {y_dtype} {y_shape}", op, arguments, functools.partial(bounds, y_dtype))


def concatenate(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(x: np.ndarray, y: np.ndarray, dout: np.ndarray) -> dict[str, Bound]:
        dx, dy = np.split(dout, 2)
        out = np.concatenate([x, y])
        return {"out": elementwise(out, dtype), "dx": elementwise(dx, dtype), "dy": elementwise(dy, FLOAT32)}

    rows, cols = shape = shapes[turn_of(dtype)]
    arguments = special(0, shape, dtype), special(1, shape, FLOAT32), normal(2, (2 * rows, cols), dtype)
    op = with_gradients(lambda *arrays: jaxops.concatenate(arrays, out_dtype=dtype))
    yield Case(f"{shape} with float32", op, arguments, bounds)


def dropout(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(x: np.ndarray, dout: np.ndarray) -> dict[str, Bound]:
        kept = oracles.dropout_mask(_KEY, x.shape, _RATE)
        out, dx = (elementwise(np.where(kept, array / (1 - _RATE), 0), dtype) for array in (x, dout))
        return {"out": out, "dx": dx}

    op = with_gradients(lambda x: jaxops.dropout(x, _RATE, key=_key()))
    for shape in (shapes[turn_of(dtype)], shapes[turn_of(dtype) + 1]):
        yield Case(str(shape), op, (special(0, shape, dtype), special(1, shape, dtype)), bounds)


def stochastic_round(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(x: np.ndarray, dout: np.ndarray) -> dict[str, Bound]:
        def unbiased(got: np.ndarray) -> None:
            assert_within_ulps(got, x, ulps=1)
            # Rounding to nearest would undo every one of these offsets.
            offsets, moves = x - widened(x.astype(dtype)), widened(got) - widened(x.astype(dtype))
            slope = np.mean(moves * np.sign(offsets)) / np.mean(np.abs(offsets))
            require(abs(slope - 1) < 12 / math.sqrt(x.size), f"moves {slope:.2f} times as far as it should")

        return {"out": unbiased, "dx": elementwise(dout, FLOAT32)}

    if dtype != FLOAT32:
        op = with_gradients(lambda x: jaxops.stochastic_round(x, dtype, key=_key()))
        yield Case(
            str(shapes.tidy), op, (normal(0, shapes.tidy, FLOAT32), normal(1, shapes.tidy, dtype)), bounds
        )
