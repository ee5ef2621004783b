"""One `dot_general` as a `linear`, for a matmul that autocast quantises but doesn't fuse."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.settings import Settings
from jaxops.dispatch import apply
from jaxops.dispatch.sharding import placed_like
from jaxops.ir.jaxprs import Equation
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.linear.rule import Linear
from jaxops.recipe import Recipe


def as_linear(
    settings: Settings,
    product: Equation,
    operands: Sequence[Array],
    side: int,
    recipe: Recipe,
    compute: np.dtype,
    out_dtype: np.dtype,
) -> Array:
    """`side` is that of the weight. It has no batch axes."""
    summed = product.params["dimension_numbers"][0]
    x, w, depth = operands[1 - side], operands[side], summed[side]
    x = jnp.moveaxis(x, summed[1 - side], range(-len(depth), 0))
    rows, features = x.shape[: x.ndim - len(depth)], [axis for axis in range(w.ndim) if axis not in depth]
    transpose_w = 0 not in depth
    layer = make_layer(compute, lax.Precision.DEFAULT, transpose_w=transpose_w, recipe=recipe)
    op = Linear(layer=dataclasses.replace(layer, may_round=out_dtype.itemsize == 2), out_dtype=out_dtype)
    k, n = (math.prod(w.shape[axis] for axis in axes) for axes in (depth, features))
    matrix = (
        w.transpose(*features, *depth).reshape(n, k)
        if transpose_w
        else w.transpose(*depth, *features).reshape(k, n)
    )
    arrays = {"x": x.reshape(*rows, k), "w": matrix}
    out = apply(settings, op, arrays)["out"].reshape(*rows, *(w.shape[axis] for axis in features))
    if side == 0:
        out = jnp.moveaxis(out, range(len(rows)), range(-len(rows), 0))
    return placed_like(out, product.outvars[0].aval)
