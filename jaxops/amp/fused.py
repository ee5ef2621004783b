"""Has a jaxpr fused under autocast's rules, and runs each match in the dtypes that they give."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import numpy as np

from jaxops import dispatch
from jaxops.amp import lists
from jaxops.amp.blocks import BlockCaster
from jaxops.amp.calls import Interpret, is_left_alone
from jaxops.amp.eight_bits import reasons_among, recipe_for, spared_scope, why_op_is_spared
from jaxops.amp.equations import as_operand, product_out_dtype, request_scope
from jaxops.amp.plan import plan_of
from jaxops.amp.regions import region_of
from jaxops.amp.requests import Origin, Request
from jaxops.amp.rules import Rules
from jaxops.amp.values import Value
from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32, common_dtype
from jaxops.dispatch.sharding import placed_like
from jaxops.fusion.annotations import Annotations
from jaxops.fusion.pattern import Match, Miss
from jaxops.fusion.rewrite import rewritten
from jaxops.fusion.scopes import Fusion, TiledFusion, fused_scope
from jaxops.ir.jaxprs import Equation, Program
from jaxops.recipe import Recipe


def _epilogue(match: Match) -> Equation | None:
    """A step after its last product that computes something."""
    tail = itertools.takewhile(lambda step: step.primitive.name not in lists.PRODUCTS, reversed(match.steps))
    return next((step for step in tail if step.primitive.name not in lists.MOVES), None)


def _policy_saves(rules: Rules, eqn: Equation) -> bool:
    if not rules.checkpoint_policy:
        return False
    verdict = rules.checkpoint_policy(eqn.primitive, *(var.aval for var in eqn.invars), **eqn.params)
    return verdict is not False and verdict is not jax.ad_checkpoint.Recompute


def _products(match: Match) -> list[Equation]:
    return [step for step in match.steps if step.primitive.name in lists.PRODUCTS]


def _is_saved(rules: Rules, match: Match) -> bool:
    """Whether a checkpoint around it saves its last product, unless the match never stores one so large."""
    return any(
        any(var.aval.size == last.outvars[0].aval.size for var in match.results.values())
        and _policy_saves(rules, last)
        for last in _products(match)[-1:]
    )


def fused(rules: Rules, jaxpr: Any) -> Program:
    def why_kept(eqn: Equation) -> str | None:
        if region := region_of(eqn):
            return f"{eqn.primitive.name} is inside {region}"
        name = lists.listed_name(eqn)
        return f"{name} is listed in full or low" if name in rules.kept_apart else None

    def objection(match: Match, annotations: Annotations) -> Miss | None:
        for each in () if match.follows_requests else match.steps:
            if (request := plan_of(each).request) not in (None, Request.ROUTER):
                return Miss(each, request.value)
        if match.skips_rounding and not rules.casts:
            return Miss(match.steps[-1], "it rounds to 16 bits on the way, which a float32 policy keeps")
        if listed := next((name for name in match.absorbs if name in rules.kept_apart), None):
            return Miss(match.steps[-1], f"{listed} is listed in full or low")
        if name := next((eqn for eqn in annotations.unstored if _policy_saves(rules, eqn)), None):
            return Miss(
                name, f"the checkpoint's policy saves {name.params['name']!r}, which the op would never store"
            )
        if match.source is None and _is_saved(rules, match) and (step := _epilogue(match)):
            return Miss(
                step,
                "the checkpoint's policy saves the matmul, which takes less memory without what follows",
            )
        return None

    return rewritten(
        jaxpr,
        why_kept,
        objection,
        is_left_alone,
        rules.is_differentiated,
        rules.backward,
        not rules.is_inside_block,
    )


@dataclasses.dataclass(frozen=True)
class _MatchAutocast:
    """See `fusion.pattern.Autocast`."""

    interpret: Interpret
    rules: Rules
    match: Match
    operands: Mapping[str, Value]
    annotations: Annotations
    kinds: Mapping[str, int] | None

    @property
    def casts(self) -> bool:
        return self.rules.casts

    @property
    def level(self) -> str:
        return self.rules.level

    @property
    def has_wide_cotangent(self) -> bool:
        plan = plan_of(self.match.steps[-1])
        is_operand = plan.uses[0].products == 1 and any(origin.follows_product for origin in plan.origins)
        return self.rules.has_chains and not is_operand

    @property
    def floats(self) -> list[str]:
        return [name for name, value in self.operands.items() if value.is_castable]

    def is_low(self, name: str) -> bool:
        return name in self.rules.low

    def is_full(self, name: str) -> bool:
        return name in self.rules.full

    def dtype(self, name: str, *inputs: str | np.dtype) -> np.dtype:
        values = [
            self.operands[each] if isinstance(each, str) else Value(np.zeros((), each)) for each in inputs
        ]
        return self.rules.dtype(name, values)

    def is_activation(self, operand: str) -> bool:
        origins = _rounded_reads(self.match, operand)
        return self.rules.has_chains and bool(origins) and origins[0].follows_product

    def operand_dtype(self, product: Equation) -> np.dtype:
        request = plan_of(product).request
        if not self.casts or (request and request.keeps_operands):
            return common_dtype(*(var.aval.dtype for var in product.invars))
        return self.dtype(product.primitive.name)

    def recipe(self, product: Equation) -> Recipe | None:
        return recipe_for(self.rules, product)

    def product_result(self, product: Equation) -> np.dtype:
        return product_out_dtype(self.rules, product, self.dtype(product.primitive.name))

    def caster(self, inputs: Sequence[str], steps: Sequence[Equation]) -> BlockCaster:
        sources = {name: (self.match.operands[name], self.operands[name].role) for name in inputs}
        results = list(self.match.results.values())
        return BlockCaster.of(self.interpret, self.rules, inputs, sources, steps, results)

    def apply(self, op: dispatch.Op, operands: Arrays, saved_bytes: int = 0) -> Arrays:
        assert self.rules.settings is not None
        if self.rules.has_chains:
            op = dispatch.Op.in_dtype(op, self._result_dtype())
        if self.rules.is_in_loop:
            op = op.in_loop()
        if self.annotations.op_names:
            op = dataclasses.replace(op, checkpoint_names=tuple(self.annotations.op_names))
        request = next(filter(None, (plan_of(step).request for step in self.match.steps)), None)
        match = self.match
        fields = op.name, match.activation, match.bias, 1
        fusion = Fusion(*fields) if match.source is None else TiledFusion(*fields, match.source, saved_bytes)
        replaced = {"matmuls": len(_products(match))} if self.kinds is None else self.kinds
        own_reason = self.rules.recipe and why_op_is_spared(op.name)
        reasons = [own_reason] if own_reason else reasons_among(self.rules, match.steps)
        # A block's steps have their own requests.
        with (
            request_scope(request if self.kinds is None else None),
            spared_scope(reasons),
            fused_scope(fusion, replaced),
        ):
            return dispatch.apply(self.rules.settings, op, operands)

    def _result_dtype(self) -> np.dtype:
        rules, steps = self.rules, self.match.steps
        if not rules.backward and all(use.only_feeds_products for use in plan_of(steps[-1]).uses):
            return rules.half
        products = _products(self.match)
        if _is_saved(rules, self.match):
            return self.product_result(products[-1])
        # Where the program itself rounds the last product, and nothing follows, no precision is lost.
        return steps[-1].outvars[0].aval.dtype if products and not _epilogue(self.match) else FLOAT32


def _rounded_reads(match: Match, operand: str) -> list[Origin]:
    """Its origin at each of the match's products that read it, unless another step reads it too."""
    origins = []
    for step in match.steps:
        for var, origin, read in zip(step.invars, plan_of(step).origins, plan_of(step).reads, strict=True):
            if var is match.read_as.get(operand, match.operands[operand]):
                if step.primitive.name not in lists.PRODUCTS or not read.products:
                    return []
                origins.append(origin)
    return origins


def run_fused(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    match: Match = eqn.params["match"]
    annotations: Annotations = eqn.params["annotations"]
    operands = dict(zip(match.operands, values, strict=True))
    arrays = {name: value.array for name, value in operands.items()}
    for name, value in operands.items():
        if len(origins := _rounded_reads(match, name)) == 1:
            arrays[name] = as_operand(rules, value, origins[0])
    arrays = {name: annotations.on_operand(name, array) for name, array in arrays.items()}
    results = match.run(
        _MatchAutocast(interpret, rules, match, operands, annotations, eqn.params["kinds"]), arrays
    )
    return [
        Value(annotations.on_result(name, placed_like(results[name], var.aval)))
        for name, var in match.results.items()
    ]
