"""The stages of batch and group norms. Axes count from the end, so that `vmap` can add leading ones."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, Shards, with_gradients
from jaxops.backends.stage import Arrays, Run, Stage
from jaxops.backends.xla import rounded, widened
from jaxops.ops import activations
from jaxops.ops.norm.stages import PARAMETERS

# Float32 may not hold the mean, so it is `mean` plus `remainder`.
STATISTICS = ("mean", "remainder", "variance")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grouped:
    """x is [*examples, *rows, channels]. Each example has statistics for each group of channels."""

    groups: int
    row_rank: int
    epsilon: float
    activation: str | None = None
    across: tuple[Any, ...] = ()  # The mesh axes over which the rows are sharded.

    @property
    def rows(self) -> range:
        return range(-1 - self.row_rank, -1)

    def labels(self, shapes: Shapes) -> AxisLabels:
        axes = tuple(range(-len(shapes["x"]), -1))
        arrays = dict.fromkeys(("x", "residual", "out"), (*axes, None))
        statistics = dict.fromkeys(STATISTICS, (*axes[: len(axes) - self.row_rank], None))
        return with_gradients(arrays | statistics | {"scale": (None,), "bias": (None,)})

    def on_mesh(self, mesh_axes: Any) -> "Grouped":
        return dataclasses.replace(
            self, across=(*self.across, *(each for row in self.rows for each in mesh_axes.get(row, ())))
        )

    def mean(self, x: Array) -> Array:
        """For each group."""
        means = x.mean(tuple(self.rows))
        means = means.reshape(*means.shape[:-1], self.groups, x.shape[-1] // self.groups).mean(-1)
        return lax.pmean(means, self.across) if self.across else means

    def spread(self, statistic: Array, like: Array) -> Array:
        return jnp.expand_dims(statistic.repeat(like.shape[-1] // self.groups, -1), self.rows)

    def count(self, x: Array) -> Any:
        """Of the elements in a group."""
        return jnp.size(x, (*self.rows, -1)) // self.groups * lax.axis_size(self.across)


def _as_row(vector: Array, like: Array) -> Array:
    return jnp.expand_dims(vector, range(like.ndim - 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNormStage(Stage):
    family = __package__
    kind: str
    norm: Grouped

    @property
    def form(self) -> str:
        return self.norm.activation or ""

    def batch_axis(self, name: str) -> int | None:
        return None if name in PARAMETERS else 0

    def labels(self, shapes: Shapes) -> AxisLabels:
        return self.norm.labels(shapes)

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        return self.xla(operands) if platform == "cpu" else self.xla_on_accelerator(operands)

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        if not (norm := self.norm.on_mesh(shards.axes)).across:
            return super().on_shards(run, operands, shards)
        # The devices must talk between the two passes, so no kernel can run both.
        whole = dataclasses.replace(shards, summed={**shards.summed, **dict.fromkeys(STATISTICS, ())})
        return Stage.on_shards(
            dataclasses.replace(self, norm=norm), lambda stage, arrays: stage.xla(arrays), operands, whole
        )

    def _normalised(self, wide: Arrays, statistics: Arrays) -> tuple[Array, Array, Array]:
        """x less its mean, what that is multiplied by, and the pre-activation."""
        norm, x = self.norm, wide["x"]
        mean, remainder, variance = (norm.spread(statistics[name], x) for name in STATISTICS)
        centred, gain = x - mean - remainder, lax.rsqrt(variance + norm.epsilon)
        gain = gain * _as_row(wide["scale"], x) if "scale" in wide else gain
        z = centred * gain + _as_row(wide["bias"], x) if "bias" in wide else centred * gain
        return centred, gain, z + wide["residual"] if "residual" in wide else z


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNormForward(GroupNormStage):
    """x, [residual], [scale], [bias] -> any of out and the statistics"""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_forward"

    def reference(self, operands: Arrays) -> Arrays:
        norm, wide = self.norm, widened(self, operands)
        x, bits = wide["x"], jnp.finfo(wide["x"].dtype)
        # As in a layer norm, the rounding keeps XLA from using two versions of it.
        mean = lax.reduce_precision(lax.stop_gradient(norm.mean(x)), bits.nexp, bits.nmant - 1)
        shifted = x - norm.spread(mean, x)
        remainder = norm.mean(shifted)
        variance = norm.mean(jnp.square(shifted)) - jnp.square(remainder)
        statistics = {"mean": mean, "remainder": remainder, "variance": jnp.where(variance < 0, 0, variance)}
        *_, z = self._normalised(wide, statistics)
        return rounded(
            self, statistics | {"out": activations.activate(norm.activation, z) if norm.activation else z}
        )

    def reads(self, operand: str) -> bool:
        return operand == "x" or "out" in self.results


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNormBackward(GroupNormStage):
    """dout, [dmean], [dvariance], x, the statistics, and [out] or the forward's other operands -> gradients

    Only a ReLU takes its slope from `out`.
    """

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_backward"

    def reference(self, operands: Arrays) -> Arrays:
        norm, wide = self.norm, widened(self, operands)
        x, g = wide["x"], wide["dout"]
        centred, gain, z = self._normalised(wide, wide)
        if norm.activation:
            g = g * activations.slope(norm.activation, wide.get("out", z))
        sums, products = (each.sum(tuple(norm.rows), keepdims=True) for each in (g, g * centred))
        rstd, count = norm.spread(lax.rsqrt(wide["variance"] + norm.epsilon), x), norm.count(x)
        share = count / (x.shape[-1] // norm.groups * lax.axis_size(norm.across))  # The rows on this device.
        shared = wide.get("dmean", 0) / count - norm.mean(gain * sums) / share
        along = 2 * wide.get("dvariance", 0) / count - norm.mean(gain * rstd * (rstd * products)) / share
        dx = g * gain + centred * norm.spread(along, x) + norm.spread(shared, x)
        others = tuple(range(x.ndim - 1))
        return rounded(
            self,
            {"dx": dx, "dresidual": g, "dscale": (products * rstd).sum(others), "dbias": sums.sum(others)},
        )

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        # Otherwise XLA shares float32 steps with the forward and with the next layer, and stores them.
        return self.reference(lax.optimization_barrier(operands))
