"""Launches a Mosaic TPU kernel, on the chip or in the interpreter."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops.backends.stage import Arrays, Refs

# For the double-buffered blocks. A v5e gives a kernel 16 MiB, and the compiler needs some for its own values.
VMEM_BUDGET = 10 * 2**20


def launch(
    name: str,
    body: Callable[..., None],
    operands: Arrays,
    results: Refs,
    specs: Refs,
    *,
    grid: tuple[int, ...],
    semantics: tuple[Any, ...],
    flops: int,
    transcendentals: int,
    bytes_accessed: int,
    scratch: tuple[Any, ...] = (),
) -> Arrays:
    """Calls `body(refs, *scratch)`, where `refs` has the blocks of the operands and the results by name."""
    names = [*operands, *results]

    def kernel(*refs: Any) -> None:
        body(dict(zip(names, refs, strict=False)), *refs[len(names) :])

    # Inside shard_map, Pallas must be told the mesh axes over which its results vary.
    varying = jax.typeof(next(iter(operands.values()))).manual_axis_type
    values = pl.pallas_call(
        kernel,
        out_shape=[result.update(manual_axis_type=varying) for result in results.values()],
        grid=grid,
        in_specs=[specs[name] for name in operands],
        out_specs=[specs[name] for name in results],
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        cost_estimate=pl.CostEstimate(
            flops=flops, transcendentals=transcendentals, bytes_accessed=bytes_accessed
        ),
        name=f"jaxops_{name}",
    )(*operands.values())
    return dict(zip(results, values, strict=True))


def interpreting() -> contextlib.AbstractContextManager[None]:
    return pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True))
