"""Turns a stage's recipe, and a back end that runs sweeps, into a `Kernel`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxops.dtypes import FLOAT32
from jaxops.kernels.pallas.sweep import LONGEST_AXIS, Sweep, matrix
from jaxops.kernels.stage import Arrays, Avals, Kernel, Reason, Stage, no_reason

Run = Callable[[Sweep], Arrays]
# A stage, computed with `run` for its one sweep, and with XLA for reshapes and products.
Recipe = Callable[[Run, Any, Arrays], Arrays]

# Not measured on an accelerator. A smaller array stays in cache, where XLA's fusion loses little.
_SMALLEST_ARRAY = 2**20


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    missing_dtypes: tuple[str, ...]
    run: Run
    why_sweep_is_slower: Callable[[Sweep], str | None]

    def kernel(self, recipe: Recipe, why_slower: Reason = no_reason) -> Kernel:
        return Kernel(
            in_32_bits(functools.partial(recipe, self._run)),
            self.why_unsupported,
            lambda stage, operands: why_slower(stage, operands) or self._why_slower(recipe, stage, operands),
        )

    def why_unsupported(self, stage: Stage, operands: Avals) -> str | None:
        dtypes = {dtype.name for dtype in stage.all_dtypes(operands)}
        if missing := [name for name in self.missing_dtypes if name in dtypes]:
            return f"the {self.name} kernels have no {missing[0]}"
        for operand in operands.values():
            if max(matrix(operand.shape)) > LONGEST_AXIS:
                return f"32-bit indices can't reach across the rows or the columns of {operand.shape}"
        return None

    def _run(self, sweep: Sweep) -> Arrays:
        if not math.prod(sweep.shape):
            return sweep.of_nothing()
        sums = {
            name: axes for name, axes in sweep.sums.items() if any(sweep.shape[axis] > 1 for axis in axes)
        }
        unsummed = {name: FLOAT32 for name in sweep.sums if name not in sums}
        return self.run(dataclasses.replace(sweep, results={**sweep.results, **unsummed}, sums=sums))

    def _why_slower(self, recipe: Recipe, stage: Stage, operands: Avals) -> str | None:
        reasons = []

        def judge(sweep: Sweep) -> Arrays:
            reasons.append(_why_any_is_slower(sweep) or self.why_sweep_is_slower(sweep))
            return sweep.of_nothing()

        shapes = {name: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for name, aval in operands.items()}
        jax.eval_shape(lambda arrays: recipe(judge, stage, arrays), shapes)
        return reasons[0]


def in_32_bits(run: Callable[[Any, Arrays], Arrays]) -> Callable[[Any, Arrays], Arrays]:
    """Mosaic takes no 64-bit indices or constants."""

    def narrowed(stage: Stage, operands: Arrays) -> Arrays:
        with jax.enable_x64(False):
            return run(stage, operands)

    return narrowed


def _why_any_is_slower(sweep: Sweep) -> str | None:
    if math.prod(sweep.shape) < _SMALLEST_ARRAY:
        return f"under {_SMALLEST_ARRAY} elements, XLA's fusion saves more than a kernel"
    if not all(sweep.sums.values()):
        return "a sum over only the leading axes would pass through memory in float32"
    if sweep.mask and not sweep.mask.aligned:
        return "these columns can't share the mask's hashes"
    return None


def why_tiles_are_empty(shape: tuple[int, int], tile: tuple[int, int]) -> str | None:
    covered = math.prod(-(-size // step) * step for size, step in zip(shape, tile, strict=True))
    if math.prod(shape) < 0.7 * covered:
        return f"{shape[0]} rows of {shape[1]} leave much of each {tile[0]}x{tile[1]} tile empty"
    return None
