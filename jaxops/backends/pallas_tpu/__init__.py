"""Mosaic TPU kernels."""

from jaxops.backends.pallas.device import Device
from jaxops.backends.pallas_tpu import blocks, launch, product, sweep

DEVICE = Device(
    name="TPU",
    missing_dtypes=("float16", "float64"),
    sweep=sweep.run,
    why_sweep_is_slower=blocks.why_slower,
    multiply=product.run,
    why_product_is_unsupported=product.why_unsupported,
    interpreting=launch.interpreting,
)
