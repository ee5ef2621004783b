"""Other spellings of look-ups, which show that rows stay apart, or which run faster in a block."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.fusion.patterns.tiling.links import LOOKUPS
from jaxops.ir import jaxprs
from jaxops.ir.constants import Constants
from jaxops.ir.jaxprs import Equation, Var, is_castable


def _counted_dim(piece: Var, constants: Constants) -> int | None:
    """The dimension along which this part of the indices counts from 0, if it does."""
    array = constants.array(piece)
    if array is None or array.size != max(array.shape) or array.size == 1:
        return None
    return int(np.argmax(array.shape)) if np.array_equal(array.ravel(), np.arange(array.size)) else None


def _respelt(
    eqn: Equation, batched: dict[int, int], operand: Array, indices: Array, *updates: Array
) -> list[Array]:
    """`batched` has the places in an index that only count, each with the dimension that it counts along."""
    _, dropped, indexed, operand_batch, index_batch = numbers = eqn.params["dimension_numbers"]
    kept = [place for place in range(len(indexed)) if place not in batched]
    counted = [indexed[place] for place in batched]
    pairs = sorted(zip((*operand_batch, *counted), (*index_batch, *batched.values()), strict=True))
    numbers = type(numbers)(
        numbers[0],
        tuple(dim for dim in dropped if dim not in counted),
        tuple(indexed[place] for place in kept),
        *zip(*pairs, strict=True),
    )
    rest = lax.concatenate([lax.index_in_dim(indices, place, -1) for place in kept], indices.ndim - 1)
    return jaxprs.bind(eqn, [operand, rest, *updates], dimension_numbers=numbers, indices_are_sorted=False)


def _within_rows(eqn: Equation, maker: Callable[[Var], Equation | None], constants: Constants) -> Any | None:
    """For `z[jnp.arange(n), labels]`, which as written may read any row."""
    if eqn.primitive.name not in LOOKUPS or not (joining := maker(eqn.invars[1])):
        return None
    operand, indices = (var.aval.shape for var in eqn.invars[:2])
    if joining.primitive.name != "concatenate" or any(
        var.aval.shape != (*indices[:-1], 1) for var in joining.invars
    ):
        return None
    _, dropped, indexed, _, taken = eqn.params["dimension_numbers"]
    batched: dict[int, int] = {}
    for place, piece in enumerate(joining.invars):
        dim = _counted_dim(piece, constants)
        is_free = dim is not None and dim not in (*taken, *batched.values()) and indexed[place] in dropped
        if dim is not None and is_free and operand[indexed[place]] == indices[dim]:
            batched[place] = dim
    if not 0 < len(batched) < len(indexed):
        return None
    return functools.partial(_respelt, eqn, batched)


def _selected(eqn: Equation, operand: Array, indices: Array) -> list[Array]:
    (dim,), params = eqn.params["dimension_numbers"].start_index_map, eqn.params
    shape, last = eqn.outvars[0].aval.shape, operand.shape[dim] - 1
    index = indices.reshape(*operand.shape[:dim], 1, *operand.shape[dim + 1 :])
    within = lax.clamp(index.dtype.type(0), index, index.dtype.type(last))
    is_picked = lax.broadcasted_iota(index.dtype, operand.shape, dim) == jnp.broadcast_to(
        within, operand.shape
    )
    picked = lax.reduce_sum(lax.select(is_picked, operand, jnp.zeros_like(operand)), (dim,)).reshape(shape)
    if params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
        return [picked]
    return [lax.select((index == within).reshape(shape), picked, jnp.full_like(picked, params["fill_value"]))]


def _as_selection(eqn: Equation) -> Any | None:
    """For one element of each row. A gather's gradient would be a block of zeros, written and read again."""
    if eqn.primitive.name != "gather":
        return None
    numbers, (operand, indices) = eqn.params["dimension_numbers"], (var.aval for var in eqn.invars)
    if (
        len(numbers.start_index_map) != 1
        or not is_castable(operand)
        or indices.dtype not in (np.int32, np.int64)
    ):
        return None
    (dim,), batches = (
        numbers.start_index_map,
        (numbers.operand_batching_dims, numbers.start_indices_batching_dims),
    )
    is_in_order = all(list(each) == sorted(each) for each in batches)
    rows = math.prod(operand.shape[each] for each in numbers.operand_batching_dims)
    is_one_each = (
        rows == indices.size == eqn.outvars[0].aval.size and rows * operand.shape[dim] == operand.size
    )
    return functools.partial(_selected, eqn) if is_in_order and is_one_each else None


def respelling(eqn: Equation, maker: Callable[[Var], Equation | None], constants: Constants) -> Any | None:
    """A jaxpr to run in the equation's place, if there is one."""
    if not (function := _within_rows(eqn, maker, constants) or _as_selection(eqn)):
        return None
    types = (jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(function)(*types)
