"""Gated activations, and the MLP built on them."""

from jaxops.ops.gated.functions import gated, geglu, glu, swiglu
from jaxops.ops.gated.mlp import gated_mlp

__all__ = ["gated", "gated_mlp", "geglu", "glu", "swiglu"]
