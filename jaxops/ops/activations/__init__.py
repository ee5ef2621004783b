"""The activations, which several op families share."""

from jaxops.ops.activations.formulas import (
    ACTIVATIONS,
    SAVE_THEIR_SLOPE,
    activate,
    saved_slope,
    slope,
    slope_from,
)

__all__ = ["ACTIVATIONS", "SAVE_THEIR_SLOPE", "activate", "saved_slope", "slope", "slope_from"]
