"""The one stage of dropout."""

import dataclasses

import jax.numpy as jnp

from jaxops.backends.stage import Arrays, Stage
from jaxops.base.dtypes import working_dtype
from jaxops.ops.dropout import mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drop(Stage):
    """x, key, threshold, scale, origin -> out. Its backward is itself.

    x is [*examples, *block], where the block is all or a shard of the array that the mask is defined on. Each
    example has two key words, a threshold, a scale, and the position of its block's first element.
    """

    name = "dropout"
    family = __package__
    # The shape of the whole mask, with 1 along the axes that share it.
    mask_shape: tuple[int, ...]

    def reference(self, operands: Arrays) -> Arrays:
        x, rank = operands["x"], len(self.mask_shape)
        keep = mask.keep_mask(
            self.mask_shape, x.shape[-rank:], operands["key"], operands["threshold"], operands["origin"]
        )
        working = working_dtype(x.dtype)
        scaled = x.astype(working) * mask.per_example(operands["scale"].astype(working), rank)
        return {"out": jnp.where(keep, scaled, 0).astype(self.dtypes["out"])}
