"""Mosaic GPU kernels, for Hopper."""

from jaxops.kernels.pallas import table
from jaxops.kernels.pallas.backend import Backend
from jaxops.kernels.pallas_gpu import grid, product, sweep
from jaxops.kernels.pallas_gpu.launch import interpreting

__all__ = ["KERNELS", "interpreting"]

KERNELS = table.kernels(
    Backend("GPU", ("float64",), sweep.run, grid.why_slower), product.forward, product.why_unsupported
)
