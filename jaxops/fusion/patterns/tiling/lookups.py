"""Respells `z[jnp.arange(n), labels]`, which may seem to read any row, as a look-up within each row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops.fusion.patterns.tiling.links import LOOKUPS
from jaxops.ir import jaxprs
from jaxops.ir.constants import Constants
from jaxops.ir.jaxprs import Equation, Var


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


def within_rows(eqn: Equation, maker: Callable[[Var], Equation | None], constants: Constants) -> Any | None:
    """A jaxpr to run in the equation's place, if it is such a look-up."""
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
    types = (jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(functools.partial(_respelt, eqn, batched))(*types)
