"""What `explain` accounts for: every softmax, every norm and every product."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxops.base.sources import user_line
from jaxops.fusion.pattern import Match, Miss
from jaxops.ir.calls import Call, is_call
from jaxops.ir.graph import Graph, UnlikeError
from jaxops.ir.jaxprs import Equation
from jaxops.ir.roots import ROOTS, root_at
from jaxops.ir.softmax.finding import Purpose, softmax_at

PRODUCTS = ("conv_general_dilated", "dot_general", "ragged_dot_general")
_OF_PRODUCTS = {"ragged_dot_general": "ragged_dot", "conv_general_dilated": "conv_general_dilated"}
_OF_PURPOSES = {
    Purpose.ATTENTION: ("attention", "dot_product_attention"),
    Purpose.LOSS: ("losses", "linear_cross_entropy"),
    Purpose.OTHER: ("other softmaxes", "softmax"),
}


class Occurrence(NamedTuple):
    kind: str  # As the summary has it.
    op: str
    steps: tuple[Equation, ...]  # The first is where its pattern looks for it.


def line_of(graph: Graph, eqn: Equation) -> str:
    calls = (call.eqn for call in reversed(graph.enclosing(eqn)))
    return user_line([each.source_info.traceback for each in (eqn, *calls)])


def is_of_experts(product: Equation) -> bool:
    """Whether it is ragged, or has one batch axis, along which one operand is a stack of matrices."""
    if product.primitive.name != "dot_general":
        return product.primitive.name == "ragged_dot_general"
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    return (len(summed), len(batch), min(var.aval.ndim for var in product.invars)) == (1, 1, 3)


def site_at(graph: Graph, eqn: Equation) -> Occurrence | None:
    name = eqn.primitive.name
    if name in PRODUCTS or (name == "reduce_sum" and graph.written(eqn).primitive.name in PRODUCTS):
        return Occurrence("matmuls", _OF_PRODUCTS.get(name, "linear"), (eqn,))
    if name == "reduce_sum" and (softmax := graph.analysis(softmax_at, eqn)):
        return Occurrence(*_OF_PURPOSES[softmax.purpose], (eqn, softmax.exp))
    if name in ROOTS and (root := graph.analysis(root_at, eqn)):
        return Occurrence("norms", "rms_norm", (eqn, root.sums[0], root.division))
    return None


def why_left(site: Occurrence) -> str:
    """If no pattern has a reason."""
    if site.op == "softmax":
        return "no op takes a softmax that is neither attention nor a loss, so it runs in float32"
    if site.steps[0].primitive.name == "reduce_sum" and site.kind == "matmuls":
        return "it only pairs up vectors, so there is nothing to gain"
    return "another fused op has taken one of its steps"


def _why_no_product(call: Equation | None) -> str:
    if call is None:
        return "no matmul here makes its input: put both in one checkpoint, loop, branch or shard_map"
    if is_call(call, Call.CUSTOM_RULE):
        return "its input comes from a function with a derivative rule of its own"
    return f"its input comes out of a {call.primitive.name}: move the matmul out of that, or the softmax in"


def each_reading(
    graph: Graph, total: Equation, purpose: Purpose, matches: Callable[[list[Equation]], Iterator[Match]]
) -> Iterator[Match | Miss]:
    """The `matches` along each path from a product, if this is the sum of such a softmax."""
    softmax = graph.analysis(softmax_at, total)
    if not softmax or softmax.purpose is not purpose:
        return
    for path in softmax.paths:
        try:
            yield from matches(path)
        except UnlikeError as error:
            yield Miss(error.at, str(error))
    if not softmax.paths:
        yield Miss(total, _why_no_product(softmax.call and softmax.call[0]))
