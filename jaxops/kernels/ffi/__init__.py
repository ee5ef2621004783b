"""The native CPU kernels in `ffi/`, as XLA custom calls."""

from jaxops.kernels import elementwise_stages as stages
from jaxops.kernels.ffi import arithmetic, dropout, gated, linear
from jaxops.kernels.ffi.library import why_unavailable
from jaxops.kernels.linear_stages import LinearBackward, LinearForward

__all__ = ["KERNELS", "why_unavailable"]

KERNELS = {
    LinearForward: linear.FORWARD,
    LinearBackward: linear.BACKWARD,
    stages.GatedForward: (gated.GATED,),
    stages.GatedBackward: (gated.GATED,),
    stages.GluForward: (gated.GLU,),
    stages.GluBackward: (gated.GLU,),
    stages.ArithmeticBackward: (arithmetic.BACKWARD,),
    stages.Dropout: (dropout.DROPOUT,),
}
