"""The cases of the ops that multiply matrices. float32 is multiplied at the highest precision."""

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import jaxops
from jaxops.device_check.bounds import Bound, product, summed
from jaxops.device_check.case import Case, Shape, Shapes, normal, turn_of, with_gradients
from jaxops.device_check.oracles import activate
from jaxops.dtypes import FLOAT32
from jaxops.ops.activations import ACTIVATIONS
from jaxops.testing.ulps import widened

# ReLU is left to linear_grad: a pre-activation that is nearly 0 may take either sign, and either slope.
_SMOOTH = ("gelu", "silu", "gelu_tanh", "sigmoid", "squared_relu")


def _flipped(matrix: np.ndarray, transposed: bool) -> np.ndarray:
    return np.ascontiguousarray(matrix.T) if transposed else matrix


def _layer(turn: int, shape: Shape, shapes: Shapes, dtype: np.dtype, w_dtype: np.dtype) -> tuple[Any, ...]:
    """A description, the keywords, x, w and dout."""
    (m, n), k = shape, shapes.ragged_depth if shape == shapes.ragged else shapes.depth
    flip_x, flip_w = turn % 4 >= 2, turn % 2 == 1
    keywords = {"transpose_x": flip_x, "transpose_w": flip_w, "policy": f"c={dtype}", "precision": "highest"}
    x, w = _flipped(normal(0, (m, k), dtype), flip_x), _flipped(normal(1, (k, n), w_dtype, k**-0.5), flip_w)
    description = f"x{'.T' * flip_x} {(m, k)} @ {w_dtype} w{'.T' * flip_w} {(k, n)}"
    return description, keywords, x, w, normal(2, shape, dtype)


def _factors(keywords: Any, dtype: np.dtype, x: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _flipped(x, keywords["transpose_x"]), _flipped(widened(w.astype(dtype)), keywords["transpose_w"])


def _gradients(keywords: Any, x: np.ndarray, w: np.ndarray, dz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _flipped(dz @ w.T, keywords["transpose_x"]), _flipped(x.T @ dz, keywords["transpose_w"])


def linear(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def bounds(keywords: Any, w_dtype: np.dtype, x: Any, w: Any, bias: Any, dout: Any) -> dict[str, Bound]:
        x, w = _factors(keywords, dtype, x, w)
        out, slope = activate(keywords["activation"], x @ w + bias)
        dx, dw = _gradients(keywords, x, w, dout * slope)
        return {
            "out": product(out, dtype, dtype),
            "dx": product(dx, dtype, dtype),
            "dw": product(dw, w_dtype, dtype),
            "dbias": product((dout * slope).sum(0), FLOAT32, dtype),
        }

    for index, shape in enumerate([shapes.tidy, shapes.ragged_rows, shapes.ragged, shapes.tidy]):
        turn, w_dtype = index + turn_of(dtype), FLOAT32 if index == 1 else dtype
        description, keywords, x, w, dout = _layer(turn, shape, shapes, dtype, w_dtype)
        keywords["activation"], bias = (
            _SMOOTH[(index + 3 * turn_of(dtype)) % 5],
            normal(3, shape[1:], FLOAT32),
        )
        if index == 3:  # Loss scaling relies on these getting through, and no further.
            keywords["activation"], description = None, f"{description} with NaN, inf and overflow"
            x[1, 1], dout[0, 0], bias[2] = np.nan, np.inf, 2 * float(ml_dtypes.finfo(dtype).max)
        op = with_gradients(functools.partial(jaxops.linear, **keywords))
        yield Case(
            f"{keywords['activation']} {description}",
            op,
            (x, w, bias, dout),
            functools.partial(bounds, keywords, w_dtype),
        )


def linear_grad(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def accumulate(keywords: Any, dout: Any, x: Any, w: Any, z: Any, *sums: Any) -> jaxops.LinearGrads:
        return jaxops.linear_grad(
            dout, x, w, preactivation=z, accumulate=jaxops.LinearGrads(None, *sums), **keywords
        )

    def bounds(
        keywords: Any, dout: Any, x: Any, w: Any, z: Any, w_sum: Any, bias_sum: Any
    ) -> dict[str, Bound]:
        dz = dout * activate(keywords["activation"], z)[1]
        dx, dw = _gradients(keywords, *_factors(keywords, dtype, x, w), dz)
        return {
            "dx": product(dx, dtype, dtype),
            "dw": product(dw + w_sum, FLOAT32, dtype),
            "dbias": summed(np.vstack([dz, bias_sum]), bias_sum.shape, dtype),
        }

    for index, shape in enumerate([shapes[turn_of(dtype)], shapes[turn_of(dtype) + 1], (0, shapes.tidy[1])]):
        turn = 2 * turn_of(dtype) + index
        description, keywords, x, w, dout = _layer(turn, shape, shapes, dtype, dtype)
        keywords["activation"] = list(ACTIVATIONS)[turn % len(ACTIVATIONS)]
        sums = normal(4, w.shape, FLOAT32), normal(5, shape[1:], dtype)
        yield Case(
            f"{keywords['activation']} {description}",
            functools.partial(accumulate, keywords),
            (dout, x, w, normal(3, shape, dtype), *sums),
            functools.partial(bounds, keywords),
        )


def gated_mlp(dtype: np.dtype, shapes: Shapes) -> Iterator[Case]:
    def held(array: np.ndarray) -> np.ndarray:
        return widened(array.astype(dtype))

    def bounds(x: Any, w_gate: Any, w_up: Any, w_down: Any, dout: Any) -> dict[str, Bound]:
        (value, slope), up = activate("silu", held(x @ w_gate)), held(x @ w_up)
        hidden, dhidden = held(value * up), held(dout @ w_down.T)
        dgate, dup = held(dhidden * up * slope), held(dhidden * value)
        exact = {
            "out": hidden @ w_down,
            "dx": dgate @ w_gate.T + dup @ w_up.T,
            "dw_gate": x.T @ dgate,
            "dw_up": x.T @ dup,
            "dw_down": hidden.T @ dout,
        }
        return {name: product(result, dtype, dtype) for name, result in exact.items()}

    (m, h), k = shapes[turn_of(dtype)], shapes.depth
    weights = [
        normal(seed, shape, dtype, shape[0] ** -0.5) for seed, shape in enumerate([(k, h), (k, h), (h, k)])
    ]
    op = with_gradients(functools.partial(jaxops.gated_mlp, precision="highest"))
    yield Case(
        f"{(m, k)} through {h}", op, (normal(3, (m, k), dtype), *weights, normal(4, (m, k), dtype)), bounds
    )
