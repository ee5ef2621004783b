"""Calls a native handler with named buffers, as `ffi/cpu/handlers/call.h` expects."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxops.dtypes import FLOAT64
from jaxops.kernels.ffi import library
from jaxops.kernels.stage import Arrays


def call(
    target: str,
    operands: Arrays,
    results: Mapping[str, tuple[tuple[int, ...], np.dtype]],
    aliases: Mapping[str, str] | None = None,
    **attributes: Any,
) -> Arrays:
    """`results` gives shapes and dtypes. `aliases` maps operands to the results that may overwrite them."""
    library.register(target)
    in_place = {
        list(operands).index(operand): list(results).index(result)
        for operand, result in (aliases or {}).items()
        if operand in operands and result in results and operands[operand].dtype == results[result][1]
    }
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results.values()]
    values = jax.ffi.ffi_call(target, types, input_output_aliases=in_place)(
        *operands.values(), operands=",".join(operands), results=",".join(results), **attributes
    )
    return dict(zip(results, values, strict=True))


def why_not_dtypes(*dtypes: np.dtype) -> str | None:
    return "the CPU kernels have no float64" if FLOAT64 in dtypes else None
