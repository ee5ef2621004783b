"""A product whose softmax weighs the rows of another array."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import jax
from jax import Array

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.pattern import Match, Miss, Pattern, with_terms
from jaxops.fusion.patterns.attention.call import AttentionCall, precision_of
from jaxops.fusion.patterns.attention.masks import masks_of
from jaxops.fusion.patterns.attention.roles import Roles, possible_roles, without_repeats
from jaxops.fusion.sites import each_reading
from jaxops.ir.axes import across
from jaxops.ir.conditions import Conditions, Weights
from jaxops.ir.graph import Graph, UnlikeError
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.softmax.finding import Purpose
from jaxops.ir.softmax.formula import Affine, Bias, MaskedFill, around_tanh
from jaxops.ir.softmax.reader import LSE, Form, Inputs, Quantity, Reader, Z
from jaxops.ir.terms import Term
from jaxops.ops.attention.scores import HIDING_BIAS


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mixed(Quantity):
    """The product of the exponentials with the values. It is attention once it is divided by their sum."""

    product: Equation
    values: Term


class _AttentionReader(Reader):
    def read(self, eqn: Equation, inputs: Inputs) -> Quantity | None:
        own = next(filter(None, inputs))
        if eqn.primitive.name == "dot_general" and not all(inputs):
            if own.form is not Form.EXP or not own.is_large or isinstance(own, _Mixed):
                return None
            *layouts, out = across(eqn, side := int(inputs[0] is None), own.layout)
            layout = layouts[1 - side]
            assert out and layout
            values = Term(self.graph, eqn.invars[1 - side], layout)
            found: Quantity | None = _Mixed(out, own.terms, Form.EXP, own.weights, product=eqn, values=values)
        else:
            found = super().read(eqn, inputs)
        mixed = next((each for each in inputs if isinstance(each, _Mixed)), None)
        if mixed and not (
            isinstance(found, _Mixed)
            and found.form is Form.EXP
            and found.weights.terms == mixed.weights.terms
        ):
            return None
        is_done = isinstance(found, _Mixed) and found.terms == {Z: 1, LSE: -1}
        return replace(found, form=Form.FINAL) if found and is_done else found

    def result(self) -> tuple[Var, _Mixed]:
        for var, value in self.known.items():
            if isinstance(value, _Mixed) and value.form is Form.FINAL:
                if value.layout.is_sliced or self.layout.is_sliced:
                    raise UnlikeError(
                        value.product, "the scores or the weights are sliced: slice the queries or keys"
                    )
                return var, value
        weighing = (eqn for eqn in self.strangers if self.graph.places[eqn] > self.graph.places[self.total])
        at = next(weighing, self.total)
        if at is self.total or at.primitive.name == "div":
            raise UnlikeError(at, "the exponentials are not divided by each row's own sum")
        raise UnlikeError(at, f"{at.primitive.name} changes the weights, where only masks and factors may")


def _narrow(term: Term) -> tuple[Term, float]:
    """Before any widening and constant factors, and their product."""
    factor, seen = 1.0, term
    while (source := next((each for each in seen.sources() if each.dtype != FLOAT32), None)) is None:
        inputs = seen.inputs if seen.name in ("mul", "div") else []
        inputs = inputs[::-1] if seen.name == "mul" and inputs[1].number is None else inputs
        if not inputs or not (number := inputs[1].number) or not math.isfinite(number):
            return term, 1.0
        seen, factor = inputs[0], factor * (number if seen.name == "mul" else 1 / number)
    return (source, factor) if source.var.aval.size == term.var.aval.size else (term, 1.0)


def _scale_and_cap(reader: Reader) -> tuple[float, float | None, Weights, Affine]:
    """Also what else multiplies the product, and the stages that have the masks and biases."""
    first, *capped = around_tanh(reader.formula)
    if not capped:
        return first.scale, None, first.weights, first
    last = capped[-1]
    if len(capped) > 1 or first.masks or first.offset_terms() or not last.weights.is_constant:
        raise UnlikeError(
            reader.total,
            "the op caps the scores once: put biases and masks after the tanh, and a traced scale before",
        )
    return first.scale * last.scale, abs(last.scale), first.weights, last


def _placed(
    weights: Weights, roles: Roles, names: tuple[str, str], at: Equation, what: str
) -> dict[str, Weights]:
    """What varies along the keys goes to the first of the names, and the rest to the second."""
    of_keys, rest = weights.split(roles.keys)
    if of_keys.spans(roles.queries + roles.group):
        raise UnlikeError(
            at, f"a factor of the {what} differs for each query and key: use a boolean mask or a bias"
        )
    return dict(zip(names, (of_keys, rest), strict=True))


def _cleared(affine: Affine, kept: Conditions) -> Affine | None:
    """With fills of -inf, if masked keys' weights are set to 0. That matters only in a row with no others."""
    if not affine.masks or not set(affine.conditions) <= set(kept):
        return None
    stages = list(itertools.dropwhile(lambda stage: isinstance(stage, Weights), affine.stages))
    if all(isinstance(stage, MaskedFill) and stage.fill <= HIDING_BIAS for stage in stages):
        return Affine(stages=(MaskedFill(affine.conditions, -math.inf),))
    later = Affine(stages=affine.stages[affine.stages.index(affine.masks[0]) :])
    return (
        affine if later.weights.is_constant and {mask.fill for mask in later.masks} == {-math.inf} else None
    )


