"""Attention on the CPU: one custom call each way."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.backends.native.call import call, why_not_dtypes
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.backends.xla import rounded
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.attention.layout import summed_to
from jaxops.ops.attention.scores import PLANES
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage
from jaxops.ops.linear.cpu import why_not_precision

_VECTOR = 32  # kMaxWidth in ffi/cpu/kernels.h.
_FEWEST_SCORES = 256  # On an Ice Lake, XLA is faster at 8 x 8 scores and level at 16 x 16.
_FAR = np.iinfo(np.int32).max


def _examples(own: tuple[int, ...], batch: tuple[int, ...]) -> Array:
    """For each of the batch, its index in an array whose batch is `own`."""
    return jnp.broadcast_to(jnp.arange(math.prod(own), dtype=np.uint32).reshape(own), batch).ravel()


def _kernel(stage: AttentionStage, operands: Arrays) -> Arrays:
    (*leading, queries, heads, size), scores = operands["query"].shape, stage.scores
    batch, rank = tuple(leading), len(leading)

    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return math.prod(shape[:rank]), *shape[rank:]

    shapes = {f"d{name}": operand.shape for name, operand in operands.items()}
    shapes["out"] = shapes["remainder"] = (*batch, queries, heads, operands["value"].shape[-1])
    dtypes = stage.dtypes
    inputs = {
        name: (operand.astype(np.uint32) if operand.dtype == np.int32 else operand).reshape(
            flat(operand.shape)
        )
        for name, operand in operands.items()
    }
    inputs |= {
        f"{name}_examples": _examples(operands[name].shape[:rank], batch) for name in PLANES if name in inputs
    }
    if "dbias" in dtypes:
        # Tasks that shared one row would have to wait for each other throughout.
        if shapes["dbias"][-2] == 1:
            shapes["dbias"] = (*batch, heads, *shapes["dbias"][-2:])
        inputs["dbias_examples"], dtypes["dbias"] = _examples(shapes["dbias"][:rank], batch), FLOAT32
    if "pivot" in dtypes:
        dtypes["pivot"] = np.dtype(np.uint32)
    shapes = {name: shapes.get(name, (*batch, heads, queries)) for name in dtypes}
    outputs = {name: (flat(shape), dtypes[name]) for name, shape in shapes.items()}
    if "dquery" in outputs:
        outputs["query_sums"] = (math.prod(batch), heads, queries, size + -size % _VECTOR), FLOAT32
    results = call(
        f"jaxops_{stage.name}",
        inputs,
        outputs,
        compute_dtype=stage.compute_dtype.name,
        scale=np.float32(scores.scale),
        cap=np.float32(scores.cap or 0),
        fill=np.float32(scores.fill),
        masking=np.int32(scores.masking),
        keep_scale=np.float32(scores.keep_scale),
        dropout_threshold=np.uint32(scores.dropout_threshold),
        lower=np.int32(-_FAR if scores.band.lower is None else scores.band.lower),
        upper=np.int32(_FAR if scores.band.upper is None else scores.band.upper),
    )
    results = {name: results[name].reshape(shape) for name, shape in shapes.items()}
    if "dbias" in results:
        results["dbias"] = summed_to(results["dbias"], operands["bias"].shape)
    return rounded(stage, results)


def _why_unsupported(stage: AttentionStage, operands: Avals) -> str | None:
    return why_not_precision(stage.scores.layer) or why_not_dtypes(stage, operands)


def _why_slower(stage: AttentionStage, operands: Avals) -> str | None:
    if operands["query"].shape[-3] * operands["key"].shape[-3] < _FEWEST_SCORES:
        return f"under {_FEWEST_SCORES} scores for each head, packing costs more than it saves"
    return None


KERNELS = dict.fromkeys(
    (AttentionForward, AttentionBackward), (Kernel(_kernel, _why_unsupported, _why_slower),)
)
