"""Plain JAX. These kernels run anywhere, and define every stage's shapes, meaning and derivatives."""

from jaxops.kernels import elementwise_stages as stages
from jaxops.kernels.linear_stages import LinearBackward, LinearForward
from jaxops.kernels.stage import Kernel
from jaxops.kernels.xla import arithmetic, dropout, gated, linear

KERNELS = {
    LinearForward: (Kernel(linear.forward),),
    LinearBackward: (Kernel(linear.backward),),
    stages.GatedForward: (Kernel(gated.gated_forward),),
    stages.GatedBackward: (Kernel(gated.gated_backward),),
    stages.GluForward: (Kernel(gated.glu_forward),),
    stages.GluBackward: (Kernel(gated.glu_backward),),
    stages.ArithmeticForward: (Kernel(arithmetic.forward),),
    stages.ArithmeticBackward: (Kernel(arithmetic.backward),),
    stages.Dropout: (Kernel(dropout.dropout),),
}
