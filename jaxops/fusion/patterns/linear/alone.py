"""One `dot_general` as a `linear`, for a matmul that isn't fused but has an operand in 8 bits or fewer."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.settings import Settings
from jaxops.dispatch import apply
from jaxops.dispatch.sharding import placed_like
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.linear.rule import Linear
from jaxops.recipe import Recipe


def matrix_order(
    shape: Sequence[int], summed: Sequence[int], transpose_w: bool
) -> tuple[list[int], tuple[int, int]]:
    """How a weight is transposed, and then reshaped, for `as_linear`."""
    features = [axis for axis in range(len(shape)) if axis not in summed]
    first, second = (sorted(summed), features) if not transpose_w else (features, sorted(summed))
    return [*first, *second], (
        math.prod(shape[axis] for axis in first),
        math.prod(shape[axis] for axis in second),
    )


def as_linear(
    settings: Settings,
    summed: Sequence[Sequence[int]],
    x: Array,
    matrix: Any,
    transpose_w: bool,
    side: int,
    out: Any,
    compute: np.dtype,
    recipe: Recipe | None = None,
    precision: Any = lax.Precision.DEFAULT,
) -> Array:
    """It has no batch axes. `side` is that of the weight, and `out` the result's type."""
    depth = [axis for _, axis in sorted(zip(summed[side], summed[1 - side], strict=True))]
    x = jnp.moveaxis(x, depth, range(-len(depth), 0))
    count = x.ndim - len(depth)
    rows, widths = x.shape[:count], out.shape[count:] if side else out.shape[: out.ndim - count]
    layer = make_layer(compute, precision, transpose_w=transpose_w, recipe=recipe)
    op = Linear(
        layer=dataclasses.replace(layer, may_round=out.dtype == compute and compute.itemsize == 2),
        out_dtype=out.dtype,
    )
    operands = {"x": x.reshape(*rows, math.prod(x.shape[count:])), "w": matrix}
    result = apply(settings, op, operands)["out"].reshape(*rows, *widths)
    return placed_like(result if side else jnp.moveaxis(result, range(count), range(-count, 0)), out)
