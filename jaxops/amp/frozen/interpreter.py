"""Traces autocast for ordinary arrays, and then runs what it made on the quantised ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jaxops.amp.frozen.calls import THROUGH
from jaxops.amp.frozen.deferred import at_each_pass, deferred, is_lazy, low_rank_terms, made, makes_a_weight
from jaxops.amp.frozen.lookups import looked_up
from jaxops.amp.frozen.views import as_matrix, viewed
from jaxops.amp.nnx_state import Caller, as_tree
from jaxops.amp.product import product_p
from jaxops.base import compat
from jaxops.base.dtypes import common_dtype
from jaxops.base.packed import QuantizedArray, guarded, is_packed, type_of
from jaxops.base.paths import path_name
from jaxops.base.settings import current_settings
from jaxops.dispatch.op_call import apply, op_p
from jaxops.dispatch.sharding import placed_like
from jaxops.fusion.patterns.linear.alone import as_linear
from jaxops.ir import jaxprs
from jaxops.ir.calls import call_kind
from jaxops.ir.jaxprs import Equation, is_castable, opened
from jaxops.ir.tracing import is_array, trace


def _in_our_op(eqn: Equation, inputs: list[Any]) -> list[Any] | None:
    call = eqn.params["call"]
    operands = call.operands(inputs)
    lazy = {name: each for name, each in operands.items() if is_lazy(each)}
    if not (call.op.takes_packed and all(map(is_packed, lazy.values()))):
        return None
    operands |= {
        name: made(each)
        for name, each in lazy.items()
        if not call.op.rounds(name) or each.ndim < 2 + sum(name in mapped for mapped in call.maps)
    }
    results = apply(call.settings, call.op, operands, call.maps).values()
    return [placed_like(result, var.aval) for result, var in zip(results, eqn.outvars, strict=True)]


def _in_linear(eqn: Equation, inputs: list[Any]) -> list[Any] | None:
    """A matmul that wasn't fused, with one quantised operand that is a matrix once its axes are merged."""
    side, out = int(is_lazy(inputs[1])), eqn.outvars[0].aval
    if eqn.primitive is product_p:
        product = eqn.params["product"]
        primitive, params, compute = product.primitive, dict(product.params), product.half
    else:
        primitive, params, compute = (
            eqn.primitive,
            eqn.params,
            common_dtype(*(var.aval.dtype for var in eqn.invars)),
        )
    if primitive is not lax.dot_general_p or is_lazy(inputs[1 - side]) or not is_packed(inputs[side]):
        return None
    (summed, (batch, _)), precision = (
        params["dimension_numbers"],
        params.get("precision") or lax.Precision.DEFAULT,
    )
    is_ordinary = all(is_castable(var.aval) for var in (*eqn.invars, *eqn.outvars))
    if batch or not is_ordinary or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    if (matrix := as_matrix(inputs[side], summed[side])) is None:
        return None
    settings = current_settings(None)
    return [as_linear(settings, summed, inputs[1 - side], *matrix, side, out, compute, precision=precision)]


_IN_OUR_OPS = {op_p: _in_our_op, product_p: _in_linear, lax.dot_general_p: _in_linear}


def _follow(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    body = opened(jaxpr)
    terms = low_rank_terms(
        body.eqns, [var for var, each in zip(body.invars, inputs, strict=True) if is_lazy(each)]
    )

    def step(eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        lazy = [var for var, each in zip(eqn.invars, inputs, strict=True) if is_lazy(each)]
        if eqn in terms:
            return deferred(eqn, inputs)
        if not lazy:
            return jaxprs.bind(eqn, inputs)
        if found := viewed(eqn, inputs) or looked_up(eqn, inputs):
            return found
        if (kind := call_kind(eqn)) in THROUGH:
            found = THROUGH[kind](_follow, eqn, inputs)
        elif eqn.primitive in _IN_OUR_OPS:
            found = _IN_OUR_OPS[eqn.primitive](eqn, inputs)
        if found is not None:
            return found
        return deferred(eqn, inputs) if makes_a_weight(eqn, lazy) else at_each_pass(eqn, inputs)

    return jaxprs.evaluate(jaxpr, inputs, step)


def has_packed(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(map(is_packed, jax.tree.leaves((as_tree(fn), args, kwargs), is_packed)))


def run_on_packed(run: Caller, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`fn` may be a module, a method or a partial that holds some too."""
    structure: Any
    # Where one half of an Equinox model has an array, the other must have None.
    tree = jax.tree.map(
        lambda leaf: None if isinstance(leaf, QuantizedArray) and not is_packed(leaf) else leaf,
        (as_tree(fn), args, kwargs),
        is_leaf=lambda node: isinstance(node, QuantizedArray),
    )
    entries, structure = jax.tree.flatten_with_path(tree, is_packed)
    held = structure.children()[0].num_leaves
    given = {
        place: guarded(repr(path_name(keys[2:] or keys[1:])), leaf) if is_packed(leaf) else leaf
        for place, (keys, leaf) in enumerate(entries)
        if is_packed(leaf) or (place >= held and is_array(leaf))
    }

    def on_arrays(*arrays: Any) -> Any:
        replaced = dict(zip(given, arrays, strict=True))
        return run(*structure.unflatten(replaced.get(place, leaf) for place, (_, leaf) in enumerate(entries)))

    with compat.inspectable_calls():
        traced = trace(on_arrays, [type_of(each) if is_packed(each) else each for each in given.values()], {})
        return traced.rebuild(list(map(made, _follow(traced.jaxpr, list(given.values())))))
