"""The stages of `ragged_dot`, and of a batch of layers that all have as many rows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxops.backends.shards import AxisLabels, Shapes, Shards, with_gradients
from jaxops.backends.stage import Arrays, Avals, Run, Stage
from jaxops.dispatch.sharding import varying_along, varying_axes
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.stages import LayerStage
from jaxops.ops.ragged import xla
from jaxops.ops.ragged.groups import as_matrices, for_shard

BATCH_AXES = dict.fromkeys(("x", "dx", "out", "dout"), 1)


def group_labels(layer: Layer, shapes: Shapes) -> AxisLabels:
    """Activations come first, so that it is the weights that move between devices."""
    rank = len(shapes["x" if "x" in shapes else "dout"])
    rows = "rows" if "starts" in shapes else "group", *range(rank - 2)
    w = ("group", "n", "k") if layer.transpose_w else ("group", "k", "n")
    arrays = with_gradients({"x": (*rows, "k"), "out": (*rows, "n")})
    return {**arrays, **with_gradients({"w": w}), "starts": (None,), "ends": (None,)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedStage(LayerStage):
    """x, w -> out, or dout, [x], [w] -> any of dx, dw. w has a matrix for each group."""

    family = __package__
    listed_as = "linear"
    starts_at_0: bool = True  # Whether the first group has the first rows.

    def matrix_sizes(self, operands: Avals) -> tuple[tuple[int, ...], int, int]:
        """The shape of the rows, K and N."""
        rows = operands["x" if "x" in operands else "dout"].shape[:-1]
        if "w" in operands:
            k, n = operands["w"].shape[1:][:: -1 if self.layer.transpose_w else 1]
            return rows, k, n
        return rows, operands["x"].shape[-1], operands["dout"].shape[-1]

    def sizes(self, operands: Avals) -> tuple[int, ...]:
        rows, k, n = self.matrix_sizes(operands)
        return math.prod(rows), k, n

    def batch_axis(self, name: str) -> int | None:
        return BATCH_AXES.get(name)

    def labels(self, shapes: Shapes) -> AxisLabels:
        return group_labels(self.layer, shapes)

    def reads(self, operand: str) -> bool:
        user = {"x": "dw", "w": "dx"}.get(operand)
        return user is None or user in self.results or "out" in self.results

    def as_product(self, operands: Avals) -> tuple[Sequence[Any], Any] | None:
        if "out" not in self.results:
            return None
        summed = (operands["x"].ndim - 1,), (1 + self.layer.transpose_w,)
        return (operands["x"], operands["w"]), (summed, ((0,), (0,)))

    def _on(self, platform: str | None, operands: Arrays) -> Arrays:
        return xla.of_batch(xla.Multiplier(self.layer, platform), operands, self.dtypes)

    def reference(self, operands: Arrays) -> Arrays:
        return self._on(None, operands)

    def xla(self, operands: Arrays) -> Arrays:
        return self._on("cpu", operands)

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        return self._on("cuda", operands)

    def xla_on_tpu(self, operands: Arrays) -> Arrays:
        return self._on("tpu", operands)

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        return self._on(platform, operands)


class BatchedForward(GroupedStage):
    """x is [groups, ..., K]."""

    name = "batched_forward"


class BatchedBackward(GroupedStage):
    name = "batched_backward"


class _RaggedStage(GroupedStage):
    """x is [rows, ..., K]. They also take the "starts" and "ends" of the groups, which lie side by side."""

    listed_as = "ragged_dot"
    needs_shards = True

    def as_product(self, operands: Avals) -> None:
        """Checkpoint policies don't take JAX's own for one."""
        return None

    def _on(self, platform: str | None, operands: Arrays) -> Arrays:
        (rows, k, n), axes = self.matrix_sizes(operands), varying_axes(*operands.values())
        w = len(operands["starts"]), *(k, n)[:: -1 if self.layer.transpose_w else 1]
        shapes = {"out": (*rows, n), "dx": (*rows, k), "dw": w}
        if 0 in (*rows, *w):
            return {name: varying_along(jnp.zeros(shapes[name], x), axes) for name, x in self.result_dtypes}
        operands = {name: varying_along(array, axes) for name, array in as_matrices(operands).items()}
        if platform == "tpu":  # JAX's takes a vmap only over all its operands.
            by_jax = functools.partial(xla.by_jax, self.layer, self.starts_at_0, dtypes=self.dtypes)
            found = sequential_vmap(lambda operands: by_jax(operands))(operands)
        else:
            found = xla.in_tiles(xla.Multiplier(self.layer, platform), operands, self.dtypes)
        return {name: array.reshape(shapes[name]) for name, array in found.items()}

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        operands = for_shard(operands, self.matrix_sizes(operands)[0][0], shards.axes)
        stage = dataclasses.replace(self, starts_at_0=self.starts_at_0 and "group" not in shards.axes)
        return Stage.on_shards(stage, run, operands, shards)


class RaggedForward(_RaggedStage):
    name = "ragged_dot_forward"


class RaggedBackward(_RaggedStage):
    name = "ragged_dot_backward"
