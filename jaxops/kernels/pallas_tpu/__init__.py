"""Mosaic TPU kernels."""

from jaxops.kernels.pallas import table
from jaxops.kernels.pallas.backend import Backend
from jaxops.kernels.pallas_tpu import blocks, product, sweep
from jaxops.kernels.pallas_tpu.launch import interpreting

__all__ = ["KERNELS", "interpreting"]

KERNELS = table.kernels(
    Backend("TPU", ("float16", "float64"), sweep.run, blocks.why_slower),
    product.forward,
    product.why_unsupported,
)
