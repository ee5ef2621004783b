"""Plain JAX. These kernels run anywhere, and define every stage's shapes, meaning and derivatives."""

from jaxops.kernels.linear_stages import LinearBackward, LinearForward
from jaxops.kernels.stage import Kernel
from jaxops.kernels.xla import linear

KERNELS = {
    LinearForward: (Kernel(linear.forward),),
    LinearBackward: (Kernel(linear.backward),),
}
