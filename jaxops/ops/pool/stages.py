"""The stages of a max pool. Axes count from the end, so that `vmap` can add leading ones."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, with_gradients
from jaxops.backends.stage import Arrays, Stage


class PoolAxis(NamedTuple):
    taps: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1


def pool_labels(axes: tuple[PoolAxis, ...], rank: int) -> AxisLabels:
    whole = [place for place, axis in enumerate(axes, rank - len(axes)) if axis != PoolAxis()]
    return with_gradients(dict.fromkeys(("x", "out"), tuple(None if i in whole else i for i in range(rank))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolStage(Stage):
    axes: tuple[PoolAxis, ...]

    def labels(self, shapes: Shapes) -> AxisLabels:
        return pool_labels(self.axes, len(shapes["x"]))

    def _pooled(self, x: Array) -> Array:
        taps, strides, padding, dilations = zip(
            *[PoolAxis()] * (x.ndim - len(self.axes)), *self.axes, strict=True
        )
        return lax.reduce_window(
            x, np.array(-np.inf, x.dtype), lax.max, taps, strides, padding, None, dilations
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolForward(PoolStage):
    """x -> out"""

    name = "max_pool_forward"
    left_to_xla = ("ffi", "cuda", "pallas_gpu", "pallas_tpu", "cudnn", "splash")

    def reference(self, operands: Arrays) -> Arrays:
        return {"out": self._pooled(operands["x"]).astype(self.dtypes["out"])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolBackward(PoolStage):
    """x, dout -> dx"""

    name = "max_pool_backward"
    family = __package__
    left_to_xla = PoolForward.left_to_xla[1:]

    def reference(self, operands: Arrays) -> Arrays:
        x = lax.stop_gradient(operands["x"])
        return {
            "dx": jax.vjp(self._pooled, x)[1](operands["dout"].astype(x.dtype))[0].astype(self.dtypes["dx"])
        }
