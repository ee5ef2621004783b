"""The backward of `linear` on an NVIDIA GPU: our kernel for dz and dbias, then cuBLASLt for dx and dw."""

import functools
import math
from typing import Any

import numpy as np
from jax import lax

from jaxops.backends.native import cuda
from jaxops.backends.native.call import call, why_not_dtypes
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.linear.layer import matrix_sizes
from jaxops.ops.linear.matrices import call_on_matrices
from jaxops.ops.linear.stages import LinearBackward, why_no_epilogue

TARGET = "jaxops_cuda_linear_backward"
_WORKSPACE_BYTES = 32 * 2**20  # What NVIDIA recommends for Hopper and later.
_LONGEST_SIDE = 2**31 - 1
# Not measured: under this size a kernel lasts about as long as its launch, which XLA's CUDA graphs save.
_SMALLEST_OUTPUT = 2**20
_ALIGNMENT = 16  # Of rows, for our vector accesses and for cuBLASLt's fastest kernels.

_Preset = lax.DotAlgorithmPreset
_ALGORITHM_ALLOWS_TF32 = {_Preset.DEFAULT: True, _Preset.TF32_TF32_F32: True, _Preset.F32_F32_F32: False}


def _allows_tf32(precision: Any) -> bool | None:
    """As in `jnp.matmul` on a GPU. None for an algorithm that cuBLASLt doesn't have."""
    if isinstance(precision, lax.DotAlgorithm | _Preset):
        return _ALGORITHM_ALLOWS_TF32.get(precision)  # type: ignore[arg-type, unused-ignore]
    return lax.Precision.HIGHEST not in (precision if isinstance(precision, tuple) else (precision,))


def _written_dtypes(stage: LinearBackward, operands: Avals) -> dict[str, np.dtype]:
    """cuBLASLt writes its operands' dtype or float32, and adds only an array of the dtype that it writes."""
    dtypes = stage.dtypes
    for name, like in (("dx", ()), ("dw", ("w_sum",))):
        if name in dtypes:
            wanted = {dtypes[name], *(operands[other].dtype for other in like if other in operands)}
            dtypes[name] = stage.compute_dtype if wanted == {stage.compute_dtype} else FLOAT32
    return dtypes


def _call_with_workspace(
    target: str, operands: Arrays, results: Any, aliases: Any, **attributes: Any
) -> Arrays:
    workspace = {"workspace": ((_WORKSPACE_BYTES // FLOAT32.itemsize,), FLOAT32)}
    values = call(target, operands, results | workspace, aliases, cuda.target, **attributes)
    return {name: values[name] for name in results}


def _backward(stage: LinearBackward, operands: Arrays) -> Arrays:
    layer, compute, dtypes = stage.layer, stage.compute_dtype, _written_dtypes(stage, operands)
    if stage.results != ("dbias",) and (layer.activation or operands["dout"].dtype != compute):
        dtypes["dz"] = compute
    # XLA shares the casts of x and w with the forward's.
    casts = {"x": compute, "w": compute, "w_sum": dtypes.get("dw")}
    inputs = {
        name: operand.astype(casts.get(name, operand.dtype))
        for name, operand in operands.items()
        if stage.reads(name)
    }
    invoke = functools.partial(_call_with_workspace, tf32=_allows_tf32(layer.precision))
    results = call_on_matrices(TARGET, layer, matrix_sizes(layer, operands), inputs, dtypes, invoke)
    return {name: results[name].astype(dtype) for name, dtype in stage.result_dtypes}


def _why_unsupported(stage: LinearBackward, operands: Avals) -> str | None:
    if _allows_tf32(stage.layer.precision) is None:
        return f"the CUDA call multiplies in float32 or TF32, not with precision={stage.layer.precision}"
    rows, k, n = matrix_sizes(stage.layer, operands)
    if stage.results != ("dbias",) and (side := max(math.prod(rows), k, n)) > _LONGEST_SIDE:
        return f"cuBLASLt takes matrices with sides under 2**31; got {side}"
    return why_not_dtypes(stage, operands, "CUDA")


def _why_slower(stage: LinearBackward, operands: Avals) -> str | None:
    if why := why_no_epilogue(stage, operands):
        return why
    if math.prod(operands["dout"].shape) < _SMALLEST_OUTPUT:
        return f"under {_SMALLEST_OUTPUT} elements, launches take longer than the epilogue"
    _, k, n = matrix_sizes(stage.layer, operands)
    if odd := [size for size in (n, k) if size * stage.compute_dtype.itemsize % _ALIGNMENT]:
        return f"rows of {odd[0]} aren't a multiple of {_ALIGNMENT} bytes, and only XLA pads them"
    return None


KERNELS = {LinearBackward: (Kernel(_backward, _why_unsupported, _why_slower),)}
