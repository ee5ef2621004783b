"""`linear`'s forward on the matrix unit, with the bias and the activation after the last step along K."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops.dtypes import FLOAT32
from jaxops.kernels.linear_stages import Layer, LinearForward
from jaxops.kernels.pallas import linear
from jaxops.kernels.pallas.sweep import LANES
from jaxops.kernels.pallas_tpu.blocks import STRIP, even_block
from jaxops.kernels.pallas_tpu.launch import Refs, launch
from jaxops.kernels.stage import Arrays, Avals

_PRECISIONS = (lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2, (lax.Precision.HIGHEST,) * 2)


def _body(stage: LinearForward, k: int, refs: Refs, total: Any) -> None:
    layer, step = stage.layer, pl.program_id(2)
    axes = int(not layer.transpose_x), int(layer.transpose_w)

    def load(ref: Any, axis: int) -> Array:
        depth = ref.shape[axis]
        if k % depth == 0:
            return ref[...]
        # Past K a block holds anything, and zero times NaN is NaN, so both operands need this.
        inside = lax.broadcasted_iota(np.int32, ref.shape, axis) < k - step * depth
        return jnp.where(inside, ref[...].astype(np.float32), 0).astype(ref.dtype)

    @pl.when(step == 0)
    def _() -> None:
        total[...] = jnp.zeros(total.shape, np.float32)

    total[...] += lax.dot_general(
        load(refs["x"], axes[0]),
        load(refs["w"], axes[1]),
        ((axes[:1], axes[1:]), ((), ())),
        layer.precision,
        np.float32,
    )

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        @pl.loop(0, total.shape[0] // STRIP)
        def _(strip: Array) -> None:
            rows = pl.ds(pl.multiple_of(strip * STRIP, STRIP), STRIP)
            values = linear.epilogue(
                layer.activation, total[rows, :], refs["bias"][...] if "bias" in refs else None
            )
            for name, dtype in stage.result_dtypes:
                refs[name][rows, :] = values[name].astype(dtype)


def _specs(layer: Layer, rows: int, cols: int, depth: int) -> Refs:
    x_order, w_order = (-1 if transposed else 1 for transposed in (layer.transpose_x, layer.transpose_w))
    return {
        "x": pl.BlockSpec((rows, depth)[::x_order], lambda row, col, step: (row, step)[::x_order]),
        "w": pl.BlockSpec((depth, cols)[::w_order], lambda row, col, step: (step, col)[::w_order]),
        "bias": pl.BlockSpec((1, cols), lambda row, col, step: (0, col)),
    } | dict.fromkeys(("out", "preactivation"), pl.BlockSpec((rows, cols), lambda row, col, step: (row, col)))


def forward(stage: LinearForward, operands: Arrays) -> Arrays:
    layer = stage.layer
    x, w, shape = linear.as_matrices(stage, operands)
    m, k, n = linear.sizes(layer, operands)
    inputs = {"x": x, "w": w}
    if "bias" in operands:
        inputs["bias"] = operands["bias"].astype(np.float32).reshape(1, n)
    # The largest blocks that fit VMEM twice over, beside the float32 total.
    wide = any(dtype.itemsize == 4 for dtype in (layer.compute_dtype, *stage.dtypes.values()))
    rows = even_block(m, 512, LANES if layer.transpose_x else STRIP)
    cols, depth = even_block(n, 512 if wide else 1024, LANES), even_block(k, 512, LANES)
    grid = pl.cdiv(m, rows), pl.cdiv(n, cols), pl.cdiv(k, depth)
    results = launch(
        stage.name,
        functools.partial(_body, stage, k),
        inputs,
        {name: jax.ShapeDtypeStruct((m, n), dtype) for name, dtype in stage.result_dtypes},
        _specs(layer, rows, cols, depth),
        grid=grid,
        semantics=("parallel", "parallel", "arbitrary"),
        flops=2 * m * k * n,
        transcendentals=0 if layer.activation in (None, "relu", "squared_relu") else m * n,
        bytes_accessed=x.nbytes * grid[1]
        + w.nbytes * grid[0]
        + m * n * sum(d.itemsize for d in stage.dtypes.values()),
        scratch=(pltpu.VMEM((rows, cols), FLOAT32),),
    )
    return {name: result.reshape(shape) for name, result in results.items()}


def why_unsupported(stage: LinearForward, operands: Avals) -> str | None:
    if stage.layer.precision not in _PRECISIONS:
        return f"the product goes to XLA, since Mosaic has no precision={stage.layer.precision}"
    return None
