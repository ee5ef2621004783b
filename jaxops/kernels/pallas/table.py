"""The kernels of a Pallas back end, by stage."""

from collections.abc import Callable

from jaxops.kernels import elementwise_stages as stages
from jaxops.kernels.linear_stages import LinearBackward, LinearForward, why_no_epilogue
from jaxops.kernels.pallas import arithmetic, dropout, gated, linear
from jaxops.kernels.pallas.backend import Backend, in_32_bits
from jaxops.kernels.stage import Arrays, Avals, Kernel, Reason, Stage


def kernels(
    backend: Backend, multiply: Callable[[LinearForward, Arrays], Arrays], why_not_multiply: Reason
) -> dict[type[Stage], tuple[Kernel, ...]]:
    def why_unsupported(stage: LinearForward, operands: Avals) -> str | None:
        if 0 in linear.sizes(stage.layer, operands):
            return "there is nothing to multiply"
        return backend.why_unsupported(stage, operands) or why_not_multiply(stage, operands)

    product = Kernel(in_32_bits(multiply), why_unsupported, linear.why_forward_is_slower)
    return {
        LinearForward: (product, backend.kernel(linear.forward, linear.why_forward_is_slower)),
        LinearBackward: (backend.kernel(linear.backward, why_no_epilogue),),
        stages.GatedForward: (backend.kernel(gated.gated),),
        stages.GatedBackward: (backend.kernel(gated.gated),),
        stages.GluForward: (backend.kernel(gated.glu),),
        stages.GluBackward: (backend.kernel(gated.glu),),
        stages.ArithmeticBackward: (backend.kernel(arithmetic.backward, stages.why_nothing_to_fuse),),
        stages.Dropout: (backend.kernel(dropout.dropout),),
    }
