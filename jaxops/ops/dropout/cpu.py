"""Dropout on the CPU."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.backends.native.call import call, why_not_dtypes, why_too_small
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.ops.dropout import mask
from jaxops.ops.dropout.stages import Drop

_SMALLEST_EXAMPLE = 64


def _dropout(stage: Drop, operands: Arrays) -> Arrays:
    x, key, origin, rank = operands["x"], operands["key"], operands["origin"], len(stage.mask_shape)
    shape = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:-1]), x.shape[-1]
    broadcast_columns = stage.mask_shape[-1] == 1
    row_numbers, _ = mask.positions(stage.mask_shape, x.shape[-rank:], origin)
    first_column = origin[..., -1] * np.uint32(not broadcast_columns)
    scale_bits = lax.bitcast_convert_type(operands["scale"], np.uint32)
    settings = jnp.stack([key[..., 0], key[..., 1], first_column, operands["threshold"], scale_bits], -1)
    inputs = {
        "x": x.reshape(shape),
        "settings": settings.reshape(shape[0], settings.shape[-1]),
        "row_numbers": jnp.broadcast_to(row_numbers, (*x.shape[:-1], 1)).reshape(shape[:2]),
    }
    results = {"out": (shape, stage.dtypes["out"])}
    return {
        "out": call("jaxops_dropout", inputs, results, broadcast_columns=broadcast_columns)["out"].reshape(
            x.shape
        )
    }


def _why_slower(stage: Drop, operands: Avals) -> str | None:
    shape = operands["x"].shape
    if why := why_too_small(math.prod(shape)):
        return why
    if (size := math.prod(shape[-len(stage.mask_shape) :])) < _SMALLEST_EXAMPLE:
        return f"examples of {size} elements, each with a key of its own, leave much of a vector empty"
    return None


KERNELS = {Drop: (Kernel(_dropout, why_not_dtypes, _why_slower),)}
