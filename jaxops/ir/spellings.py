"""Steps that only pass a value on, and steps that have a plainer spelling. A graph shows neither."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxops.ir.constants import Constants
from jaxops.ir.jaxprs import Equation, Var, is_castable

# They say how to keep a value, so a fused op must put them back.
ANNOTATIONS = ("name", "reshard", "sharding_constraint")
_PASS_THEIR_LIKE = ("convert_element_type", "copy", "name", "reshard", "slice")
_SUMS_OVER_NAMES = ("psum", "psum_invariant")
_NEUTRAL = {"mul": 1, "div": 1, "max": -math.inf}


def _type(var: Var) -> tuple[Any, ...]:
    return var.aval.shape, var.aval.dtype, var.aval.sharding.spec, var.aval.manual_axis_type


def passed_on(eqn: Equation, constants: Constants) -> Var | None:
    """The input that it returns unchanged, if any."""
    name, inputs, source = eqn.primitive.name, eqn.invars, None
    if name in _PASS_THEIR_LIKE:
        source = inputs[0]
    elif name == "sharding_constraint":
        is_plain = isinstance(eqn.params["sharding"], jax.NamedSharding) and eqn.params["layout"] is None
        source = inputs[0] if is_plain else None
    elif name in _NEUTRAL:
        sides = (inputs, inputs[::-1])[: 1 + (name != "div")]
        source = next((own for own, other in sides if constants.scalar(other) == _NEUTRAL[name]), None)
    elif name == "select_n" and (which := constants.scalar(inputs[0])) is not None:
        source = inputs[1 + int(which)] if 0 <= int(which) < len(inputs) - 1 else None
    if source is None or isinstance(source, Literal) or not isinstance(source.aval, jax.core.ShapedArray):
        return None
    return source if _type(source) == _type(eqn.outvars[0]) else None


def _multiply(numbers: Any, dtype: np.dtype, left: Array, right: Array) -> list[Array]:
    """A product that is no matmul: it sums nothing, or only pairs up vectors."""
    summed, batch = numbers
    free = [
        [i for i in range(x.ndim) if i not in (*summed[side], *batch[side])]
        for side, x in enumerate((left, right))
    ]
    first, middle = len(batch[0]), len(batch[0]) + len(free[0])
    last = middle + len(free[1])
    terms = (
        lax.expand_dims(x.astype(dtype).transpose(*batch[side], *free[side], *summed[side]), lacking)
        for side, (x, lacking) in enumerate(((left, range(middle, last)), (right, range(first, middle))))
    )
    product = lax.mul(*terms)
    return [lax.reduce_sum(product, tuple(range(last, product.ndim))) if summed[0] else product]


def _keeps_shards(product: Equation) -> bool:
    """Whether it sums no sharded axis, and leaves each other axis sharded as it was."""
    left, right, out = (var.aval.sharding.spec.partitions for var in (*product.invars, *product.outvars))
    summed, batch = product.params["dimension_numbers"]
    sides = list(zip((left, right), summed, batch, strict=True))
    free = [each for spec, *taken in sides for i, each in enumerate(spec) if i not in (*taken[0], *taken[1])]
    return all(
        not any(spec[i] for i in over) and (*(spec[i] for i in shared), *free) == out
        for spec, over, shared in sides
    )


def _sum(axes: tuple[int, ...], x: Array) -> list[Array]:
    return [lax.reduce_sum(x, axes)]


def _exp2(x: Array) -> list[Array]:
    return [lax.exp(x * math.log(2))]


def _slices(cuts: Sequence[Any], squeezed: tuple[int, ...], x: Array, *starts: Array) -> list[Array]:
    return [lax.squeeze(lax.slice(x, *cut), squeezed) for cut in cuts]


def _cut(shape: Sequence[int], axis: int, start: int, end: int, step: int = 1) -> tuple[Any, ...]:
    def with_axis(others: Sequence[int], value: int) -> tuple[int, ...]:
        return *others[:axis], int(value), *others[axis + 1 :]

    return with_axis([0] * len(shape), start), with_axis(shape, end), with_axis([1] * len(shape), step)


def _parts(shape: Sequence[int], axis: int, sizes: Sequence[int]) -> tuple[Any, ...]:
    ends = zip(itertools.accumulate(sizes), sizes, strict=True)
    return tuple(_cut(shape, axis, end - size, end) for end, size in ends)


def _taken(gather: Equation, constants: Constants) -> tuple[Any, ...] | None:
    """If it takes evenly spaced places along one axis, and leaves the axes in their order."""
    (x, starts), numbers = (var.aval for var in gather.invars), gather.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims or starts.ndim > 2:
        return None
    (axis,), indices = numbers.start_index_map, constants.array(gather.invars[1])
    others = tuple(place for place in range(x.ndim) if place != axis)
    if (
        indices is None
        or indices.size != starts.size
        or x.sharding.spec.partitions[axis]
        or gather.params["slice_sizes"] != (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        or tuple(numbers.collapsed_slice_dims) != (axis,)
        or (starts.ndim == 2 and tuple(numbers.offset_dims) != others)
    ):
        return None
    indices = indices.ravel().astype(np.int64)
    step, *other_steps = set(np.diff(indices)) or {1}
    if other_steps or step < 1 or indices[0] < 0 or indices[-1] >= x.shape[axis]:
        return None
    return _slices, (_cut(x.shape, axis, indices[0], indices[-1] + 1, step),), (axis,) * (starts.ndim == 1)


def _plainer(eqn: Equation, constants: Constants) -> tuple[Any, ...] | None:
    """A function and its static arguments."""
    name, params, shape, out = eqn.primitive.name, eqn.params, eqn.invars[0].aval.shape, eqn.outvars[0].aval
    if name == "exp2":  # In 16 bits, the logarithm of 2 would be rounded.
        return (_exp2,) if out.dtype == np.float32 else None
    if name in _SUMS_OVER_NAMES:  # Under `vmap`, its axes have become the array's own.
        is_plain = len(eqn.invars) == 1 and all(isinstance(axis, int) for axis in params["axes"])
        return (_sum, tuple(params["axes"])) if is_plain else None
    if name == "dot_general":
        summed, batch = numbers = params["dimension_numbers"]
        pairs_vectors = all(var.aval.ndim == len(summed[0]) + len(batch[0]) for var in eqn.invars)
        is_placed = params["out_sharding"] is None or _keeps_shards(eqn)
        is_plain = is_placed and isinstance(params["precision"], tuple | None)
        return (_multiply, numbers, out.dtype) if is_plain and (pairs_vectors or not summed[0]) else None
    if not all(isinstance(size, int) for size in shape):
        return None
    if name == "gather":
        return _taken(eqn, constants)
    if name == "split":
        return _slices, _parts(shape, params["axis"], params["sizes"]), ()
    if name == "unstack":
        return _slices, _parts(shape, params["axis"], [1] * len(eqn.outvars)), (params["axis"],)
    starts: list[Any] = list(map(constants.scalar, eqn.invars[1:]))
    if not starts or any(start is None for start in starts):
        return None
    first = np.clip(starts, 0, np.subtract(shape, out.shape))
    return _slices, ((tuple(first.tolist()), tuple((first + out.shape).tolist())),), ()


@functools.lru_cache(maxsize=1024)
def _traced(spelling: Any, avals: tuple[Any, ...], context: Any) -> Any:
    with context.manager:
        return jax.make_jaxpr(functools.partial(*spelling))(*avals)


def plainer_spelling(eqn: Equation, constants: Constants) -> Any | None:
    """A jaxpr of multiplications, sums, exponentials and static slices that gives the equation's results."""
    if eqn.primitive.name not in (
        "dot_general",
        "dynamic_slice",
        "exp2",
        "gather",
        "split",
        "unstack",
        *_SUMS_OVER_NAMES,
    ):
        return None
    spec = eqn.outvars[0].aval.sharding.spec if is_castable(eqn.outvars[0].aval) else None
    if spec is None or spec.reduced or spec.unreduced or not (spelling := _plainer(eqn, constants)):
        return None
    jaxpr = _traced(spelling, tuple(var.aval for var in eqn.invars), eqn.ctx)
    is_alike = list(map(_type, jaxpr.jaxpr.outvars)) == list(map(_type, eqn.outvars))
    return jaxpr if jaxpr.eqns and is_alike else None
