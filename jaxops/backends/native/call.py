"""Calls a native handler with named buffers, as `ffi/cpu/handlers/call.h` expects."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.backends.native import cpu
from jaxops.backends.stage import Arrays, Avals, Stage
from jaxops.base.codes import NF4_VALUES
from jaxops.base.dtypes import FLOAT32, FLOAT64
from jaxops.base.packed import is_packed

# From `python -m bench --sweep`.
_SMALLEST_ARRAY = 2048


def _parts(w: Any) -> Arrays:
    """As `ffi/cpu/packed/read_call.h` expects them."""
    return {"w": w.codes, "w_scales": w.scales} | (
        {"w_table": jnp.asarray(NF4_VALUES)} if w.format == "nf4" else {}
    )


def _layout(w: Any) -> dict[str, Any]:
    narrowest = min(w.packing.rounded_to, w.dtype, FLOAT32, key=lambda dtype: dtype.itemsize)
    return {"w_block": w.packing.block, "w_dtype": narrowest.name}


def call(
    handler: str,
    operands: Arrays,
    results: Mapping[str, tuple[tuple[int, ...], np.dtype]],
    aliases: Mapping[str, str] | None = None,
    target: Callable[[str], str] = cpu.target,
    **attributes: Any,
) -> Arrays:
    """`results` gives shapes and dtypes. `aliases` maps operands to the results that may overwrite them."""
    if is_packed(w := operands.get("w")):
        operands, attributes = operands | _parts(w), attributes | _layout(w)
    in_place = {
        list(operands).index(operand): list(results).index(result)
        for operand, result in (aliases or {}).items()
        if operand in operands and result in results and operands[operand].dtype == results[result][1]
    }
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results.values()]
    values = jax.ffi.ffi_call(target(handler), types, input_output_aliases=in_place)(
        *operands.values(), operands=",".join(operands), results=",".join(results), **attributes
    )
    return dict(zip(results, values, strict=True))


def why_not_dtypes(stage: Stage, operands: Avals, device: str = "CPU") -> str | None:
    return f"the {device} kernels have no float64" if FLOAT64 in stage.all_dtypes(operands) else None


def why_too_small(size: int, smallest: int = _SMALLEST_ARRAY) -> str | None:
    """For elementwise kernels."""
    if size < smallest:
        return f"under {smallest} elements, a call costs more than it saves"
    return None
