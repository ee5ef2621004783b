"""The gated activations in plain JAX."""

import jax.numpy as jnp
from jax import Array

from jaxops.activations import activate, slope
from jaxops.kernels.elementwise_stages import GatedBackward, GatedForward, GluBackward, GluForward
from jaxops.kernels.stage import Arrays
from jaxops.kernels.xla.widen import rounded, widened


def _gradients(activation: str, dout: Array, gate: Array, up: Array | None = None) -> Arrays:
    gradients = {"dup": dout * activate(activation, gate)}
    if up is not None:
        gradients["dgate"] = dout * up * slope(activation, gate)
    return gradients


def gated_forward(stage: GatedForward, operands: Arrays) -> Arrays:
    wide = widened(stage, operands)
    return rounded(stage, {"out": activate(stage.activation, wide["gate"]) * wide["up"]})


def gated_backward(stage: GatedBackward, operands: Arrays) -> Arrays:
    return rounded(stage, _gradients(stage.activation, **widened(stage, operands)))


def glu_forward(stage: GluForward, operands: Arrays) -> Arrays:
    up, gate = jnp.split(widened(stage, operands)["x"], 2, stage.axis)
    return rounded(stage, {"out": activate(stage.activation, gate) * up})


def glu_backward(stage: GluBackward, operands: Arrays) -> Arrays:
    wide = widened(stage, operands)
    up, gate = jnp.split(wide["x"], 2, stage.axis)
    gradients = _gradients(stage.activation, wide["dout"], gate, up)
    halves = [gradients[name].astype(stage.dtypes["dx"]) for name in ("dup", "dgate")]
    return {"dx": jnp.concatenate(halves, stage.axis)}
