"""Autocast for one first-order equation: one of JAX's primitives, or one of our ops."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.amp import lists
from jaxops.amp.eight_bits import weight_side
from jaxops.amp.plan import plan_of
from jaxops.amp.product import half_product
from jaxops.amp.requests import REQUEST_SCOPE, Origin, Request
from jaxops.amp.rules import Rules
from jaxops.amp.values import Role, Value
from jaxops.base.dtypes import FLOAT32, common_dtype
from jaxops.dispatch.op import Op
from jaxops.dispatch.op_call import OpCall, apply, op_p
from jaxops.fusion.patterns.linear.alone import as_linear, matrix_order
from jaxops.ir import jaxprs
from jaxops.ir.jaxprs import Equation, is_castable


def unchanged(eqn: Equation, values: Sequence[Value]) -> list[Value]:
    """Runs the equation in the dtypes that it was traced with."""
    operands = [value.like(var.aval) for value, var in zip(values, eqn.invars, strict=True)]
    return [Value(result) for result in jaxprs.bind(eqn, operands)]


def _broadcast_then_cast(value: Value, result: Any, dtype: np.dtype) -> Any:
    """An op's own broadcast would have the gradient summed in `dtype`."""
    if not value.is_castable or value.role is Role.CONSTANT or value.aval.shape == result.shape:
        return value.to(dtype)
    sharding = result.sharding if result.sharding.mesh.explicit_axes else None
    axes = range(value.aval.ndim)
    return lax.broadcast_in_dim(value.to(FLOAT32), result.shape, axes, out_sharding=sharding).astype(dtype)


def _move(eqn: Equation, values: Sequence[Value]) -> list[Value]:
    source, *indices = values
    copies = eqn.primitive.name == "pvary" or eqn.outvars[0].aval.size != source.aval.size
    dtype = FLOAT32 if eqn.primitive.name in lists.COPIES and copies else source.aval.dtype
    results = jaxprs.bind(eqn, [source.to(dtype), *(index.array for index in indices)])
    return [Value(Value(result).to(source.aval.dtype), source.role) for result in results]


def _convert(eqn: Equation, value: Value) -> list[Value]:
    """A cast that the program asks for is obeyed."""
    old, new = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]
    if old == new:  # It only changes the weak type or the sharding.
        return [Value(jaxprs.bind(eqn, [value.array], new_dtype=value.aval.dtype)[0], value.role)]
    is_constant = new == FLOAT32 and value.role in (Role.CONSTANT, Role.MISFIT)
    return [Value(jaxprs.bind(eqn, [value.array])[0], value.role if is_constant else Role.DATA)]


def product_out_dtype(rules: Rules, eqn: Equation, dtype: np.dtype) -> np.dtype:
    """For a product whose operands are rounded to `dtype`."""
    asks_for_float32 = eqn.outvars[0].aval.dtype.itemsize > eqn.invars[0].aval.dtype.itemsize
    return FLOAT32 if asks_for_float32 or rules.backward or plan_of(eqn).request else dtype


def as_operand(rules: Rules, value: Value, origin: Origin) -> Any:
    """An activation is cast before its product, so that its gradient is a 16-bit result like any other.

    Anything else is cast inside, and its gradient never passes through 16 bits.
    """
    return value.to(rules.half) if rules.has_chains and origin.follows_product else value.array


def request_scope(request: Request | None) -> contextlib.AbstractContextManager[None]:
    """Tells `explain`."""
    return jax.named_scope(f"{REQUEST_SCOPE}{request.name}") if request else contextlib.nullcontext()


def _product(rules: Rules, eqn: Equation, values: Sequence[Value], dtype: np.dtype) -> list[Value]:
    plan = plan_of(eqn)
    with request_scope(plan.request):
        if plan.request and plan.request.keeps_operands:
            return unchanged(eqn, values)
        if dtype == FLOAT32 and not isinstance(
            eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
        ):
            return [
                Value(*jaxprs.bind(eqn, [value.to(dtype) for value in values], preferred_element_type=dtype))
            ]
        if dtype == FLOAT32:
            return unchanged(eqn, values)
        operands = [as_operand(rules, *each) for each in zip(values, plan.origins, strict=True)]
        return [
            Value(
                half_product(
                    eqn, operands, dtype, product_out_dtype(rules, eqn, dtype), settings=rules.settings
                )
            )
        ]


