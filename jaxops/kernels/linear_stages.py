"""The stages of `linear`."""

import dataclasses
from typing import Any

import numpy as np
from jax import lax

from jaxops.kernels.stage import Avals, Stage


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """What a linear layer's forward and backward have in common."""

    activation: str | None
    transpose_x: bool
    transpose_w: bool
    compute_dtype: np.dtype
    precision: Any

    def in_dtype(self, dtype: np.dtype) -> "Layer":
        # Products of 16-bit values are exact in float32, so there is no precision to choose.
        precision = self.precision if dtype.itemsize > 2 else lax.Precision.DEFAULT
        return dataclasses.replace(self, compute_dtype=dtype, precision=precision)

    def batch_axis(self, name: str) -> int | None:
        if name in ("x", "dx"):
            return int(self.transpose_x)
        return 0 if name in ("out", "dout", "preactivation") else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LinearStage(Stage):
    layer: Layer

    @property
    def compute_dtype(self) -> np.dtype:
        return self.layer.compute_dtype

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearForward(_LinearStage):
    """x, w, [bias] -> out, [preactivation]"""

    name = "linear_forward"

    def keeping(self, results: tuple[str, ...]) -> Stage:
        return self if "preactivation" in results else super().keeping(results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearBackward(_LinearStage):
    """dout, [preactivation], [x], [w], [w_sum], [bias_sum] -> any of dx, dw, dbias"""

    name = "linear_backward"

    def reads(self, operand: str) -> bool:
        if operand == "preactivation":
            return self.layer.activation is not None
        user = {"x": "dw", "w": "dx", "w_sum": "dw", "bias_sum": "dbias"}.get(operand)
        return user is None or user in self.results


def matrix_sizes(layer: Layer, operands: Avals) -> tuple[tuple[int, ...], int, int]:
    """The shape of the rows, K and N, from whichever operands a stage has. Without x and w, K is 0."""
    rows: tuple[int, ...] = ()
    k = n = 0
    if "x" in operands:
        shape = operands["x"].shape
        rows, k = (shape[1:], shape[0]) if layer.transpose_x else (shape[:-1], shape[-1])
    if "w" in operands:
        k, n = operands["w"].shape[:: -1 if layer.transpose_w else 1]
    if "dout" in operands:
        rows, n = operands["dout"].shape[:-1], operands["dout"].shape[-1]
    return rows, k, n


def why_no_epilogue(stage: LinearForward | LinearBackward, operands: Avals) -> str | None:
    return None if stage.layer.activation or "dbias" in stage.results else "there is no epilogue to fuse"
