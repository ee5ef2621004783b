"""The stages of the norms. They work over the last axis, so that `vmap` can add leading ones."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, with_gradients
from jaxops.backends.stage import Arrays, Stage
from jaxops.backends.xla import rounded, widened
from jaxops.dispatch import labels_except

# These have one value for each column, and the rest have the rows.
PARAMETERS = ("scale", "bias", "dscale", "dbias")


def norm_labels(shapes: Shapes) -> AxisLabels:
    rows = labels_except(-1, len(shapes["x"]))
    return with_gradients(
        dict.fromkeys(("x", "residual", "out", "sum"), rows)
        | dict.fromkeys(("mean", "rstd"), rows[:-1])
        | {"scale": (None,), "bias": (None,), "epsilon": ()}
    )


def _mean(x: Array) -> Array:
    return (jnp.sum if x.shape[-1] == 0 else jnp.mean)(x, -1, keepdims=True)


def _as_row(vector: Array, like: Array) -> Array:
    return jnp.expand_dims(vector, range(like.ndim - 1))


def _input(wide: Arrays) -> Array:
    return wide["x"] + wide["residual"] if "residual" in wide else wide["x"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormStage(Stage):
    """A layer norm `centres` its rows, in two steps, since float32 may not hold their mean.

    It takes away `mean`, which is exact for the values near that, and then the mean of what remains.
    """

    family = __package__
    centres: bool
    scale_offset: float

    @property
    def kind(self) -> str:
        return "layer_norm" if self.centres else "rms_norm"

    def batch_axis(self, name: str) -> int | None:
        return None if name in (*PARAMETERS, "epsilon") else 0

    def labels(self, shapes: Shapes) -> AxisLabels:
        return norm_labels(shapes)

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        return self.xla(operands) if platform == "cpu" else self.xla_on_accelerator(operands)

    def _scaled(self, x: Array, wide: Arrays) -> Array:
        return x * _as_row(wide["scale"] + self.scale_offset, x) if "scale" in wide else x


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormForward(NormStage):
    """x, [residual], [scale], [bias], [epsilon] -> any of out, sum, mean, rstd (1 over the deviation)"""

    epsilon: float

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_forward"

    def reference(self, operands: Arrays) -> Arrays:
        wide = widened(self, operands)
        x = _input(wide)
        results = {"sum": x}
        if self.centres:
            # The results don't depend on which value it has, if it has one. Without a rounding of its own,
            # XLA may fuse its last step into some of the differences and not into others.
            bits = jnp.finfo(x.dtype)
            mean = lax.reduce_precision(lax.stop_gradient(_mean(x)), bits.nexp, bits.nmant - 1)
            shifted = x - mean
            remainder = _mean(shifted)
            x, variance = shifted - remainder, _mean(jnp.square(shifted)) - jnp.square(remainder)
            variance, results["mean"] = jnp.where(variance < 0, 0, variance), mean.squeeze(-1)
        else:
            variance = _mean(jnp.square(x))
        rstd = lax.rsqrt(variance + wide.get("epsilon", self.epsilon))
        out = self._scaled(x * rstd, wide)
        results["out"] = out + _as_row(wide["bias"], out) if "bias" in wide else out
        return rounded(self, results | {"rstd": rstd.squeeze(-1)})

    def reads(self, operand: str) -> bool:
        return operand not in PARAMETERS or "out" in self.results


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormBackward(NormStage):
    """dout, [dsum], x, [residual], [scale], [mean], rstd -> any of dx, dresidual, dscale, dbias

    Only its reference gives depsilon.
    """

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_backward"

    def reference(self, operands: Arrays) -> Arrays:
        wide = widened(self, operands)
        x, dout, rstd = _input(wide), wide["dout"], jnp.expand_dims(wide["rstd"], -1)
        g, rows = self._scaled(dout, wide), tuple(range(x.ndim - 1))
        if self.centres:
            # No mean waits for another, so XLA can take all three in one pass.
            shifted = x - jnp.expand_dims(wide["mean"], -1)
            remainder, shared = _mean(shifted), _mean(g)
            x, g, along = shifted - remainder, g - shared, _mean(g * shifted) - remainder * shared
        else:
            along = _mean(g * x)
        normalised = x * rstd
        dx = (g - normalised * (along * rstd)) * rstd
        dx = dx + wide["dsum"] if "dsum" in wide else dx
        sums = {"dscale": (dout * normalised).sum(rows), "dbias": dout.sum(rows)}
        if "depsilon" in self.results:
            sums["depsilon"] = (along * rstd**3).sum() * (-0.5 * x.shape[-1])
        return rounded(self, {"dx": dx, "dresidual": dx, **sums})

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        # Otherwise XLA merges our first steps with the forward's, and stores their float32 results.
        saved = {name: operands[name] for name in ("mean", "rstd") if name in operands}
        return self.reference(operands | lax.optimization_barrier(saved))

    def reads(self, operand: str) -> bool:
        return operand not in ("scale", "dsum") or not {"dx", "dresidual"}.isdisjoint(self.results)
