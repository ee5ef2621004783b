"""The stages of `linear` for a layer with matmuls in 8 bits, and the choice between them and the others."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxops.backends.shards import AxisLabels, Shapes
from jaxops.backends.stage import Arrays, Run
from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch.sharding import is_on_auto_mesh
from jaxops.ops.linear.layer import Layer, row_axes
from jaxops.ops.linear.levels import Levels, multiplied, to_levels
from jaxops.ops.linear.stages import LinearBackward, LinearForward, LinearStage
from jaxops.recipe import kinds_of

SAVED_LEVELS = ("x_levels", "x_scales")
ResultDtypes = tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _EightBitStage(LinearStage):
    # Each device takes its scales from its own shard, which costs no message and no accuracy.
    needs_shards = True

    @property
    def products_in_8_bits(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def eight_bits(self) -> str:
        assert self.layer.recipe
        return " and ".join(kinds_of(self.layer.recipe, self.products_in_8_bits))


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedForward(_EightBitStage, LinearForward):
    name = "quantized_linear_forward"

    @property
    def products_in_8_bits(self) -> tuple[str, ...]:
        return ("forward",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeInput(_EightBitStage):
    """x -> x_levels, x_scales: the operand of dw, as the forward saves it."""

    name = "quantized_linear_input"

    @property
    def products_in_8_bits(self) -> tuple[str, ...]:
        return ("dw",)

    def reference(self, operands: Arrays) -> Arrays:
        layer, x, formats = self.layer, operands["x"], self.layer.formats("dw")
        assert formats
        levels = to_levels(formats[0], layer.compute_dtype, row_axes(layer, x.ndim), x)
        return dict(zip(SAVED_LEVELS, levels, strict=True))

    def batch_axis(self, name: str) -> int | None:
        return None

    def labels(self, shapes: Shapes) -> AxisLabels | None:  # type: ignore[override]
        return None

    def keeping(self, results: tuple[str, ...]) -> "QuantizeInput":
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedBackward(_EightBitStage, LinearBackward):
    """It may take x_levels and x_scales in place of x."""

    name = "quantized_linear_backward"

    @property
    def products_in_8_bits(self) -> tuple[str, ...]:
        return tuple(name for name in ("dx", "dw") if name in self.results and self.layer.formats(name))

    def _dw(self, dz: Array, operands: Arrays, is_accelerated: bool) -> Array:
        layer, formats = self.layer, self.layer.formats("dw")
        if "x" in operands or not formats:
            return super()._dw(dz, operands, is_accelerated and not formats)
        x = Levels(*(operands[name] for name in SAVED_LEVELS))
        gradient = to_levels(formats[1], layer.compute_dtype, tuple(range(dz.ndim - 1)), dz)
        return multiplied(gradient, x) if layer.transpose_w else multiplied(x, gradient)

    def keeping(self, results: tuple[str, ...]) -> LinearBackward:
        return backward_stage(self.layer, super().keeping(results).result_dtypes)

    def reads(self, operand: str) -> bool:
        return super().reads("x" if operand in SAVED_LEVELS else operand)

    def labels(self, shapes: Shapes) -> AxisLabels | None:  # type: ignore[override]
        return None if "x_levels" in shapes else super().labels(shapes)


def forward_stage(layer: Layer, dtypes: ResultDtypes) -> LinearForward:
    return (QuantizedForward if layer.formats("forward") else LinearForward)(
        layer=layer, result_dtypes=dtypes
    )


def backward_stage(layer: Layer, dtypes: ResultDtypes) -> LinearBackward:
    is_quantized = any(layer.formats(name) for name, _ in dtypes if name != "dbias")
    return (QuantizedBackward if is_quantized else LinearBackward)(layer=layer, result_dtypes=dtypes)


def saved_input(run: Run, layer: Layer, x: Array) -> Arrays:
    """What dw needs of x. On an Auto mesh, shards aren't known yet, and each will need its own scales."""
    formats = layer.formats("dw")
    if not formats or is_on_auto_mesh(x):
        return {"x": x}
    # Layers that share x then make equal calls, which XLA merges.
    plain = dataclasses.replace(layer, activation=None, transpose_w=False, may_round=False)
    dtypes = tuple(zip(SAVED_LEVELS, (np.dtype(formats[0].dtype), FLOAT32), strict=True))
    return run(QuantizeInput(layer=plain, result_dtypes=dtypes), {"x": x})
