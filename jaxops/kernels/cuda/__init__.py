"""The linear backward in `ffi/cuda/`, as an XLA custom call on NVIDIA GPUs."""

from jaxops.kernels.cuda import linear
from jaxops.kernels.cuda.library import is_built, why_unavailable
from jaxops.kernels.linear_stages import LinearBackward

__all__ = ["KERNELS", "is_built", "why_unavailable"]

KERNELS = {LinearBackward: (linear.BACKWARD,)}
