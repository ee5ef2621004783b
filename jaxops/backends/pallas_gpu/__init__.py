"""Mosaic GPU kernels, for Hopper and Blackwell."""

from jaxops.backends.pallas.device import Device
from jaxops.backends.pallas_gpu import grid, launch, product, sweep

DEVICE = Device(
    name="GPU",
    missing_dtypes=("float64",),
    sweep=sweep.run,
    why_sweep_is_slower=grid.why_slower,
    multiply=product.run,
    why_product_is_unsupported=product.why_unsupported,
    interpreting=launch.interpreting,
)
