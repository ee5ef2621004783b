"""A layer whose logits go only into a softmax cross-entropy, and perhaps an argmax."""

import functools
from collections.abc import Iterator

import jax

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.pattern import Match, Miss, Pattern, with_terms
from jaxops.fusion.patterns.cross_entropy.call import run
from jaxops.fusion.patterns.cross_entropy.head import Logits
from jaxops.fusion.patterns.cross_entropy.region import Region, region_of
from jaxops.fusion.patterns.cross_entropy.steps import LossReader
from jaxops.fusion.patterns.cross_entropy.tail import Tail, needed_beside, tail_of
from jaxops.fusion.sites import each_reading
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation
from jaxops.ir.softmax.finding import Purpose


def _match(logits: Logits, region: Region, tail: Tail | None) -> Match:
    graph, reader = region.reader.graph, region.reader
    operands = {"x": logits.matmul.x.var, "w": logits.matmul.w.var}
    operands |= {f"other{index}": var for index, var in enumerate(tail.operands if tail else ())}
    terms = [
        *logits.terms,
        region.labels.term,
        *(term for row in region.exits.values() for term in row.weights.terms),
    ]
    results = dict.fromkeys([*region.exits, *([tail.scalar] if tail else [])])
    needed = needed_beside(graph, region, tail) if tail else list(region.exits)
    return Match(
        steps=region.steps + (tail.steps[-1:] if tail else []),
        **with_terms(operands, terms, functools.partial(run, logits, region, tail, needed)),
        results={f"out{index}": var for index, var in enumerate(results)},
        absorbs=("linear_cross_entropy",),
        is_optional=tail is not None,
        skips_rounding=bool(reader.dtypes - {FLOAT32, reader.product.outvars[0].aval.dtype}),
        follows_requests=True,
        bias=logits.has_bias,
    )


def _matches(graph: Graph, path: list[Equation]) -> Iterator[Match]:
    region = region_of(LossReader(graph, path))
    logits = Logits.of(region.reader, region.tokens)
    if tail := tail_of(graph, region):
        yield _match(logits, region, tail)
    yield _match(logits, region, None)


def _find(graph: Graph, total: Equation) -> Iterator[Match | Miss]:
    return each_reading(graph, total, Purpose.LOSS, functools.partial(_matches, graph))


# Some versions of JAX give them a custom rule.
_LOGSUMEXPS = (lambda x: jax.nn.logsumexp(x, -1), lambda x: jax.nn.logsumexp(x, -1, where=x > 0))
PATTERN = Pattern("linear_cross_entropy", _find, _LOGSUMEXPS, ("reduce_sum",))
