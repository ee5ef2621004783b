"""A linear layer's static arguments, and the axes of its arrays."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxops.backends.stage import Avals
from jaxops.base.dtypes import FLOAT16
from jaxops.ops.activations import SAVE_THEIR_SLOPE
from jaxops.recipe import Formats, Recipe

# What the backward of an activation can start from. Each has the output's shape.
SAVED = ("preactivation", "slope")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """What a linear layer's forward and backward have in common."""

    activation: str | None
    transpose_x: bool
    transpose_w: bool
    compute_dtype: np.dtype
    precision: Any
    # Whether it replaces a matmul that autocast would round. Then it may too, to move fewer bytes.
    may_round: bool = False
    recipe: Recipe | None = None

    def formats(self, product: str) -> Formats | None:
        """Of the operands of "forward", "dx" or "dw", if they are in 8 bits."""
        return getattr(self.recipe, product) if self.recipe else None

    def with_recipe(self, recipe: Recipe) -> "Layer":
        """Its own comes first."""
        return self if self.recipe else dataclasses.replace(self, recipe=recipe)

    def in_dtype(self, dtype: np.dtype) -> "Layer":
        # Products of 16-bit values are exact in float32, so there is no precision to choose.
        precision = self.precision if dtype.itemsize > 2 else lax.Precision.DEFAULT
        return dataclasses.replace(self, compute_dtype=dtype, precision=precision)

    @property
    def asks_for_precision(self) -> bool:
        if isinstance(self.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return True
        return isinstance(self.precision, tuple) and lax.Precision.HIGHEST in self.precision

    def source_of_slope(self, out_dtype: np.dtype, has_preactivation: bool = False) -> str:
        """The result that the backward of its activation starts from."""
        # ReLU's output has the pre-activation's sign, unless float16 loses small values of a wider range.
        if self.activation == "relu" and (out_dtype != FLOAT16 or self.compute_dtype == FLOAT16):
            return "out"
        return "slope" if self.activation in SAVE_THEIR_SLOPE and not has_preactivation else "preactivation"

    def batch_axis(self, name: str) -> int | None:
        if name in ("x", "dx"):
            return int(self.transpose_x)
        return 0 if name in ("out", "dout", *SAVED) else None


def matrix_sizes(layer: Layer, operands: Avals) -> tuple[tuple[int, ...], int, int]:
    """The shape of the rows, K and N, from whichever operands a stage has. Without x and w, K is 0."""
    rows: tuple[int, ...] = ()
    k = n = 0
    if "x" in operands:
        shape = operands["x"].shape
        rows, k = (shape[1:], shape[0]) if layer.transpose_x else (shape[:-1], shape[-1])
    if "x_levels" in operands:
        k = operands["x_levels"].shape[0]
    if "w" in operands:
        k, n = operands["w"].shape[:: -1 if layer.transpose_w else 1]
    if "dout" in operands:
        rows, n = operands["dout"].shape[:-1], operands["dout"].shape[-1]
    return rows, k, n


def row_axes(layer: Layer, x_rank: int) -> tuple[int, ...]:
    return tuple(axis + layer.transpose_x for axis in range(x_rank - 1))


def forward_as_product(layer: Layer, operands: Avals) -> tuple[Sequence[Any], Any]:
    """As `Stage.as_product` gives it."""
    summed = (0 if layer.transpose_x else operands["x"].ndim - 1,), (int(layer.transpose_w),)
    return (operands["x"], operands["w"]), (summed, ((), ()))


def layer_labels(layer: Layer, x_rank: int) -> dict[str, tuple[Hashable, ...]]:
    """Activations come first, so that it is the weights that move between devices."""
    rows = tuple(range(x_rank - 1))
    labels: dict[str, tuple[Hashable, ...]] = {
        "x": ("k", *rows) if layer.transpose_x else (*rows, "k"),
        **dict.fromkeys(("out", "dout", *SAVED), (*rows, "n")),
        "w": ("n", "k") if layer.transpose_w else ("k", "n"),
        "bias": ("n",),
    }
    twins = {"dx": "x", "dw": "w", "w_sum": "w", "dbias": "bias", "bias_sum": "bias"}
    return labels | {name: labels[twin] for name, twin in twins.items()}