def in_8_bits(rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    """For an equation that the recipe takes."""
    assert rules.recipe and rules.settings
    if eqn.primitive is op_p:
        call = eqn.params["call"]
        call = dataclasses.replace(call, op=call.op.with_recipe(rules.recipe))
        if rules.casts:
            return our_op(rules, eqn, values, call)
        arrays = call.operands(value.array for value in values)
        return list(map(Value, apply(call.settings, call.op, arrays, call.maps).values()))
    operands = [as_operand(rules, *each) for each in zip(values, plan_of(eqn).origins, strict=True)]
    out_dtype = product_out_dtype(rules, eqn, rules.half) if rules.casts else eqn.outvars[0].aval.dtype
    compute = rules.half if rules.casts else common_dtype(*(var.aval.dtype for var in eqn.invars))
    side, summed = weight_side(eqn), eqn.params["dimension_numbers"][0]
    transpose_w = 0 not in summed[side]
    order, shape = matrix_order(operands[side].shape, summed[side], transpose_w)
    matrix, out = (
        lax.transpose(operands[side], order).reshape(shape),
        eqn.outvars[0].aval.update(dtype=out_dtype),
    )
    return [
        Value(
            as_linear(
                rules.settings,
                summed,
                operands[1 - side],
                matrix,
                transpose_w,
                side,
                out,
                compute,
                rules.recipe,
            )
        )
    ]


def primitive(rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    if eqn.primitive.name == "convert_element_type":
        return _convert(eqn, *values)
    floats = [value for value in values if value.is_castable]
    if not floats:
        results = unchanged(eqn, values)
        keeps_role = eqn.primitive.name in lists.MOVES and len(values) == 1
        return [Value(result.array, values[0].role) for result in results] if keeps_role else results
    name = lists.listed_name(eqn)
    if name not in lists.KNOWN or eqn.params.get("out_dtype") is not None:
        return unchanged(eqn, values)
    if name in lists.MOVES and name not in rules.low | rules.full and rules.level != "OD":
        return _move(eqn, values) if len(floats) == 1 and floats[0] is values[0] else unchanged(eqn, values)

    dtype = rules.dtype(name, floats)
    if name in lists.PRODUCTS:
        return _product(rules, eqn, values, dtype) if len(floats) == 2 else unchanged(eqn, values)
    if name in lists.LOOKUPS and eqn.params.get("update_jaxpr") and dtype != eqn.invars[0].aval.dtype:
        return _scatter(eqn, values, dtype)
    # A sum is taken in float32 even at O2, and so is the division that makes it a mean.
    is_mean = name == "div" and [value.role for value in floats] == [Role.DEFERRED, Role.CONSTANT]
    if dtype == rules.half and name not in rules.low and (name in lists.SUMS or is_mean):
        return [
            Value(result, Role.DEFERRED)
            for result in jaxprs.bind(eqn, [value.to(FLOAT32) for value in values])
        ]
    if name in lists.ELEMENTWISE and dtype != FLOAT32:
        operands = [_broadcast_then_cast(value, eqn.outvars[0].aval, dtype) for value in values]
    else:
        operands = [value.to(dtype) for value in values]
    return [Value(result) for result in jaxprs.bind(eqn, operands)]


def _scatter(eqn: Equation, values: Sequence[Value], dtype: np.dtype) -> list[Value]:
    """Its parameters include a jaxpr for the traced dtype, so it is built again."""
    scatter = getattr(lax, eqn.primitive.name.replace("-", "_"))
    if scatter is lax.scatter:  # Only `.at[].apply` gives this one a jaxpr.
        return unchanged(eqn, values)
    params = {key: value for key, value in eqn.params.items() if not key.startswith("update_")}
    return [Value(scatter(*(value.to(dtype) for value in values), **params))]


def our_op(rules: Rules, eqn: Equation, values: Sequence[Value], call: OpCall | None = None) -> list[Value]:
    """Our ops cast inside, so they are traced again with another dtype, on the operands as they are."""
    call = call or eqn.params["call"]
    if request := plan_of(eqn).request:
        with request_scope(request):
            return unchanged(eqn, values)
    operands = dict(zip(call.names, values, strict=True))
    # They take scalars of any size.
    floats = [
        value
        for name, value in operands.items()
        if value.is_castable and value.role is not Role.MISFIT and call.op.decides_dtype(name)
    ]
    dtype = rules.dtype(call.op.listed_as or call.op.name, floats) if floats else FLOAT32
    op = (call.op.in_loop() if rules.is_in_loop else call.op).in_dtype(dtype)
    if rules.has_chains and not all(use.only_feeds_products for use in plan_of(eqn).uses):
        op = Op.in_dtype(op, call.op.out_dtype)
    casts = call.op.takes_activations and dtype == rules.half
    arrays = {
        name: as_operand(rules, value, origin) if casts and call.op.rounds(name) else value.array
        for (name, value), origin in zip(operands.items(), plan_of(eqn).origins, strict=True)
    }
    return [
        Value(result)
        for result in apply(call.settings, op, call.operands(arrays.values()), call.maps).values()
    ]


def our_kernel(rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    """What our ops leave when `grad` is inside autocast. Their results keep their dtypes."""
    call = eqn.params["call"]
    if call.stage.listed_as is None:
        return unchanged(eqn, values)
    stage = call.stage.in_dtype(rules.dtype(call.stage.listed_as, []))
    results = jaxprs.bind(eqn, [value.array for value in values], call=dataclasses.replace(call, stage=stage))
    return [Value(result) for result in results]


def has_other_floats(eqn: Equation) -> bool:
    """float64, complex or 8-bit floats, which autocast leaves alone."""
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars) if hasattr(var.aval, "dtype")]
    return any(jnp.issubdtype(aval.dtype, jnp.inexact) and not is_castable(aval) for aval in avals)
