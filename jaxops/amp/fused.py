"""Has a jaxpr fused under autocast's rules, and runs each match in the dtypes that they give."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops import dispatch
from jaxops.amp import lists
from jaxops.amp.calls import is_left_alone
from jaxops.amp.equations import product_out_dtype
from jaxops.amp.rules import Rules
from jaxops.amp.values import Value
from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import varying_axes
from jaxops.fusion.pattern import Match
from jaxops.fusion.rewrite import Program, rewritten
from jaxops.fusion.scopes import fused_scope
from jaxops.jaxprs import Equation
from jaxops.settings import FULL_PRECISION_SCOPE


def fused(rules: Rules, jaxpr: Any) -> Program:
    def why_kept(eqn: Equation) -> str | None:
        if FULL_PRECISION_SCOPE in str(eqn.source_info.name_stack):
            return f"{eqn.primitive.name} is inside full_precision()"
        name = lists.listed_name(eqn)
        return f"{name} is listed in full or low" if name in rules.kept_apart else None

    return rewritten(jaxpr, why_kept, rules.kept_apart, is_left_alone)


@dataclasses.dataclass(frozen=True)
class _Autocast:
    """See `fusion.pattern.Autocast`."""

    rules: Rules
    match: Match
    operands: Mapping[str, Value]

    @property
    def casts(self) -> bool:
        return self.rules.casts

    @property
    def level(self) -> str:
        return self.rules.level

    def is_low(self, name: str) -> bool:
        return name in self.rules.low

    def is_full(self, name: str) -> bool:
        return name in self.rules.full

    def dtype(self, name: str, *inputs: str | np.dtype) -> np.dtype:
        values = [
            self.operands[each] if isinstance(each, str) else Value(np.zeros((), each)) for each in inputs
        ]
        return self.rules.dtype(name, values)

    def product_result(self, product: Equation) -> np.dtype:
        return product_out_dtype(self.rules, product, self.dtype("dot_general"))

    def apply(self, op: dispatch.Op, operands: Arrays) -> Arrays:
        assert self.rules.fusion is not None
        with fused_scope(op.name, self.match.activation, self.match.bias):
            return dispatch.apply(self.rules.fusion, op, operands)


def _placed_like(array: Array, aval: Any) -> Array:
    if missing := aval.manual_axis_type.varying - varying_axes(array):
        array = lax.pcast(array, tuple(sorted(missing, key=str)), to="varying")
    if jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    return array


def run_fused(rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    match: Match = eqn.params["match"]
    operands = dict(zip(match.operands, values, strict=True))
    results = match.run(
        _Autocast(rules, match, operands), {name: value.array for name, value in operands.items()}
    )
    return [Value(_placed_like(results[name], var.aval)) for name, var in match.results.items()]
