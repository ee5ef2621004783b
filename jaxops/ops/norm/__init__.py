"""RMS and layer normalisation, with a residual sum before them."""

from jaxops.ops.norm.functions import layer_norm, rms_norm

__all__ = ["layer_norm", "rms_norm"]
