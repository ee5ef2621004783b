"""The one stage of dropout."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.backends.shards import AxisLabels, Shapes, Shards
from jaxops.backends.stage import Arrays, Run, Shape, Stage
from jaxops.base.dtypes import working_dtype
from jaxops.ops.dropout import mask


def drop_labels(mask_shape: Shape, shapes: Shapes) -> AxisLabels:
    axes = tuple(range(-len(shapes["x"]), 0))
    examples = axes[: -len(mask_shape)]
    vectors = dict.fromkeys(("key", "origin"), (*examples, None))
    return {"x": axes, "out": axes, "threshold": examples, "scale": examples, **vectors}


def with_shard_origin(mask_shape: Shape, operands: Arrays, mesh_axes: Mapping[Hashable, Any]) -> Arrays:
    origin, shape = operands["origin"], operands["x"].shape
    for axis in range(-len(mask_shape), 0):
        if axis in mesh_axes:
            index = lax.axis_index(mesh_axes[axis]).astype(np.uint32)
            origin = origin.at[..., axis].add(index * np.uint32(shape[axis]))
    return operands | {"origin": origin}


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

    def labels(self, shapes: Shapes) -> AxisLabels:
        return drop_labels(self.mask_shape, shapes)

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        return run(self, with_shard_origin(self.mask_shape, operands, shards.axes))
