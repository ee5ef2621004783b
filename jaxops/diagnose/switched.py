"""Autocast's program in float32, with a switch wherever it rounds to 16 bits.

With every switch on it computes what autocast does, and with every one off, what float32 does.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxops.amp import lists
from jaxops.amp.product import product_p
from jaxops.amp.values import CAST_SCOPE
from jaxops.base.dtypes import FLOAT32, FORCED_ROUNDINGS
from jaxops.diagnose.layers import ModelOp, Rounding
from jaxops.diagnose.loops import Opened
from jaxops.diagnose.sites import CallContext, Sites
from jaxops.diagnose.steps import Atom, Block, Step, Watch, is_half
from jaxops.dispatch.batching import vectorised
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.dispatch.packed import as_read_by, folded
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, Program, is_castable, opened

_FORCED = {function.__name__: dtype for dtype, function in FORCED_ROUNDINGS.items()}
# Their results are among their operands' values, so there is nothing to round.
_EXACT = lists.MOVES | lists.SELECTIONS | lists.COMPARISONS | {
    "abs", "concatenate", "cummax", "cummin", "dynamic_update_slice", "gather", "max", "min", "neg",
    "optimization_barrier", "pad", "reduce_window_max", "reduce_window_min", "select_n", "stack",
}  # fmt: skip


@functools.lru_cache(maxsize=256)
def _in_plain_jax(call: Any, avals: tuple[Any, ...]) -> Any:
    """A kernel rounds where its stage's XLA form does."""

    def function(*arrays: Any) -> list[Any]:
        operands = dict(zip(call.names, arrays, strict=True))
        results = vectorised(
            lambda each: call.stage.xla(as_read_by(None, folded(each, call.packings))), call.maps, operands
        )
        return [results[name] for name in call.stage.results]

    return jax.make_jaxpr(function)(*avals)


