"""The three products of a batch of layers, or of groups of rows, in plain JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16, working_dtype
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.xla import rounded_to
from jaxops.ops.ragged.tiles import RowTiles

_BATCH = (0,), (0,)


@dataclasses.dataclass(frozen=True)
class Multiplier:
    layer: Layer
    platform: str | None  # None is for the reference, whose derivatives are not rounded.

    def operand(self, array: Array) -> Array:
        dtype = self.layer.compute_dtype
        return array.astype(dtype) if self.platform else rounded_to(array, dtype)

    def multiply(
        self, a: Array, b: Array, axes: tuple[Sequence[int], Sequence[int]], dtype: np.dtype
    ) -> Array:
        """Along their first axes too. An accelerator sums in float32 whatever it stores."""
        layer, numbers = self.layer, (axes, _BATCH)
        working = working_dtype(layer.compute_dtype)
        if self.platform == "cpu" and layer.compute_dtype == BFLOAT16:
            return compat.cpu_dot_to_float32(a, b, numbers, None)
        is_widened = not self.platform and layer.compute_dtype != working
        is_stored = self.platform not in (None, "cpu") and dtype == layer.compute_dtype
        precision = lax.Precision.HIGHEST if is_widened else layer.precision
        return lax.dot_general(a, b, numbers, precision, dtype if is_stored else working)


def _batched(multiplier: Multiplier, operands: Arrays, dtypes: Mapping[str, Any]) -> Arrays:
    """x is [batch, ..., k]. The operands are rounded already, and the results perhaps not yet."""
    is_transposed, found = (layer := multiplier.layer).transpose_w, {}
    for name, rows, summed in (("out", "x", 1 + is_transposed), ("dx", "dout", 2 - is_transposed)):
        if name in dtypes:
            axes = (operands[rows].ndim - 1,), (summed,)
            dtype = layer.compute_dtype if name == "out" and layer.may_round else dtypes[name]
            found[name] = multiplier.multiply(operands[rows], operands["w"], axes, dtype)
    if "dw" in dtypes:
        first, second = (operands["x"], operands["dout"])[:: -1 if is_transposed else 1]
        found["dw"] = multiplier.multiply(first, second, (tuple(range(1, first.ndim - 1)),) * 2, dtypes["dw"])
    return found


def _rounded(multiplier: Multiplier, operands: Arrays) -> Arrays:
    return {name: multiplier.operand(operands[name]) for name in ("x", "w", "dout") if name in operands}


def of_batch(multiplier: Multiplier, operands: Arrays, dtypes: Mapping[str, Any]) -> Arrays:
    found = _batched(multiplier, _rounded(multiplier, operands), dtypes)
    return {name: found[name].astype(dtype) for name, dtype in dtypes.items()}


def in_tiles(multiplier: Multiplier, operands: Arrays, dtypes: Mapping[str, Any]) -> Arrays:
    if multiplier.platform and "dout" in operands:  # Or XLA would keep the forward's copies of the weights.
        operands = lax.optimization_barrier(operands)
    rows, count = operands["x" if "x" in operands else "dout"].shape[0], len(operands["starts"])
    tiles = RowTiles.of(operands["starts"], operands["ends"], rows)
    padded = {
        name: tiles.for_each_tile(array) if name == "w" else tiles.tiled(array)
        for name, array in _rounded(multiplier, operands).items()
    }
    found = _batched(
        multiplier, padded, {name: working_dtype(x) if name == "dw" else x for name, x in dtypes.items()}
    )
    return {
        name: tiles.for_each_group(found[name], count).astype(dtype)
        if name == "dw"
        else tiles.untiled(found[name].astype(dtype))
        for name, dtype in dtypes.items()
    }


def by_jax(layer: Layer, starts_at_0: bool, operands: Arrays, dtypes: Mapping[str, Any]) -> Arrays:
    """With JAX's own primitive, which a TPU runs at the cost of the rows."""
    starts, ends = operands["starts"], operands["ends"]
    arrays = _rounded(Multiplier(layer, "tpu"), operands)
    if not starts_at_0:
        arrays = {name: x if name == "w" else jnp.roll(x, -starts[0], 0) for name, x in arrays.items()}

    def product(a: str, b: str, axes: tuple[int, int], group: list[int], dtype: np.dtype) -> Array:
        numbers = lax.RaggedDotDimensionNumbers((([axes[0]], [axes[1]]), ([], [])), [0], group)
        result = dtype if dtype == layer.compute_dtype else working_dtype(layer.compute_dtype)
        return lax.ragged_dot_general(
            arrays[a], arrays[b], ends - starts, numbers, layer.precision, result
        ).astype(dtype)

    found = {}
    for name, rows, summed in (("out", "x", 1 + layer.transpose_w), ("dx", "dout", 2 - layer.transpose_w)):
        if name in dtypes:
            result = product(rows, "w", (1, summed), [0], dtypes[name])
            is_in_group = lax.broadcasted_iota(np.int32, result.shape, 0) < ends[-1] - starts[0]
            result = jnp.where(is_in_group, result, 0)
            found[name] = result if starts_at_0 else jnp.roll(result, starts[0], 0)
    if "dw" in dtypes:
        first, second = ("x", "dout")[:: -1 if layer.transpose_w else 1]
        found["dw"] = product(first, second, (0, 0), [], dtypes["dw"])
    return found