def _match(graph: Graph, path: list[Equation]) -> Iterator[Match]:
    reader = _AttentionReader(graph, path)
    out, mixed = reader.result()
    products = reader.product, mixed.product
    for var in (*mixed.product.invars, *mixed.product.outvars):
        reader.check_type(mixed.product, var)
    query, key = reader.factors[:: -1 if reader.factors[0].spans(reader.keys) else 1]
    read = {"query": query.var, "key": key.var, "value": mixed.values.var}
    scale, cap, score_weights, affine = _scale_and_cap(reader)
    (narrow_query, first), (narrow_key, second) = _narrow(query), _narrow(key)
    if narrow_query.dtype == narrow_key.dtype != FLOAT32:
        query, key, scale = narrow_query, narrow_key, scale * first * second
    factors = dict(zip(read, (query, *without_repeats(query, key, mixed.values)), strict=True))

    kept = mixed.weights.conditions
    if reader.summed:
        if not set(reader.summed) <= set(kept):
            raise UnlikeError(reader.total, "a mask hides terms of the softmax's sum, but not their weights")
        affine = affine.then(MaskedFill(reader.summed, -math.inf))
    if cleared := _cleared(affine, kept):
        kept, affine = tuple(each for each in kept if each not in affine.conditions), cleared
    options = possible_roles(factors, reader.keys, mixed.layout, mixed.product)
    masks = min((masks_of(affine, roles) for roles in options), key=lambda masks: masks.stored)
    if masks.roles.merges_shards:
        raise UnlikeError(reader.product, "the op would have to merge a sharded axis with another")
    keep_scale = abs(mixed.weights.scale)
    others = replace(mixed.weights, scale=mixed.weights.scale / keep_scale, conditions=())
    weights = _placed(score_weights, masks.roles, ("key", "query"), reader.total, "scores")
    weights |= _placed(others, masks.roles, ("value", "out"), mixed.product, "weights")
    call = AttentionCall(
        products,
        precision_of(products),
        factors,
        weights,
        scale,
        cap,
        masks,
        kept,
        keep_scale,
        cleared is not None,
        mixed.layout,
    )
    steps = reader.steps_to(out)
    yield Match(
        steps=steps,
        **with_terms({name: term.var for name, term in factors.items()}, call.terms, call.run),
        read_as=read,
        results={"out": out},
        absorbs=("dot_product_attention",),
        skips_rounding=any(step.outvars[0].aval.dtype != FLOAT32 for step in steps),
        follows_requests=True,
        bias=any(isinstance(stage, Bias) for stage in masks.offsets.stages),
    )


def _find(graph: Graph, total: Equation) -> Iterator[Match | Miss]:
    return each_reading(graph, total, Purpose.ATTENTION, functools.partial(_match, graph))


def _masked_softmax(x: Array) -> Array:
    return jax.nn.softmax(x, where=x > 0)


PATTERN = Pattern("dot_product_attention", _find, (jax.nn.softmax, _masked_softmax), ("reduce_sum",))
