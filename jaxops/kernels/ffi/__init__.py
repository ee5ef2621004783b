"""The native CPU kernels in `ffi/`, as XLA custom calls."""

from jaxops.kernels.ffi import linear
from jaxops.kernels.ffi.library import why_unavailable
from jaxops.kernels.linear_stages import LinearBackward, LinearForward

__all__ = ["KERNELS", "why_unavailable"]

KERNELS = {LinearForward: linear.FORWARD, LinearBackward: linear.BACKWARD}
