"""Takes rows of a quantised weight, and unpacks only those."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.amp.frozen.views import block_axis, with_size
from jaxops.base.codes import values_of
from jaxops.base.packed import QuantizedArray
from jaxops.ir import jaxprs
from jaxops.ir.jaxprs import Equation


def _gathered(eqn: Equation, packed: QuantizedArray, indices: Array) -> Array | None:
    """If it takes single places along the axis of the blocks."""
    params, axis, packing, out = eqn.params, block_axis(packed), packed.packing, eqn.outvars[0].aval
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if axis not in numbers.start_index_map or sizes[axis] != 1:
        return None
    is_its_index = np.array(numbers.start_index_map) == axis
    lasts = np.array([packed.shape[each] - sizes[each] for each in numbers.start_index_map])
    wide = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
    places = wide.clip(0, _like(lasts, wide))
    options = {"mode": lax.GatherScatterMode.PROMISE_IN_BOUNDS, "fill_value": None, "unique_indices": False}
    codes, scales = (
        jaxprs.bind(eqn, [x, places // _like(np.where(is_its_index, unit, 1), wide)], **options)[0]
        for x, unit in ((packed.codes, packing.per_byte), (packed.scales, packing.block))
    )
    halves = lax.expand_dims((places[..., is_its_index.argmax()] & 1).astype(np.uint8), numbers.offset_dims)
    values = values_of(packing, codes, halves, scales)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return values
    is_inside = lax.expand_dims((places == wide).all(-1), numbers.offset_dims)
    return jnp.where(is_inside, values, np.array(params["fill_value"], out.dtype))


def _like(vector: np.ndarray, indices: Array) -> np.ndarray:
    return vector.astype(indices.dtype).reshape((1,) * (indices.ndim - 1) + (-1,))


def _one_row(eqn: Equation, packed: QuantizedArray, starts: Sequence[Array]) -> Array | None:
    axis, packing, sizes = block_axis(packed), packed.packing, eqn.params["slice_sizes"]
    if sizes[axis] != 1:
        return None
    starts = [jnp.asarray(each, np.int32) for each in starts]
    place = starts[axis].clip(0, packed.shape[axis] - 1)
    codes, scales = (
        jaxprs.bind(eqn, [x, *with_size(starts, axis, place // unit)])[0]  # type: ignore[arg-type]
        for x, unit in ((packed.codes, packing.per_byte), (packed.scales, packing.block))
    )
    return values_of(packing, codes, (place & 1).astype(np.uint8), scales)


def _whole_blocks(eqn: Equation, packed: QuantizedArray, indices: Array) -> QuantizedArray | None:
    """As when experts are picked from a stack."""
    axis, numbers, sizes = block_axis(packed), eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if axis in (*numbers.start_index_map, *dropped) or sizes[axis] != packed.shape[axis]:
        return None
    fill = eqn.params["fill_value"]
    if fill is not None and not (np.isnan(fill) or fill == 0):
        return None
    codes, scales = (
        jaxprs.bind(eqn, [x, indices], slice_sizes=with_size(sizes, axis, x.shape[axis]), fill_value=filling)[
            0
        ]
        for x, filling in ((packed.codes, 0), (packed.scales, fill))
    )
    place = numbers.offset_dims[axis - sum(each < axis for each in dropped)] - codes.ndim
    return QuantizedArray(codes, scales, dataclasses.replace(packed.packing, axis=place))


def looked_up(eqn: Equation, inputs: Sequence[Any]) -> list[Any] | None:
    packed, *indices = inputs
    if not (isinstance(packed, QuantizedArray) and packed.ndim and packed.size):
        return None
    found: Any = None
    if eqn.primitive is lax.gather_p:
        found = _gathered(eqn, packed, *indices)
        found = _whole_blocks(eqn, packed, *indices) if found is None else found
    elif eqn.primitive is lax.dynamic_slice_p:
        found = _one_row(eqn, packed, indices)
    return None if found is None else [found]
