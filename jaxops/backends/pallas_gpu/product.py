"""Runs a product on the tensor cores: a pipeline of copies and wgmma, then the epilogue."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.backends.pallas.product import Product
from jaxops.backends.pallas_gpu.card import card
from jaxops.backends.pallas_gpu.launch import launch, store
from jaxops.backends.stage import Arrays, Refs
from jaxops.base.dtypes import FLOAT32

# Two such blocks fit on a multiprocessor, so one's epilogue overlaps the other's products.
_TILE, _DEPTH, _STAGES = 128, 64, 3
_CHUNK, _SLOTS = (64, 32), 2  # The epilogue's pieces.
_BAND = 8  # Neighbouring blocks go down this many tiles, and so share x and w in the L2 cache.


def _swizzled(width: int, dtype: np.dtype) -> tuple[Any, ...]:
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract, unused-ignore]
    return tiling, plgpu.SwizzleTransform(width * dtype.itemsize)  # type: ignore[abstract, unused-ignore]


def _height(product: Product) -> int:
    """Of a tile. Half of one is the least that wgmma takes, and is worth it only to fill the card."""
    m, _, n = product.sizes
    return _TILE if pl.cdiv(m, _TILE) * pl.cdiv(n, _TILE) >= card().multiprocessors else _TILE // 2


def _multiply(
    product: Product, x: Any, w: Any, row_tile: Array, col_tile: Array, ragged: bool, acc: Any
) -> Array:
    def spec(tile: Array, size: int, depth_first: bool, transforms: tuple[Any, ...]) -> Any:
        order = -1 if depth_first else 1
        return plgpu.BlockSpec(
            (size, _DEPTH)[::order], lambda k: (tile, k)[::order], transforms=transforms, delay_release=1
        )

    def step(_: Any, a: Any, b: Any) -> None:
        if ragged:
            a = plgpu.load(a, layout=plgpu.Layout.WGMMA, optimized=False)
            plgpu.commit_smem()  # Orders that read before the copy that refills the buffer.
        a = a.transpose((1, 0)) if product.transpose_x else a
        plgpu.wgmma(acc, a, b.transpose((1, 0)) if product.transpose_w else b)
        plgpu.wgmma_wait(0 if ragged else 1)  # Registers can't be reloaded while wgmma reads them.

    swizzled = _swizzled(_DEPTH, product.x.dtype)
    plgpu.emit_pipeline(
        step,
        grid=(w.shape[product.transpose_w] // _DEPTH,),
        in_specs=[
            spec(row_tile, _height(product), product.transpose_x, () if ragged else swizzled),
            spec(col_tile, _TILE, not product.transpose_w, swizzled),
        ],
        max_concurrent_steps=_STAGES,
    )(x, w)
    return acc[...]


def _across_rows(ref: Any) -> Array:
    vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, _CHUNK, (1,)), plgpu.Layout.WGMMA)


def _body(product: Product, tiles: tuple[int, int], ragged: bool, refs: Refs, **buffers: Any) -> None:
    row_tile, col_tile = plgpu.planar_snake(lax.axis_index("block"), tiles, 0, _BAND)
    tall = _height(product)
    total = pl.run_scoped(
        functools.partial(_multiply, product, refs["x"], refs["w"], row_tile, col_tile, ragged),
        plgpu.ACC((tall, _TILE), FLOAT32),
    )
    height, width = _CHUNK
    for index, (col, row) in enumerate(itertools.product(range(0, _TILE, width), range(0, tall, height))):
        rows, cols = pl.ds(row_tile * tall + row, height), pl.ds(col_tile * _TILE + col, width)
        vectors = {name: _across_rows(refs[name].at[cols]) for name in product.vectors}
        values = product.epilogue(total[row : row + height, col : col + width], **vectors)
        plgpu.wait_smem_to_gmem(_SLOTS - 1, wait_read_only=True)
        for name, smem in buffers.items():
            if ragged:
                store(smem.at[index % _SLOTS], values[name].astype(smem.dtype))
            else:
                smem[index % _SLOTS] = values[name].astype(smem.dtype)
        plgpu.commit_smem()
        for name, smem in buffers.items():
            plgpu.copy_smem_to_gmem(smem.at[index % _SLOTS], refs[name].at[rows, cols], commit_group=False)
        plgpu.commit_smem_to_gmem_group()
    plgpu.wait_smem_to_gmem(0)


def run(product: Product) -> Arrays:
    m, _, n = product.sizes
    vectors = {
        name: jnp.pad(array.astype(np.float32), (0, -n % _TILE)) for name, array in product.vectors.items()
    }
    # Swizzled copies take rows in eights. Other counts are copied as they are, and x goes through registers.
    ragged, tiles = m % 8 != 0, (pl.cdiv(m, _height(product)), pl.cdiv(n, _TILE))
    return launch(
        product.name,
        functools.partial(_body, product, tiles, ragged),
        {"x": product.x, "w": product.w, **vectors},
        {name: jax.ShapeDtypeStruct((m, n), dtype) for name, dtype in product.results.items()},
        grid=(tiles[0] * tiles[1],),
        grid_names=("block",),
        scratch_types={
            name: plgpu.SMEM(
                (_SLOTS, *_CHUNK), dtype, transforms=() if ragged else _swizzled(_CHUNK[1], dtype)
            )
            for name, dtype in product.results.items()
        },
    )


def why_unsupported(product: Product) -> str | None:
    m, k, n = product.sizes
    if (capability := card().capability)[0] != 9:
        found = ".".join(map(str, capability))
        return f"the matmul goes to XLA, since wgmma needs compute capability 9.0, and this is {found}"
    if product.x.dtype.itemsize != 2:
        return f"the matmul goes to XLA, since ours takes 16-bit operands, not {product.x.dtype}"
    widths = {"K": k, "N": n} | ({"transposed x's rows": m} if product.transpose_x else {})
    for name, width in widths.items():
        if width % _DEPTH:
            return f"the matmul goes to XLA, since ours needs {name} in multiples of {_DEPTH}, not {width}"
    return None
