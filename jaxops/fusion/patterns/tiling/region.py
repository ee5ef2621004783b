"""The steps from a product's large result to results of ordinary size."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator

import jax.numpy as jnp

from jaxops.fusion.patterns.tiling.flat import is_inexact, is_understood
from jaxops.ir import elementwise
from jaxops.ir.axes import MOVES
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var, element_count, variables

_MOST_STEPS, _MOST_GENERATING_STEPS, _MOST_TOTALS = 1024, 32, 8
_SLICES = ("dynamic_slice", "slice", "split")
# A slice with less than this part of the large value is of ordinary size.
THINNEST_SLICE = 16


def is_product(eqn: Equation) -> bool:
    return eqn.primitive.name == "dot_general"


def is_batched(product: Equation) -> bool:
    return bool(product.params["dimension_numbers"][1][0])


@dataclasses.dataclass(frozen=True)
class Span:
    """Its steps are in the program's order."""

    products: tuple[Equation, ...]  # Those that make a large value from ordinary ones.
    large: frozenset[Var]
    steps: tuple[Equation, ...]
    # Those that follow from the products. The others, which make masks and the like, run again in each block.
    owned: tuple[Equation, ...]
    results: tuple[Var, ...]
    total: Var | None = None  # The result that the loss seems to come from, if it is a scalar.
    tail: tuple[Equation, ...] = ()  # The small steps that were added to reach it.


class _Growth:
    def __init__(self, graph: Graph, product: Equation, is_barred: Callable[[Equation], bool]) -> None:
        self.graph, self.first, self._is_barred = graph, product, is_barred
        self.whole = element_count(product.outvars[0])
        self.products = [product]
        self.steps: set[Equation] = set()
        self.large: set[Var] = set()  # Those that follow from the products.
        self.given: set[Var] = set()  # And those that don't.

    def _is_large(self, eqn: Equation, var: Var) -> bool:
        size = element_count(var)
        if eqn.primitive.name in _SLICES:
            return size * THINNEST_SLICE > self.whole
        inputs = (element_count(each) for each in variables(eqn.invars) if each in self.large)
        return 2 * size > max(inputs, default=self.whole)

    def forward(self, starts: Iterable[Equation]) -> bool:
        """False if the large value is just a model's activation, or an op has it."""
        for eqn in (queue := list(starts)):
            self.steps.add(eqn)
            made = [var for var in eqn.outvars if var not in self.large and self._is_large(eqn, var)]
            is_layer = made and is_product(eqn) and eqn not in self.products and not is_batched(self.first)
            if is_layer or self._is_barred(eqn) or len(self.steps) > _MOST_STEPS:
                return False
            self.large.update(made)
            queue += [user for var in made for user in self.graph.users(var)]
        return True

    def may_copy(self, eqn: Equation | None) -> bool:
        return bool(
            eqn
            and is_understood(eqn)
            and not (eqn.effects or self.graph.why_kept(eqn) or self._is_barred(eqn))
        )

    def backward(self) -> list[Equation]:
        """Takes the steps that make its large inputs. Gives any new products among them."""
        found: list[Equation] = []
        for eqn in (queue := [eqn for eqn in self.steps if eqn not in self.products]):
            own = [
                var
                for var in variables((*eqn.invars, *eqn.outvars))
                if var in self.large or var in self.given
            ]
            size = max(map(element_count, own), default=self.whole)
            for var in variables(eqn.invars):
                if (
                    var in self.large
                    or var in self.given
                    or 2 * element_count(var) <= size
                    or is_product(eqn)
                ):
                    continue
                self.given.add(var)
                if self.may_copy(maker := self.graph.maker(var)) and maker:
                    self.steps.add(maker)
                    (found if is_product(maker) else queue).append(maker)
        self.products += found
        return found

    def between(self) -> list[Equation]:
        """The new steps on a way from one of its values back to one of its steps."""
        graph, steps = self.graph, self.steps
        first, last = (each(map(graph.places.__getitem__, steps)) for each in (min, max))
        reached = {var for eqn in self.owned() for var in eqn.outvars}
        inputs = [var for eqn in steps for var in variables(eqn.invars)]
        found = []
        for eqn in graph.leading_to(inputs, lambda var: first <= graph.place_of(var) <= last):
            sources = variables(eqn.invars)
            is_statistic = self.may_copy(eqn) and not is_product(eqn) and not self.given.isdisjoint(sources)
            if is_statistic or not reached.isdisjoint(sources):
                found += [] if eqn in steps else [eqn]
                reached.update(eqn.outvars if eqn not in steps or not is_statistic else ())
        return found

    def owned(self) -> list[Equation]:
        reached: set[Var] = set()
        found = []
        for eqn in sorted(self.steps, key=self.graph.places.__getitem__):
            if eqn in self.products or not reached.isdisjoint(variables(eqn.invars)):
                reached.update(eqn.outvars)
                found.append(eqn)
        return found

    def add_generators(self) -> None:
        """A mask that is made from far smaller arrays is cheaper to make for each block than to store."""
        graph = self.graph
        for var in {var for eqn in self.steps if not is_product(eqn) for var in variables(eqn.invars)}:
            if graph.maker(var) in self.steps:
                continue
            steps = graph.leading_to([var], lambda each: 4 * element_count(each) > element_count(var))  # noqa: B023
            made = {each for eqn in steps for each in eqn.outvars}
            inputs = (each for eqn in steps for each in variables(eqn.invars) if each not in made)
            if (
                len(steps) <= _MOST_GENERATING_STEPS
                and all(
                    eqn.primitive.name in (*elementwise.PRIMITIVES, *MOVES, "iota") and self.may_copy(eqn)
                    for eqn in steps
                )
                and all(4 * element_count(each) <= element_count(var) for each in inputs)
            ):
                self.steps.update(steps)

    def add_transposes(self) -> None:
        """`linear` reads a transposed weight where it lies."""
        weights = (var for eqn in self.products if not is_batched(eqn) for var in eqn.invars)
        makers = (self.graph.maker(var, "transpose") for var in weights if var.aval.ndim == 2)
        self.steps.update(eqn for eqn in makers if self.may_copy(eqn))

    def span(self, total: Var | None = None) -> Span:
        graph = self.graph
        for call in set(filter(None, map(graph.rule_around, self.steps))):
            inside = graph.nesting.equations(lambda _: True, call.steps)
            made = (
                graph.maker(var)
                for eqn in inside
                for each in (*graph.helpers.get(eqn, ()), eqn)
                for var in each.outvars
            )
            self.steps.update(filter(None, made))
        owned = self.owned()
        results = (
            var
            for eqn in owned
            for var in eqn.outvars
            if var is total
            or var in graph.outputs
            or any(user not in self.steps for user in graph.users(var))
        )
        steps = sorted(self.steps, key=graph.places.__getitem__)
        return Span(
            tuple(self.products), frozenset(self.large), tuple(steps), tuple(owned), tuple(results), total
        )


