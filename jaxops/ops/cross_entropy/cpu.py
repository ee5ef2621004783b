"""`linear_cross_entropy` on the CPU: one custom call for all its products."""

import math

import numpy as np

from jaxops.backends.native import cpu
from jaxops.backends.native.call import call, why_not_dtypes
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops.cross_entropy.formulas import GRADIENTS, PARAMETERS
from jaxops.ops.cross_entropy.stages import CrossEntropyBackward, CrossEntropyForward, CrossEntropyStage
from jaxops.ops.linear.cpu import why_not_precision

# The twins of kMaxChunkRows and kMaxBlockWidth in ffi/cpu/cross_entropy/cross_entropy.h.
_MOST_ROWS, _BLOCK_WIDTH = 512, 512
_UINT32 = np.dtype(np.uint32)


def _chunk_rows(tokens: int, dtype: np.dtype) -> int:
    """Each chunk reads `w` again. Only the fastest products notice that enough to repay more logits."""
    most = _MOST_ROWS if dtype == BFLOAT16 and cpu.multiplies_pairs() else _MOST_ROWS // 2
    chunks = max(math.ceil(tokens / most), 1)
    return max(math.ceil(tokens / chunks), 1)


def _slices(k: int, n: int) -> int:
    """Of the vocabulary, for threads to share. Each has its own dx, and they add an eighth to the logits."""
    return min(max(n // max(8 * k, 1), 8), math.ceil(n / 128), 64)


def _kernel(stage: CrossEntropyStage, operands: Arrays) -> Arrays:
    head, tokens, w = stage.head, operands["labels"].shape, operands["w"]
    m, k, n = math.prod(tokens), operands["x"].shape[-1], head.vocab_size(w)
    rows, slices = _chunk_rows(m, stage.compute_dtype), _slices(k, n)

    def shape(name: str, tokens: tuple[int, ...]) -> tuple[int, ...]:
        if name in PARAMETERS:
            return w.shape if name in ("w", "dw") else (n,)
        return (*tokens, k) if name in ("x", "dx") else tokens

    inputs = {name: x if name == "w" else x.reshape(shape(name, (m,))) for name, x in operands.items()}
    inputs |= {name: inputs[name].astype(_UINT32) for name in ("labels", "is_wanted") if name in inputs}
    outputs = {name: (shape(name, (m,)), _UINT32 if name == "argmax" else FLOAT32) for name in stage.results}
    if any(name in GRADIENTS for name in outputs):
        outputs["logits"] = (rows, _BLOCK_WIDTH * math.ceil(n / _BLOCK_WIDTH)), FLOAT32
    if "dx" in outputs:
        outputs["partial_dx"] = (slices, rows, k), FLOAT32
    results = call(
        f"jaxops_{stage.name}",
        inputs,
        outputs,
        m=m,
        k=k,
        n=n,
        chunk_rows=rows,
        slices=slices,
        transpose_w=head.layer.transpose_w,
        compute_dtype=stage.compute_dtype.name,
        scale=np.float32(head.scale),
        cap=np.float32(head.cap or 0),
        rules_out=head.rules_out,
    )
    return {
        name: results[name].reshape(shape(name, tokens)).astype(dtype) for name, dtype in stage.result_dtypes
    }


def _why_unsupported(stage: CrossEntropyStage, operands: Avals) -> str | None:
    return why_not_precision(stage.head.layer) or why_not_dtypes(stage, operands)


def _why_slower(stage: CrossEntropyStage, operands: Avals) -> str | None:
    if stage.head.vocab_size(operands["w"]) < 32:
        return "under 32 classes leave most of each vector empty"
    if stage.compute_dtype == BFLOAT16 and cpu.xla_multiplies_bfloat16_faster():
        return "XLA has this CPU's bfloat16 matrix instructions"
    return None


_KERNEL = Kernel(_kernel, _why_unsupported, _why_slower, unpacks_w=True)
KERNELS = {CrossEntropyForward: (_KERNEL,), CrossEntropyBackward: (_KERNEL,)}
