"""Layers and optimizer steps for Flax NNX."""

from jaxops.ops import layers

layers.require("flax.nnx", extra="nnx")

from jaxops.nnx.dense import GatedMLP, Linear  # noqa: E402
from jaxops.nnx.dropout import Dropout  # noqa: E402
from jaxops.nnx.norms import LayerNorm, RMSNorm  # noqa: E402
from jaxops.nnx.optimizer import apply_gradients  # noqa: E402

__all__ = ["Dropout", "GatedMLP", "LayerNorm", "Linear", "RMSNorm", "apply_gradients"]
