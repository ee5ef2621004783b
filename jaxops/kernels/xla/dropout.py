"""Dropout in plain JAX."""

import jax.numpy as jnp

from jaxops.dtypes import working_dtype
from jaxops.kernels import mask
from jaxops.kernels.elementwise_stages import Dropout
from jaxops.kernels.stage import Arrays


def dropout(stage: Dropout, operands: Arrays) -> Arrays:
    x, rank = operands["x"], len(stage.mask_shape)
    keep = mask.keep_mask(
        stage.mask_shape, x.shape[-rank:], operands["key"], operands["threshold"], operands["origin"]
    )
    working = working_dtype(x.dtype)
    scaled = x.astype(working) * mask.per_example(operands["scale"].astype(working), rank)
    return {"out": jnp.where(keep, scaled, 0).astype(stage.dtypes["out"])}
