"""Says which axes of the two products are the batch, the heads, the queries and the keys."""

import dataclasses
from collections.abc import Iterable

from jaxops.fusion.graph import Graph
from jaxops.fusion.patterns.attention.axes import (
    Axis,
    Placed,
    ScoreLayout,
    axes_of,
    new_layout,
    sources,
    unbroadcast,
)
from jaxops.fusion.patterns.attention.path import NotAttentionError, Reading
from jaxops.ir.jaxprs import Equation


def _others(layout: ScoreLayout, *dimensions: Iterable[int]) -> ScoreLayout:
    taken = {dimension for each in dimensions for dimension in each}
    return tuple(merged for dimension, merged in enumerate(layout) if dimension not in taken)


def partner(product: Equation, side: int, layout: ScoreLayout) -> tuple[Placed, ScoreLayout]:
    """The product's other operand and its result's layout, given this side's."""
    summed, batch = product.params["dimension_numbers"]
    var = product.invars[1 - side]
    other = list(new_layout(var))
    for pair in (summed, batch):
        for own, theirs in zip(pair[side], pair[1 - side], strict=True):
            other[theirs] = layout[own]
    layouts = (layout, tuple(other))[:: -1 if side else 1]
    free = (_others(each, summed[index], batch[index]) for index, each in enumerate(layouts))
    return Placed(var, tuple(other)), sum(free, tuple(layout[dimension] for dimension in batch[side]))


@dataclasses.dataclass(frozen=True)
class Factors:
    query: Placed
    key: Placed
    value: Placed
    out: ScoreLayout
    size: tuple[Axis, ...]  # Of a head.


def factors_of(left: Placed, right: Placed, reading: Reading, second: Equation) -> Factors:
    """Raises UnlikeError."""
    scores, keys = set(reading.current.axes), set(reading.keys)
    query, key = (left, right) if keys <= set(right.axes) - set(left.axes) else (right, left)
    if not keys or keys != set(key.axes) - set(query.axes):
        raise NotAttentionError(
            reading.steps[-1], "the softmax is not over just the axes that one factor of the scores adds"
        )
    side = int(second.invars[1] is reading.current.var)
    value, out = partner(second, side, reading.current.layout)
    if keys != scores - set(axes_of(out)) or second.invars[1 - side] is reading.current.var:
        raise NotAttentionError(second, "the weights are summed along other axes than their softmax's")
    if scores & set(value.axes) != scores & set(key.axes):
        raise NotAttentionError(second, "the keys and the values have different batch axes")
    return Factors(query, key, value, out, tuple(axis for axis in query.axes if axis not in scores))


def _merged_sizes(view: Equation, dimension: int) -> tuple[int, ...]:
    """What the view makes this dimension from, if it leaves the others."""
    shape, old = view.outvars[0].aval.shape, view.invars[0].aval.shape
    if view.primitive.name == "tile":
        return view.params["reps"][dimension], old[dimension]
    first, last, sizes = (
        [size for size in each if size != 1] for each in (shape[:dimension], shape[dimension + 1 :], old)
    )
    middle = sizes[len(first) : len(sizes) - len(last)]
    return tuple(middle) if sizes == first + middle + last else ()


def repeat_in(graph: Graph, key: Placed, shared: set[Axis]) -> tuple[Axis, tuple[Axis, Axis]] | None:
    """An axis that is merged from two, as `jnp.repeat` and `jnp.tile` do, and those two."""
    *_, (var, layout) = sources(graph, key)
    if view := graph.skippable(graph.unwidened(var), "reshape", "tile"):
        for dimension, merged in enumerate(layout):
            sizes = _merged_sizes(view, dimension)
            if len(merged) == 1 and merged[0] in shared and len(sizes) == 2 and 1 not in sizes:
                return merged[0], (Axis(sizes[0], merged[0].is_sharded), Axis(sizes[1]))
    return None


def without_repeats(graph: Graph, factors: Factors) -> Factors | None:
    """With the keys and values as they were before any broadcast that they share along the query's axes."""
    key, value = unbroadcast(graph, factors.key), unbroadcast(graph, factors.value)
    repeats = set(factors.key.axes) - set(key.axes)
    is_shared = repeats == set(factors.value.axes) - set(value.axes) and repeats <= set(factors.query.axes)
    return (
        dataclasses.replace(factors, key=key, value=value)
        if repeats and is_shared and repeats.isdisjoint(factors.size)
        else None
    )


@dataclasses.dataclass(frozen=True)
class Roles:
    """The layouts that the op takes and gives."""

    query: ScoreLayout
    key: ScoreLayout
    value: ScoreLayout
    out: ScoreLayout
    scores: ScoreLayout

    @classmethod
    def of(cls, factors: Factors, queries: Axis | None) -> "Roles":
        """Any choice of heads and `queries` means the same. This one suits the usual layouts."""
        query, key, value, size = factors.query.axes, factors.key.axes, factors.value.axes, factors.size
        shared = [axis for axis in key if axis in query and axis not in size]
        keys = tuple(axis for axis in key if axis not in query)
        rows = (queries,) if queries else ()
        group = tuple(axis for axis in query if axis not in key and axis is not queries)
        has_heads = len(shared) > 1 or (len(shared) == 1 and key.index(shared[0]) > key.index(keys[0]))
        batch, heads = (
            tuple((axis,) for axis in shared[: len(shared) - has_heads]),
            tuple(shared[-1:] * has_heads),
        )
        value_size = tuple(axis for axis in value if axis not in key)
        return cls(
            (*batch, rows, heads + group, size),
            (*batch, keys, heads, size),
            (*batch, keys, heads, value_size),
            (*batch, rows, heads + group, value_size),
            (*batch, heads + group, rows, keys),
        )

    @property
    def merges_shards(self) -> bool:
        return any(axis.is_sharded for merged in (*self.query, *self.value) for axis in merged[1:])
