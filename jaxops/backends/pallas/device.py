"""Makes a `Kernel` of a stage's body, and a kind of device that runs sweeps and products."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.backends.pallas.product import Product
from jaxops.backends.pallas.sweep import LONGEST_AXIS, Sweep, matrix
from jaxops.backends.stage import Arrays, Avals, Kernel, Reason, Stage, no_reason
from jaxops.base.dtypes import FLOAT32

RunSweep = Callable[[Sweep], Arrays]
Multiply = Callable[[Product], Arrays]
# A stage, computed with its first argument for one sweep or product, and with XLA for the rest.
KernelBody = Callable[[Any, Any, Arrays], Arrays]

# Reasoned, not measured. A smaller array stays in cache, where XLA's fusion loses little.
_SMALLEST_ARRAY = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    missing_dtypes: tuple[str, ...]
    sweep: RunSweep
    why_sweep_is_slower: Callable[[Sweep], str | None]
    multiply: Multiply
    why_product_is_unsupported: Callable[[Product], str | None]
    interpreting: Callable[[], contextlib.AbstractContextManager[None]]

    def why_unsupported(self, stage: Stage, operands: Avals) -> str | None:
        dtypes = {dtype.name for dtype in stage.all_dtypes(operands)}
        if missing := [name for name in self.missing_dtypes if name in dtypes]:
            return f"the {self.name} kernels have no {missing[0]}"
        for operand in operands.values():
            if max(matrix(operand.shape)) > LONGEST_AXIS:
                return f"32-bit indices can't reach across the rows or the columns of {operand.shape}"
        return None


@dataclasses.dataclass(frozen=True)
class Swept:
    """A kernel whose body takes a `RunSweep`."""

    body: KernelBody
    why_slower: Reason = no_reason

    def on(self, device: Device) -> Kernel:
        def judge(sweep: Sweep) -> str | None:
            return _why_any_is_slower(sweep) or device.why_sweep_is_slower(sweep)

        def why_slower(stage: Stage, operands: Avals) -> str | None:
            return self.why_slower(stage, operands) or _judged(
                self.body, judge, Sweep.of_nothing, stage, operands
            )

        run = functools.partial(_in_32_bits, self.body, functools.partial(_sweep, device))
        return Kernel(run, device.why_unsupported, why_slower)


@dataclasses.dataclass(frozen=True)
class Multiplied:
    """A kernel whose body takes a `Multiply`."""

    body: KernelBody
    why_slower: Reason = no_reason

    def on(self, device: Device) -> Kernel:
        def judge(product: Product) -> str | None:
            return (
                "there is nothing to multiply"
                if 0 in product.sizes
                else device.why_product_is_unsupported(product)
            )

        def why_unsupported(stage: Stage, operands: Avals) -> str | None:
            return device.why_unsupported(stage, operands) or _judged(
                self.body, judge, _zeros, stage, operands
            )

        return Kernel(
            functools.partial(_in_32_bits, self.body, device.multiply), why_unsupported, self.why_slower
        )


def _sweep(device: Device, sweep: Sweep) -> Arrays:
    if not math.prod(sweep.shape):
        return sweep.of_nothing()
    sums = {name: axes for name, axes in sweep.sums.items() if any(sweep.shape[axis] > 1 for axis in axes)}
    unsummed = {name: FLOAT32 for name in sweep.sums if name not in sums}
    return device.sweep(dataclasses.replace(sweep, results={**sweep.results, **unsummed}, sums=sums))


def _zeros(product: Product) -> Arrays:
    return {name: jnp.zeros(product.sizes[::2], dtype) for name, dtype in product.results.items()}


def _in_32_bits(body: KernelBody, run: Any, stage: Stage, operands: Arrays) -> Arrays:
    """Mosaic takes no 64-bit indices or constants."""
    with jax.enable_x64(False):
        return body(run, stage, operands)


def _judged(
    body: KernelBody, judge: Callable[[Any], str | None], stand_in: Any, stage: Stage, operands: Avals
) -> str | None:
    """What `judge` says of the body's sweep or product, which isn't run."""
    reasons = []

    def record(job: Any) -> Arrays:
        reasons.append(judge(job))
        return stand_in(job)

    shapes = {name: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for name, aval in operands.items()}
    jax.eval_shape(lambda arrays: body(record, stage, arrays), shapes)
    return reasons[0]


def _why_any_is_slower(sweep: Sweep) -> str | None:
    if math.prod(sweep.shape) < _SMALLEST_ARRAY:
        return f"under {_SMALLEST_ARRAY} elements, XLA's fusion saves more than a kernel"
    if not all(sweep.sums.values()):
        return "a sum over only the leading axes would pass through memory in float32"
    return sweep.why_slower


def why_tiles_are_empty(shape: tuple[int, int], tile: tuple[int, int]) -> str | None:
    covered = math.prod(-(-size // step) * step for size, step in zip(shape, tile, strict=True))
    if math.prod(shape) < 0.7 * covered:
        return f"{shape[0]} rows of {shape[1]} leave much of each {tile[0]}x{tile[1]} tile empty"
    return None
