"""Says which axes of the two products are the batch, the heads, the queries and the keys."""

import dataclasses
from collections.abc import Iterator

from jaxops.ir.arranging import refined
from jaxops.ir.axes import Axes, Layout, merged
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation
from jaxops.ir.terms import Term


@dataclasses.dataclass(frozen=True)
class Roles:
    batch: tuple[Axes, ...]
    heads: Axes  # Of the keys.
    group: Axes  # The queries' heads that share one of those.
    queries: Axes
    keys: Axes
    size: Axes
    value_size: Axes

    def _of(self, *dims: Axes) -> Layout:
        return Layout((*self.batch, *dims))

    @property
    def layouts(self) -> dict[str, Layout]:
        """Those that the op takes and gives."""
        return {
            "query": self._of(self.queries, self.heads + self.group, self.size),
            "key": self._of(self.keys, self.heads, self.size),
            "value": self._of(self.keys, self.heads, self.value_size),
            "out": self._of(self.queries, self.heads + self.group, self.value_size),
        }

    @property
    def scores(self) -> Layout:
        return self._of(self.heads + self.group, self.queries, self.keys)

    @property
    def merges_shards(self) -> bool:
        return any(
            axis.is_sharded for each in self.layouts.values() for dim in each.dims for axis in merged(dim)[1:]
        )


def without_repeats(query: Term, key: Term, value: Term) -> tuple[Term, Term]:
    """The keys and values as they were before any broadcast that they share along the queries' axes."""
    smaller = [min(term.sources(), key=lambda source: source.var.aval.size) for term in (key, value)]
    if not (layouts := refined(*(term.layout for term in (query, key, value, *smaller)))):
        return key, value
    queries, keys, values, fewer_keys, fewer_values = (set(layout.axes) for layout in layouts)
    is_shared = keys - fewer_keys == values - fewer_values and keys - fewer_keys <= queries
    return (smaller[0], smaller[1]) if is_shared else (key, value)


def possible_roles(terms: dict[str, Term], softmax: Axes, out: Layout, at: Equation) -> Iterator[Roles]:
    """Any choice of heads and of the queries' axis means the same. The longest axis comes first."""
    if not (layouts := refined(*(term.layout for term in terms.values()), Layout((softmax,)), out)):
        raise UnlikeError(at, "the heads are split in two ways that don't fit together")
    query, key, value, over, result = (layout.axes for layout in layouts)
    keys = tuple(axis for axis in key if axis not in query)
    if not keys or set(keys) != set(over):
        raise UnlikeError(at, "the softmax is not over just the axes that one factor of the scores adds")
    size = tuple(axis for axis in query if axis in key and axis not in result and axis not in value)
    free = [axis for axis in query if axis not in key]
    if set(keys) & set(result) or not set(free) <= set(result):
        raise UnlikeError(at, "the weights are summed along other axes than their softmax's")
    if set(value) & {*query, *key} != set(key) - set(size) or not set(key) - {*size, *keys} <= set(result):
        raise UnlikeError(at, "the keys and the values have different batch axes")
    shared = [axis for axis in key if axis in query and axis not in size]
    has_heads = len(shared) > 1 or (len(shared) == 1 and key.index(shared[0]) > key.index(keys[0]))
    batch, heads = (
        tuple((axis,) for axis in shared[: len(shared) - has_heads]),
        tuple(shared[-1:] * has_heads),
    )
    value_size = tuple(axis for axis in value if axis not in key)
    choices: list[Axes] = [(axis,) for axis in sorted(free, key=lambda axis: -axis.size)]
    for rows in choices or [()]:
        yield Roles(
            batch, heads, tuple(axis for axis in free if axis not in rows), rows, keys, size, value_size
        )
