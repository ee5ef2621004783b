"""Runs a product on the matrix unit, with the epilogue after the last step along K."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops.backends.pallas.product import Product
from jaxops.backends.pallas.sweep import LANES
from jaxops.backends.pallas_tpu.blocks import STRIP, even_block
from jaxops.backends.pallas_tpu.launch import launch
from jaxops.backends.stage import Arrays, Refs
from jaxops.base.dtypes import FLOAT32

_PRECISIONS = (lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2, (lax.Precision.HIGHEST,) * 2)


def _body(product: Product, refs: Refs, total: Any) -> None:
    k, step = product.sizes[1], pl.program_id(2)
    axes = int(not product.transpose_x), int(product.transpose_w)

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
        product.precision,
        np.float32,
    )

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        @pl.loop(0, total.shape[0] // STRIP)
        def _(strip: Array) -> None:
            rows = pl.ds(pl.multiple_of(strip * STRIP, STRIP), STRIP)
            values = product.epilogue(total[rows, :], **{name: refs[name][...] for name in product.vectors})
            for name, dtype in product.results.items():
                refs[name][rows, :] = values[name].astype(dtype)


def _specs(product: Product, rows: int, cols: int, depth: int) -> Refs:
    x_order, w_order = (-1 if transposed else 1 for transposed in (product.transpose_x, product.transpose_w))
    return {
        "x": pl.BlockSpec((rows, depth)[::x_order], lambda row, col, step: (row, step)[::x_order]),
        "w": pl.BlockSpec((depth, cols)[::w_order], lambda row, col, step: (step, col)[::w_order]),
        **dict.fromkeys(product.vectors, pl.BlockSpec((1, cols), lambda row, col, step: (0, col))),
        **dict.fromkeys(product.results, pl.BlockSpec((rows, cols), lambda row, col, step: (row, col))),
    }


def run(product: Product) -> Arrays:
    x, w, (m, k, n) = product.x, product.w, product.sizes
    vectors = {name: array.astype(np.float32).reshape(1, n) for name, array in product.vectors.items()}
    # The largest blocks that fit VMEM twice over, beside the float32 total.
    wide = any(dtype.itemsize == 4 for dtype in (x.dtype, *product.results.values()))
    rows = even_block(m, 512, LANES if product.transpose_x else STRIP)
    cols, depth = even_block(n, 512 if wide else 1024, LANES), even_block(k, 512, LANES)
    grid = pl.cdiv(m, rows), pl.cdiv(n, cols), pl.cdiv(k, depth)
    return launch(
        product.name,
        functools.partial(_body, product),
        {"x": x, "w": w, **vectors},
        {name: jax.ShapeDtypeStruct((m, n), dtype) for name, dtype in product.results.items()},
        _specs(product, rows, cols, depth),
        grid=grid,
        semantics=("parallel", "parallel", "arbitrary"),
        flops=2 * m * k * n,
        transcendentals=m * n * product.transcendentals,
        bytes_accessed=x.nbytes * grid[1]
        + w.nbytes * grid[0]
        + m * n * sum(d.itemsize for d in product.results.values()),
        scratch=(pltpu.VMEM((rows, cols), FLOAT32),),
    )


def why_unsupported(product: Product) -> str | None:
    if product.precision not in _PRECISIONS:
        return f"the matmul goes to XLA, since Mosaic has no precision={product.precision}"
    return None
