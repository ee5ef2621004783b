"""Pickles name classes and functions by their modules. These modules have moved since a release."""

import importlib
import sys

_MOVED = {
    "amp.fusion": "fusion",
    "amp.fusion.scopes": "fusion.scopes",
    "ops.concatenate": "ops.arithmetic",
    "ops.gated_mlp": "ops.gated",
    "ops.glu": "ops.gated",
    "ops.linear_grad": "ops.linear",
    "ops.stochastic_round": "ops.arithmetic",
}

sys.modules.update({f"jaxops.{old}": importlib.import_module(f"jaxops.{new}") for old, new in _MOVED.items()})
