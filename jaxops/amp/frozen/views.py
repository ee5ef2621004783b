"""Steps that only move a quantised weight, done to its codes and scales. Each gives None if it can't be."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxops.base.packed import QuantizedArray, fitted, in_parts, shard_count
from jaxops.fusion.patterns.linear.alone import matrix_order
from jaxops.ir import jaxprs
from jaxops.ir.jaxprs import Equation, is_castable

ViewRule = Callable[[Equation, QuantizedArray, Sequence[Array]], list[QuantizedArray] | None]


def block_axis(packed: QuantizedArray) -> int:
    return packed.packing.axis % packed.ndim


def with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _each(
    packed: QuantizedArray, change: Callable[[Array], Any], axis: int | None = None
) -> list[QuantizedArray]:
    """`change` may give several arrays. `axis` is where the blocks end up, if they move."""
    found = []
    for codes, scales in zip(
        *(jax.tree.leaves(change(x)) for x in (packed.codes, packed.scales)), strict=True
    ):
        place = (block_axis(packed) if axis is None else axis) - codes.ndim
        found.append(QuantizedArray(codes, scales, dataclasses.replace(packed.packing, axis=place)))
    return found


def _same(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    return [packed]


def _alike(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    return _each(packed, lambda x: jaxprs.bind(eqn, [x]))


def _cast(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    out = eqn.outvars[0].aval
    halves = {dtype for dtype in (packed.packing.rounded_to, packed.dtype, out.dtype) if dtype.itemsize == 2}
    return (
        [packed.astype(out.dtype)]
        if is_castable(out) and len(halves) < 2 and out.sharding == eqn.invars[0].aval.sharding
        else None
    )


def _transposed(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    return _each(packed, lambda x: jaxprs.bind(eqn, [x]), eqn.params["permutation"].index(block_axis(packed)))


def _in_shape(packed: QuantizedArray, shape: Sequence[int], sharding: Any = None) -> QuantizedArray | None:
    """Some axis of the result must hold whole blocks, with as many elements after it."""
    axis, block = block_axis(packed), packed.packing.block
    length, after = packed.shape[axis], math.prod(packed.shape[axis + 1 :])
    places = (
        place
        for place, size in enumerate(shape)
        if math.prod(shape[place + 1 :]) == after and (size == length or size % block == length % block == 0)
    )
    if (place := next(places, None)) is None or math.prod(shape) != packed.size or not packed.size:
        return None

    def reshape(x: Array) -> Array:
        own = with_size(shape, place, x.shape[axis] * shape[place] // length)
        return lax.reshape(x, own, out_sharding=sharding and fitted(sharding, own))

    return _each(packed, reshape, place)[0]


def _reshaped(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    out = eqn.outvars[0].aval
    if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
        return None
    found = _in_shape(packed, out.shape, out.sharding if out.sharding.mesh.explicit_axes else None)
    return found and [found]


def as_matrix(packed: QuantizedArray, summed: Sequence[int]) -> tuple[QuantizedArray, bool] | None:
    """With its blocks along its rows, as kernels read them, and whether it is then [outputs, inputs].

    Sharded axes can't merge.
    """
    if packed.ndim < 2:
        return None
    axis = block_axis(packed)
    order, shape = matrix_order(packed.shape, summed, axis not in summed)
    if order != sorted(order):
        (packed,) = _each(packed, lambda x: x.transpose(order), order.index(axis))
    if shape == packed.shape:
        return packed, axis not in summed
    merged = None if any(jax.typeof(packed.codes).sharding.spec) else _in_shape(packed, shape)
    return None if merged is None else (merged, axis not in summed)


def _sliced(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    axis, packing = block_axis(packed), packed.packing
    starts, limits, strides = (eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    start, limit, is_to_end = starts[axis], limits[axis], limits[axis] == packed.shape[axis]
    if start % packing.block or (limit % packing.block and not is_to_end) or (strides and strides[axis] != 1):
        return None
    codes, scales = (
        lax.slice(
            x, with_size(starts, axis, start // unit), with_size(limits, axis, -(-limit // unit)), strides
        )
        for x, unit in ((packed.codes, packing.per_byte), (packed.scales, packing.block))
    )
    return [QuantizedArray(codes, scales, dataclasses.replace(packing, padding=packing.padding * is_to_end))]


def _dynamically_sliced(eqn: Equation, packed: QuantizedArray, starts: Sequence[Array]) -> Any:
    axis, sizes = block_axis(packed), eqn.params["slice_sizes"]
    if sizes[axis] != packed.shape[axis]:
        return None
    return _each(
        packed, lambda x: jaxprs.bind(eqn, [x, *starts], slice_sizes=with_size(sizes, axis, x.shape[axis]))
    )


def _split(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    axis, cut = block_axis(packed), eqn.params["axis"]
    is_lost = eqn.primitive.name == "unstack" and cut < axis
    return None if cut == axis else _each(packed, lambda x: jaxprs.bind(eqn, [x]), axis - is_lost)


def _placed(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    key = "sharding" if "sharding" in eqn.params else "dst_sharding"
    if not isinstance(sharding := eqn.params[key], NamedSharding):
        return None
    entry = sharding.spec.partitions[block_axis(packed) : block_axis(packed) + 1]
    if not (cut := in_parts(packed, shard_count(sharding.mesh, entry))):
        return None
    return _each(cut, lambda x: jaxprs.bind(eqn, [x]))


def _gathered_from_devices(eqn: Equation, packed: QuantizedArray, _: Any) -> Any:
    axis, along = block_axis(packed), eqn.params["all_gather_dimension"]
    if not eqn.params["tiled"] or (along == axis and packed.shape[axis] % packed.packing.block):
        return None
    return _alike(eqn, packed, ())


_VIEWS: dict[str, ViewRule] = {
    **dict.fromkeys(("copy", "name", "stop_gradient"), _same),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze"), _reshaped),
    **dict.fromkeys(("reshard", "sharding_constraint"), _placed),
    **dict.fromkeys(("split", "unstack"), _split),
    "all_gather": _gathered_from_devices,
    "convert_element_type": _cast,
    "dynamic_slice": _dynamically_sliced,
    "pvary": _alike,
    "slice": _sliced,
    "transpose": _transposed,
}


def viewed(eqn: Equation, inputs: Sequence[Any]) -> list[QuantizedArray] | None:
    view, (packed, *others) = _VIEWS.get(eqn.primitive.name), inputs
    return view(eqn, packed, others) if view and isinstance(packed, QuantizedArray) and packed.ndim else None
