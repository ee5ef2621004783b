"""Mixed-precision training for any Optax optimizer."""

from jaxops.optim.state import MixedPrecisionState, unless_skipped
from jaxops.optim.step import apply_gradients
from jaxops.optim.wrapper import mixed_precision

__all__ = ["MixedPrecisionState", "apply_gradients", "mixed_precision", "unless_skipped"]
