"""The activations, which several op families share."""

from jaxops.ops.activations.formulas import ACTIVATIONS, activate, slope

__all__ = ["ACTIVATIONS", "activate", "slope"]
