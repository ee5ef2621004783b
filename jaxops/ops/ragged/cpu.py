"""Groups of rows on the CPU: one custom call each way, whose threads share the tasks of all the groups."""

import math

import jax.numpy as jnp
import numpy as np

from jaxops.backends.native import cpu
from jaxops.backends.native.call import call
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops.linear.cpu import why_layer_is_unsupported, why_shape_is_slower
from jaxops.ops.ragged.groups import as_matrices
from jaxops.ops.ragged.stages import (
    BatchedBackward,
    BatchedForward,
    GroupedStage,
    RaggedBackward,
    RaggedForward,
)

# Multiply-adds in each matmul of a batch. Below these, XLA was faster on a Zen 5.
_LEAST_WORK, _LEAST_WORK_IN_FLOAT32 = 2**19, 2**23


def _grouped(stage: GroupedStage, operands: Arrays) -> Arrays:
    (rows, k, n), layer = stage.matrix_sizes(operands), stage.layer
    if "starts" not in operands:  # Each index of the first axis is a group.
        edges = jnp.arange(rows[0] + 1, dtype=np.int32)
        operands = operands | {"starts": edges[:-1], "ends": edges[1:]}
    m, operands = math.prod(rows), as_matrices(operands)
    w = len(operands["starts"]), *(k, n)[:: -1 if layer.transpose_w else 1]
    shapes = {"dx": (m, k), "out": (m, n), "dw": w}
    found = call(
        f"jaxops_grouped_{'forward' if 'out' in stage.results else 'backward'}",
        operands | {name: operands[name].astype(np.uint32) for name in ("starts", "ends")},
        {name: (shapes[name], dtype) for name, dtype in stage.result_dtypes},
        m=m,
        k=k,
        n=n,
        groups=w[0],
        transpose_w=layer.transpose_w,
        compute_dtype=layer.compute_dtype.name,
    )
    return {name: x if name == "dw" else x.reshape(*rows, x.shape[-1]) for name, x in found.items()}


def _why_batch_is_slower(stage: GroupedStage, operands: Avals) -> str | None:
    (count, *rows), k, n = stage.matrix_sizes(operands)
    if count > 1 and math.prod(rows) * k * n < (
        _LEAST_WORK_IN_FLOAT32 if stage.compute_dtype == FLOAT32 else _LEAST_WORK
    ):
        return "each matmul of the batch is too small to repay packing"
    if stage.compute_dtype == BFLOAT16 and cpu.xla_multiplies_bfloat16_faster():
        return "the matmuls go to XLA, which has this CPU's bfloat16 matrix instructions"
    return why_shape_is_slower(stage.compute_dtype, math.prod(rows), k, n)


KERNELS: dict[type[GroupedStage], tuple[Kernel, ...]] = {
    **dict.fromkeys(
        (RaggedForward, RaggedBackward), (Kernel(_grouped, why_layer_is_unsupported, unpacks_w=True),)
    ),
    **dict.fromkeys(
        (BatchedForward, BatchedBackward),
        (Kernel(_grouped, why_layer_is_unsupported, _why_batch_is_slower, unpacks_w=True),),
    ),
}