def span_from(graph: Graph, product: Equation, is_barred: Callable[[Equation], bool]) -> Span | None:
    """None if it takes a step that is barred."""
    growth, new = _Growth(graph, product, is_barred), [product]
    while new:
        if not growth.forward(new):
            return None
        new = growth.backward() or growth.between()
    growth.add_generators()
    growth.add_transposes()
    return growth.span()


def with_totals(graph: Graph, span: Span, taken: Collection[Equation]) -> Iterator[Span]:
    """The span with the small steps from its results to a scalar, for each scalar that may be the loss.

    That one has more steps before it than the statistics that are logged beside it.
    """
    owned = set(span.owned)
    # For each value that can join, the steps that it needs.
    needs: dict[Var, frozenset[Equation]] = {}
    constant: set[Var] = set()
    barred: set[Var] = set()

    def note(eqn: Equation) -> None:
        sources = [var for var in variables(eqn.invars) if var in needs]
        needs.update(dict.fromkeys(eqn.outvars, frozenset([eqn]).union(*map(needs.__getitem__, sources))))
        is_constant = eqn.primitive.name == "stop_gradient" or (sources and constant.issuperset(sources))
        constant.update(var for var in eqn.outvars if is_constant or not is_inexact(var))

    for eqn in span.owned:
        note(eqn)
    limit = max(map(element_count, span.results), default=0)
    for eqn in graph.following(span.results, lambda var: True):
        if eqn in owned:
            continue
        if (
            is_understood(eqn)
            and not (is_product(eqn) or eqn in taken or eqn.effects or graph.why_kept(eqn))
            and barred.isdisjoint(variables(eqn.invars))
            and all(element_count(var) <= 2 * limit for var in eqn.outvars)
        ):
            note(eqn)
        else:
            barred.update(eqn.outvars)

    def may_be_total(var: Var) -> bool:
        is_real = not var.aval.shape and var not in constant and jnp.issubdtype(var.aval.dtype, jnp.floating)
        return is_real and (var in span.results or graph.maker(var) not in owned)

    scalars = filter(may_be_total, needs)
    for total in sorted(scalars, key=lambda var: -len(needs[var]))[:_MOST_TOTALS]:
        growth = _Growth(graph, span.products[0], lambda eqn: False)
        growth.products, growth.large, growth.steps = (
            list(span.products),
            set(span.large),
            {*span.steps, *needs[total]},
        )
        longer = growth.span(total)
        tail = tuple(eqn for eqn in longer.steps if eqn not in span.steps)
        yield dataclasses.replace(
            longer, tail=tail, results=tuple(dict.fromkeys([*longer.results, *span.results]))
        )
