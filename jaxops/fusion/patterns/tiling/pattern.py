"""Which regions are worth tiling, given what the ops have matched."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping

import jax

from jaxops.fusion.pattern import Match, Miss, SecondTier
from jaxops.fusion.patterns.tiling.call import run
from jaxops.fusion.patterns.tiling.flat import is_understood
from jaxops.fusion.patterns.tiling.region import Span, is_batched, is_product, span_from, with_totals
from jaxops.fusion.patterns.tiling.tile import RowRegion, row_region
from jaxops.fusion.sites import line_of
from jaxops.ir.axes import MOVES
from jaxops.ir.graph import Graph, UnlikeError, fits_our_ops, is_float_cast
from jaxops.ir.jaxprs import Equation, element_count, variables
from jaxops.ops.tiled.work import End

TILED = "tiled"
# They store no large value either.
_BETTER_OPS = ("dot_product_attention", "linear_cross_entropy", TILED)
# How many times the size of its rows the large value must be. An MLP would take a third longer, and its
# hidden layer is not what fills the memory.
_LEAST_GROWTH, _FOR_A_HIDDEN_LAYER = 2, 16
# How many times the large value's shard a weight may be, if each device has to gather it.
_MOST_GATHERED = 4


def _is_large_product(least_elements: int, eqn: Equation) -> bool:
    if not is_product(eqn) or not all(isinstance(size, int) for var in eqn.invars for size in var.aval.shape):
        return False
    size = element_count(eqn.outvars[0])
    grows = size >= least_elements and size > _LEAST_GROWTH * min(map(element_count, eqn.invars))
    return grows and fits_our_ops(*eqn.invars, *eqn.outvars)


def _is_attention(span: Span) -> bool:
    """Unlike a batch of experts, it normalises its large value, or pairs as many rows as columns."""
    first = span.products[0]
    free = first.outvars[0].aval.shape[len(first.params["dimension_numbers"][1][0]) :]
    reduces = any("axes" in eqn.params and _reads_large(span, eqn) for eqn in span.owned)
    return is_batched(first) and (reduces or len(set(free)) < len(free))


def _reads_large(span: Span, eqn: Equation) -> bool:
    return not span.large.isdisjoint(variables(eqn.invars))


def _grows_enough(span: Span, rows: Collection[int]) -> bool:
    """`rows` has the size of each product's operand that has the rows."""
    layers = (eqn for eqn in span.owned if is_product(eqn) or not is_understood(eqn))
    is_hidden_layer = any(_reads_large(span, eqn) for eqn in layers) and not _is_attention(span)
    results = (element_count(var) for var in span.results if var not in span.large)
    least = _FOR_A_HIDDEN_LAYER if is_hidden_layer else _LEAST_GROWTH
    return element_count(span.products[0].outvars[0]) > least * max([*rows, *results])


def _rows_of(region: RowRegion, product: Equation) -> int:
    step = next(eqn for eqn in region.flat.program.eqns if region.own[product.outvars[0]] in eqn.outvars)
    return min(element_count(var) for var in step.invars if any(rows.cut_of(var) for rows in region.axes))


def _check_shards(region: RowRegion) -> None:
    span, product = region.span, region.span.products[0]
    inside = frozenset().union(*(var.aval.manual_axis_type.varying for var in region.sources))
    if any(var.aval.manual_axis_type.varying != inside for var in span.results):
        raise UnlikeError(product, "its results vary along fewer mesh axes than its operands")
    for step in region.nonlinear_rules:
        if any(var.aval.manual_axis_type.varying != inside for var in step.outvars):
            raise UnlikeError(region.flat.blamed[step], "its derivative rule needs a sum across devices")
    large = product.outvars[0].aval
    unfolded = region.unfolded(region.own[product.outvars[0]])
    whole = (dim for dim in range(large.ndim) if unfolded.labels[unfolded.dims.index(dim)] is None)
    mesh_axes = jax.tree.leaves([large.sharding.spec.partitions[dim] for dim in whole])
    devices = math.prod(large.sharding.mesh.shape[axis] for axis in mesh_axes)
    if devices > 1 and devices * max(map(element_count, product.invars)) > _MOST_GATHERED * large.size:
        raise UnlikeError(
            product, "each device would have to gather a weight that is larger than its share of the result"
        )


def _with_total(graph: Graph, region: RowRegion, taken: Collection[Equation]) -> RowRegion | None:
    """It must keep the axes that the blocks and the devices would rather cut."""

    def cuts(region: RowRegion, is_any: bool = True) -> set[object]:
        first = region.own[region.span.products[0].outvars[0]]
        return {rows.cut_of(first) for rows in region.axes if is_any or not rows.ends}

    for span in with_totals(graph, region.span, taken):
        try:
            _check_shards(longer := row_region(graph, span))
        except UnlikeError:
            continue
        is_summed = all(rows.end_of(longer.own[span.total]) is End.SUM for rows in longer.axes)
        if is_summed and cuts(longer) >= (cuts(region, is_any=False) or cuts(region)):
            return longer
    return None


def _match(graph: Graph, region: RowRegion, is_optional: bool) -> Match:
    return Match(
        steps=region.span.owned,
        operands={name: var for (var, _), name in region.operands.items()},
        results=region.results,
        run=functools.partial(run, region),
        absorbs=(TILED,),
        is_optional=is_optional,
        follows_requests=True,
        source=line_of(graph, region.span.products[0]),
    )


def _candidates(graph: Graph, span: Span, ops: Mapping[Equation, str]) -> Iterator[Match | Miss]:
    try:
        if returned := next((var for var in span.large if var in graph.outputs), None):
            raise UnlikeError(graph.maker(returned), "its large value is returned")
        if large := next((var for var in span.results if var in span.large), None):
            raise UnlikeError(graph.maker(large), "its large value is also used elsewhere")
        if kept := next(filter(graph.why_kept, span.steps), None):
            raise UnlikeError(kept, graph.why_kept(kept) or "")
        region = row_region(graph, span)
        if not _grows_enough(span, [_rows_of(region, product) for product in span.products]):
            return
        _check_shards(region)
    except UnlikeError as error:
        # Without an axis to go by, the rows are taken to be in the operand of higher rank, or else the first.
        guesses = (max(product.invars, key=lambda var: var.aval.ndim) for product in span.products)
        if _grows_enough(span, list(map(element_count, guesses))):
            yield Miss(error.at, str(error))
        return
    if longer := _with_total(graph, region, [eqn for eqn, op in ops.items() if op in _BETTER_OPS]):
        yield _match(graph, longer, is_optional=True)
    yield _match(graph, region, is_optional=False)


def _regions(
    graph: Graph, ops: Mapping[Equation, str], least_elements: int
) -> Iterator[tuple[Equation, Iterator[Match | Miss]]]:
    """Each region's first product, and its candidates. `ops` says which op has a step, and may grow."""
    seen: set[Equation] = set()
    for product in filter(functools.partial(_is_large_product, least_elements), graph.equations):
        span = None if product in seen else span_from(graph, product, lambda eqn: ops.get(eqn) in _BETTER_OPS)
        if span and span.results:
            seen.update(span.owned)
            working = (
                eqn for eqn in span.owned if not span.large.isdisjoint(variables((*eqn.invars, *eqn.outvars)))
            )
            if any(
                eqn not in ops and eqn.primitive.name not in MOVES and not is_float_cast(eqn)
                for eqn in working
            ):
                yield product, _candidates(graph, span, ops)


TILING = SecondTier(TILED, _regions, least_elements=2**24)
