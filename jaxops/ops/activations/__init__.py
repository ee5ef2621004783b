"""The activations, which several op families share."""

from jaxops.ops.activations.formulas import ACTIVATIONS, activate, slope
from jaxops.ops.activations.saved import SAVE_THEIR_SLOPE, saved_slope, slope_from

__all__ = ["ACTIVATIONS", "SAVE_THEIR_SLOPE", "activate", "saved_slope", "slope", "slope_from"]
