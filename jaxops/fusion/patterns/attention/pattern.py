"""A product whose softmax weighs the rows of another array."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, common_dtype
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.attention.axes import Placed, arranged, new_layout
from jaxops.fusion.patterns.attention.conditions import Condition, conjuncts
from jaxops.fusion.patterns.attention.masks import Masks, masks_of
from jaxops.fusion.patterns.attention.path import (
    NotAttentionError,
    Reading,
    ScoresReader,
    has_exponentials,
    path_from,
)
from jaxops.fusion.patterns.attention.roles import (
    Factors,
    Roles,
    factors_of,
    partner,
    repeat_in,
    without_repeats,
)
from jaxops.ir.jaxprs import Equation
from jaxops.ops.attention.call import completed
from jaxops.ops.attention.rule import FACTORS
from jaxops.ops.attention.scores import DEFAULT_FILL, HIDING_BIAS, Band, Scores
from jaxops.ops.linear.arguments import make_layer

# They ask for what the op does anyway.
_OWN_ALGORITHMS = {
    BFLOAT16: lax.DotAlgorithmPreset.BF16_BF16_F32,
    FLOAT16: lax.DotAlgorithmPreset.F16_F16_F32,
    FLOAT32: lax.DotAlgorithmPreset.DEFAULT,
}
_PRECISIONS = [lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST]


def _precision(products: Sequence[Equation]) -> lax.Precision:
    """The highest that either asks for."""
    asked = [lax.Precision.DEFAULT]
    for product in products:
        precision = product.params["precision"]
        if not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            asked += precision if isinstance(precision, tuple) else [precision] * (precision is not None)
        elif any(precision != _OWN_ALGORITHMS[var.aval.dtype] for var in product.invars):
            raise NotAttentionError(product, "its precision names an algorithm")
    return max(asked, key=_PRECISIONS.index)


@dataclasses.dataclass(frozen=True)
class _AttentionCall:
    products: tuple[Equation, Equation]
    precision: lax.Precision
    reading: Reading
    factors: Factors
    roles: Roles
    masks: Masks
    kept: list[Condition]

    @property
    def placed(self) -> dict[str, Placed]:
        """The operands."""
        lists = {
            "bias": [bias for bias, _ in self.masks.biases],
            "mask": [condition.placed for condition in self.masks.conditions],
            "keep": [condition.placed for condition in self.kept],
        }
        named = {f"{name}{index}": each for name, found in lists.items() for index, each in enumerate(found)}
        return {name: getattr(self.factors, name) for name in FACTORS} | named

    def _inputs(self, operands: Arrays) -> Arrays:
        layouts = {name: placed.layout for name, placed in self.placed.items()}

        def plane(name: str, dtype: Any) -> Array:
            return arranged(jnp.asarray(operands[name]).astype(dtype), layouts[name], self.roles.scores)

        inputs = {
            name: arranged(operands[name], layouts[name], getattr(self.roles, name)) for name in FACTORS
        }
        if biases := self.masks.biases:
            terms = (plane(f"bias{index}", FLOAT32) * factor for index, (_, factor) in enumerate(biases))
            inputs["bias"] = functools.reduce(operator.add, terms)
        for name, conditions in (("mask", self.masks.conditions), ("keep", self.kept)):
            if conditions:
                tests = (plane(f"{name}{index}", bool) == each.truth for index, each in enumerate(conditions))
                inputs[name] = functools.reduce(operator.and_, tests)
        return inputs

    def run(self, autocast: Autocast, operands: Arrays) -> Arrays:
        reading, masks, inputs, second = self.reading, self.masks, self._inputs(operands), self.products[1]
        scores = Scores(
            layer=make_layer(common_dtype(*map(autocast.operand_dtype, self.products)), self.precision),
            scale=reading.scale,
            cap=reading.cap,
            fill=DEFAULT_FILL if masks.fill is None else masks.fill,
            band=functools.reduce(operator.and_, (Band(*band) for band in masks.bands), Band()),
            keep_scale=reading.keep_scale,
        )
        out_dtype = autocast.product_result(second) if autocast.casts else second.outvars[0].aval.dtype
        op, inputs = completed(scores, inputs, out_dtype=out_dtype)
        may_be_nan = (
            "keep" in inputs and op.scores.may_be_faint and (masks.fill == -math.inf or "bias" in inputs)
        )
        results = autocast.apply(dataclasses.replace(op, results=("out", "lse")[: 1 + may_be_nan]), inputs)
        out = results["out"]
        if may_be_nan:  # The weights of a row of -inf are NaN, unless they are all dropped.
            is_nan = jnp.isneginf(results["lse"]) & inputs["keep"].any(-1)
            out = jnp.where(is_nan.swapaxes(-1, -2)[..., None], math.nan, out)
        return {"out": arranged(out, self.roles.out, self.factors.out)}


def _read(graph: Graph, first: Equation, path: list[Equation], left: Placed) -> tuple[Reading, Factors]:
    right, layout = partner(first, 0, left.layout)
    reading = ScoresReader(graph, first, layout).read(path)
    return reading, factors_of(left, right, reading, path[-1])


def _read_without_repeats(graph: Graph, first: Equation, path: list[Equation]) -> tuple[Reading, Factors]:
    left = Placed(first.invars[0], new_layout(first.invars[0]))
    reading, factors = _read(graph, first, path, left)
    if repeat := repeat_in(graph, factors.key, set(factors.query.axes) - set(factors.size)):
        layout = tuple(repeat[1] if merged == repeat[:1] else merged for merged in left.layout)
        finer, split = _read(graph, first, path, left._replace(layout=layout))
        if found := without_repeats(graph, split):
            return finer, found
    return reading, without_repeats(graph, factors) or factors


def _match(graph: Graph, first: Equation, path: list[Equation]) -> Match:
    second = path[-1]
    for product in (first, second):
        for var in (*product.invars, *product.outvars):
            if not (fits_our_ops(var) and all(isinstance(size, int) and size for size in var.aval.shape)):
                raise NotAttentionError(product, f"fusion takes no {var.aval.str_short()}")
    reading, factors = _read_without_repeats(graph, first, path)
    read = {"query": factors.query.var, "key": first.invars[first.invars[0] is factors.query.var]}
    read["value"] = second.invars[second.invars[0] is reading.current.var]
    free = [axis for axis in factors.query.axes if axis not in factors.key.axes]
    masks = masks_of(graph, reading, free, HIDING_BIAS)
    roles = Roles.of(factors, masks.queries)
    if roles.merges_shards:
        raise NotAttentionError(first, "the op would have to merge a sharded axis with another")
    kept = [part for condition in reading.kept for part in conjuncts(graph, condition)]
    call = _AttentionCall((first, second), _precision((first, second)), reading, factors, roles, masks, kept)
    return Match(
        steps=[*reading.steps, second],
        operands={name: placed.var for name, placed in call.placed.items()},
        read_as=read,
        results={"out": second.outvars[0]},
        run=call.run,
        absorbs=("dot_product_attention",),
        skips_rounding=reading.rounds,
        follows_requests=True,
        bias=bool(masks.biases),
    )


def _find(graph: Graph, first: Equation) -> Iterator[Match | Miss]:
    """It starts from the scores, whose axes name all the others."""
    if (
        first.primitive.name == "dot_general"
        and graph.analysis(has_exponentials)
        and (path := path_from(graph, first))
    ):
        try:
            yield _match(graph, first, path)
        except NotAttentionError as error:
            yield Miss(error.at, str(error))


PATTERN = Pattern("dot_product_attention", _find, (jax.nn.softmax,))
