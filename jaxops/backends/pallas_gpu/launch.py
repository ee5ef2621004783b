"""Launches a Mosaic GPU kernel, on the card or in the interpreter."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.backends.pallas_gpu.card import INTERPRETED, Card, interpreted
from jaxops.backends.stage import Arrays, Refs
from jaxops.base import compat


def launch(name: str, body: Callable[..., None], operands: Arrays, results: Refs, **options: Any) -> Arrays:
    """Calls `body(refs, **scratch)`, where `refs` has the operands and the results by name."""
    names = [*operands, *results]

    def kernel(*refs: Any, **scratch: Any) -> None:
        body(dict(zip(names, refs, strict=True)), **scratch)

    values = plgpu.kernel(
        kernel,
        out_type=list(results.values()),
        kernel_name=f"jaxops_{name}",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        **options,
    )(*operands.values())
    return dict(zip(results, values, strict=True))


@contextlib.contextmanager
def interpreting(card: Card = INTERPRETED) -> Iterator[None]:
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)), interpreted(card):
        yield


def load(ref: Any, shape: tuple[int, ...], layout: Any) -> Array:
    """Reads shared memory as `shape`. A card can reshape only the ref, and the interpreter only the value."""
    if interpreted.value:
        return ref[...].reshape(shape)
    # Mosaic calls any layout of our own unoptimized. Each access still takes 16 bytes.
    return plgpu.load(ref if ref.shape == shape else ref.reshape(shape), layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    if interpreted.value:
        ref[...] = value.reshape(ref.shape)
    else:
        compat.store_in_any_layout(ref if ref.shape == value.shape else ref.reshape(value.shape), value)
