"""Fast mixed-precision training ops for JAX that round once."""

import importlib
from types import ModuleType

from jaxops import checkpoint_policies, optim
from jaxops.amp.autocast import autocast, full_precision
from jaxops.amp.loss_scale import DynamicLossScale, LossScale, NoOpLossScale, StaticLossScale
from jaxops.amp.trees import all_finite, cast_to_full, cast_to_half, select_tree
from jaxops.base.packed import QuantizedArray
from jaxops.base.settings import config
from jaxops.base.version import __version__ as __version__
from jaxops.diagnose import diagnose
from jaxops.explain import explain
from jaxops.ops.arithmetic import add, concatenate, divide, multiply, stochastic_round, subtract
from jaxops.ops.attention import dot_product_attention
from jaxops.ops.conv import conv_general_dilated
from jaxops.ops.cross_entropy import linear_cross_entropy
from jaxops.ops.dropout import dropout, dropout_mask
from jaxops.ops.gated import gated, gated_mlp, geglu, glu, swiglu
from jaxops.ops.group_norm import batch_norm, group_norm
from jaxops.ops.linear import LinearGrads, linear, linear_grad
from jaxops.ops.norm import layer_norm, rms_norm
from jaxops.ops.ragged import ragged_dot
from jaxops.policy import Policy, get_policy, half_dtype
from jaxops.recipe import Format, Recipe
from jaxops.weights import dequantize_weights, quantize_weights

__all__ = [
    "DynamicLossScale",
    "Format",
    "LinearGrads",
    "LossScale",
    "NoOpLossScale",
    "Policy",
    "QuantizedArray",
    "Recipe",
    "StaticLossScale",
    "add",
    "all_finite",
    "autocast",
    "batch_norm",
    "cast_to_full",
    "cast_to_half",
    "checkpoint_policies",
    "concatenate",
    "config",
    "conv_general_dilated",
    "dequantize_weights",
    "diagnose",
    "divide",
    "dot_product_attention",
    "dropout",
    "dropout_mask",
    "explain",
    "full_precision",
    "gated",
    "gated_mlp",
    "geglu",
    "get_policy",
    "glu",
    "group_norm",
    "half_dtype",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_grad",
    "multiply",
    "optim",
    "quantize_weights",
    "ragged_dot",
    "rms_norm",
    "select_tree",
    "stochastic_round",
    "subtract",
    "swiglu",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, since the frameworks are optional and slow to import.
    if name in ("eqx", "nnx", "testing"):
        return importlib.import_module(f"jaxops.{name}")
    raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
