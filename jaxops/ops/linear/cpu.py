"""`linear` on the CPU: one custom call each way, or our epilogues around XLA's products."""

from typing import Any

import numpy as np
from jax import lax

from jaxops.backends.native import cpu
from jaxops.backends.native.call import why_not_dtypes
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops.linear import cpu_levels, xla
from jaxops.ops.linear.layer import Layer, matrix_sizes
from jaxops.ops.linear.matrices import backward_epilogue, call_on_matrices
from jaxops.ops.linear.stages import LayerStage, LinearBackward, LinearForward, why_no_epilogue

# On a CPU every lax.Precision means float32 arithmetic, as do these.
_FLOAT32_ALGORITHMS = (lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.F32_F32_F32)


def _fused(stage: LinearForward | LinearBackward, operands: Arrays) -> Arrays:
    sizes = matrix_sizes(stage.layer, operands)
    return call_on_matrices(f"jaxops_{stage.name}", stage.layer, sizes, operands, stage.dtypes)


def _forward_around_xla(stage: LinearForward, operands: Arrays) -> Arrays:
    layer = stage.layer
    inputs = {"product": xla.forward_product(layer, operands["x"], operands["w"])}
    if "bias" in operands:
        inputs["bias"] = operands["bias"]
    sizes = matrix_sizes(layer, operands)
    return call_on_matrices("jaxops_linear_forward_epilogue", layer, sizes, inputs, stage.dtypes)


def _backward_around_xla(stage: LinearBackward, operands: Arrays) -> Arrays:
    dz, results = backward_epilogue(stage, operands)
    return results | stage.products(dz, operands)


def why_not_precision(layer: Layer) -> str | None:
    precision = layer.precision
    if (
        isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and precision not in _FLOAT32_ALGORITHMS
    ):
        return f"the CPU kernels multiply in float32, not with precision={precision}"
    return None


def why_layer_is_unsupported(stage: LayerStage, operands: Avals) -> str | None:
    return why_not_precision(stage.layer) or why_not_dtypes(stage, operands)


def why_shape_is_slower(dtype: np.dtype, m: int, k: int, n: int) -> str | None:
    """The limits are where `python -m bench --sweep` shows XLA catching up."""
    is_float32 = dtype == FLOAT32
    if max(m * k, m * n, k * n) < 16384:
        return None  # One call costs less than XLA's several, whatever the shape.
    # A deep product repays a narrow result's partly empty vectors, if it saves XLA's conversions too.
    narrowest = 64 if is_float32 else 8 if k >= 64 else 32
    if n < narrowest:
        return f"N is under {narrowest}, which leaves most of each vector empty"
    if is_float32 and m < 8:
        return "fewer than 8 float32 rows don't repay packing the weights"
    return None


def _why_fused_is_slower(stage: LinearForward | LinearBackward, operands: Avals) -> str | None:
    if why := why_shape_is_slower(stage.compute_dtype, *stage.sizes(operands)):
        return why
    if stage.layer.compute_dtype == BFLOAT16 and cpu.xla_multiplies_bfloat16_faster():
        return "the matmuls go to XLA, which has this CPU's bfloat16 matrix instructions"
    return None


def _why_epilogue_is_slower(stage: LinearForward | LinearBackward, operands: Avals) -> str | None:
    return why_shape_is_slower(stage.compute_dtype, *stage.sizes(operands)) or why_no_epilogue(
        stage, operands
    )


_FUSED = Kernel(_fused, why_layer_is_unsupported, _why_fused_is_slower, unpacks_w=True)
KERNELS: dict[Any, tuple[Kernel, ...]] = {
    **cpu_levels.KERNELS,
    LinearForward: (_FUSED, Kernel(_forward_around_xla, why_layer_is_unsupported, _why_epilogue_is_slower)),
    LinearBackward: (_FUSED, Kernel(_backward_around_xla, why_layer_is_unsupported, _why_epilogue_is_slower)),
}