class Switched(Opened):
    def __init__(self, program: Program, sites: Sites, trained: Sequence[int]) -> None:
        self.sites, self._trained = sites, trained
        self.roundings: list[Rounding] = []  # In the order of their steps.
        self.origins: dict[Atom, int] = {}  # The trained input that a value is a copy of.
        self._behind: dict[Atom, tuple[Rounding, ...]] = {}  # Those that a value comes straight from.
        self._casts: dict[tuple[Any, ...], Rounding] = {}
        self._op: ModelOp | None = None
        super().__init__(program)
        # A chain saves the copy that a product reads.
        owners = {each.source: each.layer for each in self.roundings if each.is_operand}
        for each in self.roundings:
            if each.is_spare:
                each.layer = owners.get(each.source, each.layer)

    def begin(self) -> None:
        self.origins = {self.inputs[1 + place]: place for place in self._trained}

    def same(self, source: Atom, result: int) -> None:
        super().same(source, result)
        if source in self.origins:
            self.origins[result] = self.origins[source]
        if source in self._behind:
            self._behind[result] = self._behind[source]

    def block(self, *arguments: Any) -> Block:
        around, self._casts = self._casts, {}  # Nothing outside can read its values.
        block = super().block(*arguments)
        self._casts = around
        return block

    def _round(
        self, value: Atom, dtype: np.dtype, layer: ModelOp, context: CallContext, is_spare: bool = False
    ) -> int:
        key = (value, dtype, layer.site)
        if key not in self._casts:
            (result,) = self.new(1)
            self.steps.append(Step(Watch(dtype), (value,), (result,)))
            self.same(value, result)
            self.roundings.append(Rounding(layer, dtype, value, result, context.loops, is_spare))
            self._casts[key], self._behind[result] = self.roundings[-1], (self.roundings[-1],)
        return self._casts[key].result

    def _layer(self, eqn: Equation, context: CallContext) -> ModelOp:
        return self._op or ModelOp(self.sites.of(context), context, eqn.primitive.name)

    def _product_layer(self, name: str, inputs: Sequence[Atom], context: CallContext) -> ModelOp:
        """It takes over the casts that were made for it. A backward product reads its forward one's."""
        site, behind = (
            self.sites.of(context),
            [each for atom in inputs for each in self._behind.get(atom, ())],
        )
        earlier = (each.layer for each in behind if each.is_operand and each.site == site)
        layer = next(earlier, None) or ModelOp(site, context, name)
        parameter = next((self.origins[atom] for atom in inputs if atom in self.origins), None)
        if None not in (parameter, layer.parameter) and parameter != layer.parameter:
            layer = ModelOp(site, context, name)
        layer.parameter = layer.parameter if parameter is None else parameter
        for each in behind:
            is_its_own = each.site == site and each.layer.name == "convert_element_type"
            if each.is_spare or is_its_own:
                each.layer, each.is_spare = layer, False
        return layer

    def _operand(self, value: Atom, dtype: Any, layer: ModelOp, context: CallContext) -> Atom:
        """A product rounds its operands, whatever the op before it does."""
        if not is_half(dtype):
            return value
        behind = self._behind.get(value, ())
        if not behind or any(each.site != layer.site for each in behind):
            value = self._round(value, dtype, layer, context)
        for each in self._behind[value]:
            each.is_operand = True
            if each.layer.name == "convert_element_type":  # The copy that is saved for the backward.
                each.layer = layer
        return value

    def _ours(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        if eqn.primitive is kernel_p:
            call = eqn.params["call"]
            name, body = (
                call.stage.name.removesuffix("_forward").removesuffix("_backward"),
                _in_plain_jax(call, tuple(var.aval for var in eqn.invars)),
            )
        else:
            name, body = eqn.params["product"].primitive.name, eqn.params["jaxpr"]
        around = self._op
        self._op = around or self._product_layer(name, inputs, context)
        self._op.is_fused |= eqn.primitive is kernel_p
        results = self.inline(body, inputs, context._replace(is_in_op=True))
        self._op = around
        return results

    def _convert(self, eqn: Equation, value: Atom, context: CallContext) -> Atom:
        if (sharding := eqn.params["sharding"]) is not None and not sharding.mesh.empty:
            (placed,) = self.bind(eqn, [value], {"new_dtype": FLOAT32})
            self.same(value, placed)
            value = placed
        return self._cast(eqn, value, eqn.params["new_dtype"], context)

    def _cast(self, eqn: Equation, value: Atom, dtype: np.dtype, context: CallContext) -> Atom:
        behind = self._behind.get(value, ())
        if not is_half(dtype) or (len(behind) == 1 and behind[0].dtype == dtype):
            return value
        is_spare = not context.is_in_op and CAST_SCOPE in context.scopes
        return self._round(value, dtype, self._layer(eqn, context), context, is_spare)

    def equation(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        if is_call(eqn, Call.JIT) and (dtype := _FORCED.get(eqn.params["name"])) is not None:
            # In shard_map, JAX may move its constants to a call of their own, and pass them in.
            body = opened(body_of(eqn))
            for step in body.eqns:
                if step.primitive.name == "reduce_precision":
                    return [self._cast(eqn, inputs[body.invars.index(step.invars[0])], dtype, context)]
        return super().equation(eqn, inputs, context)

    def primitive(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        name, params = eqn.primitive.name, eqn.params
        if eqn.primitive is op_p:
            return self.inline(params["jaxpr"], inputs, context)
        if eqn.primitive in (product_p, kernel_p):
            return self._ours(eqn, inputs, context)
        dtypes = [getattr(var.aval, "dtype", None) for var in (*eqn.invars, *eqn.outvars)]
        if name == "convert_element_type" and all(is_castable(v.aval) for v in (*eqn.invars, *eqn.outvars)):
            return [self._convert(eqn, inputs[0], context)]
        is_known = name in lists.KNOWN | _EXACT or name == "convert_element_type"
        if not is_known or isinstance(params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return self.bind(eqn, inputs)
        changes: dict[str, Any] = {key: FLOAT32 for key, value in params.items() if is_half(value)}
        if name in lists.PRODUCTS:  # An accelerator would round float32 operands too.
            changes["precision"] = (lax.Precision.HIGHEST,) * 2
        if not any(map(is_half, dtypes)) or name in _EXACT:
            return self.bind(eqn, inputs, changes)
        return self._rounded(eqn, inputs, changes, context)

    def _rounded(
        self, eqn: Equation, inputs: list[Atom], changes: Any, context: CallContext
    ) -> Sequence[Atom]:
        name, layer = eqn.primitive.name, self._layer(eqn, context)
        if name in lists.PRODUCTS:
            layer = self._op or self._product_layer(name, inputs, context)
            inputs = [
                self._operand(x, var.aval.dtype, layer, context)
                for x, var in zip(inputs, eqn.invars, strict=True)
            ]
        if eqn.params.get("update_jaxpr") is not None:
            if name == "scatter":  # Only `.at[].apply` gives this one a jaxpr.
                return self.bind(eqn, inputs)
            changes["update_jaxpr"] = _combiner(name)
        # A sum of cotangents is made for the product that reads it, as are the casts before it.
        spare = [
            each for x in inputs for each in self._behind.get(x, ()) if each.is_spare and name == "add_any"
        ]
        results: list[Atom] = []
        for value, var in zip(self.bind(eqn, inputs, changes), eqn.outvars, strict=True):
            if is_half(var.aval.dtype):
                value = self._round(value, var.aval.dtype, layer, context, is_spare=name == "add_any")
                self._behind[value] += tuple(spare)
            results.append(value)
        return results


@functools.cache
def _combiner(scatter: str) -> Any:
    """How it combines two float32 elements."""
    return jax.make_jaxpr(getattr(lax, scatter.removeprefix("scatter-")))(np.float32(0), np.float32(0)).jaxpr
