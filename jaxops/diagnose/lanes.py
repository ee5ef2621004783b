"""A value has one array for each *lane*.

There is one lane, or else two: the first then rounds nothing, and makes every decision for both, such as
which side of a ReLU an element is on. That tells a coarse rounding from a near tie that went the other way.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.diagnose.steps import Bind, widened

Lanes = tuple[Any, ...]
# Those of their operands that only decide, although the results are floats.
DECIDING_OPERANDS = {"sign": 0, "floor": 0, "ceil": 0, "round": 0, "select_and_scatter_add": 1}


def _cast(array: Any, dtype: Any) -> Any:
    return array if dtype is None or array.dtype == dtype else lax.convert_element_type(array, dtype)


def wide(values: Any) -> Any:
    return jax.tree.map(lambda array: _cast(array, widened(array.dtype)), values)


def is_continuous(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def bind(op: Bind, inputs: Sequence[Lanes], lanes: int) -> list[Lanes]:
    deciding, params = DECIDING_OPERANDS.get(op.primitive.name), op.primitive.get_bind_params(dict(op.params))

    def on(lane: int) -> Sequence[Any]:
        arrays = (value[lane * (place != deciding)] for place, value in enumerate(inputs))
        with op.context.manager:
            results = op.primitive.bind(*map(_cast, arrays, op.dtypes), **params)
            results = results if op.primitive.multiple_results else [results]
            return wide(results) if op.widens else results

    results = zip(*map(on, range(lanes)), strict=True)
    return [each if is_continuous(getattr(each[0], "dtype", None)) else each[:1] * lanes for each in results]
