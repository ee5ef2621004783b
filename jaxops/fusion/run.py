"""Runs a pattern as one of our ops, in the dtypes that autocast's rules give."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops.amp.equations import product_out_dtype
from jaxops.amp.rules import Rules
from jaxops.amp.values import Value
from jaxops.dispatch import Op, apply
from jaxops.dispatch.sharding import varying_axes
from jaxops.dtypes import FLOAT16, FLOAT32
from jaxops.fusion.dense import Axes, Dense
from jaxops.fusion.patterns import Gating, Mlp, operand_dtype
from jaxops.fusion.scopes import fused_scope
from jaxops.jaxprs import Equation
from jaxops.ops.gated.mlp_rule import PROJECTIONS, GatedMlp
from jaxops.ops.gated.rule import Gated
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.rule import Linear

Operands = dict[str, Value]


def _layer(rules: Rules, dense: Dense, transpose_x: bool = False) -> Layer:
    dtype = rules.dtype("dot_general", []) if rules.casts else operand_dtype(dense)
    precision = dense.product.params["precision"] or lax.Precision.DEFAULT
    return make_layer(dtype, precision, dense.activation, transpose_x, dense.transpose_w)


def _activated_dtype(rules: Rules, activation: str, dtype: np.dtype) -> np.dtype:
    can_overflow = activation == "squared_relu" and dtype == FLOAT16 and "square" in rules.full
    return FLOAT32 if can_overflow or rules.level == "OD" else dtype


def _out_dtype(rules: Rules, dense: Dense, bias: Value | None) -> np.dtype:
    if not rules.casts:
        return dense.product.outvars[0].aval.dtype
    dtype = product_out_dtype(rules, dense.product, rules.dtype("dot_general", []))
    if dense.activation:
        return _activated_dtype(rules, dense.activation, dtype)
    # What looks like a bias may be a mask of -1e9, or the residual stream of a batch of one.
    return dtype if bias is None else rules.dtype("add", [Value(np.zeros((), dtype)), bias])


def _call(rules: Rules, op: Op, activation: str | None, operands: Operands, **replaced: Array) -> Array:
    assert rules.fusion is not None
    biases = {name: value.array.ravel() for name, value in operands.items() if name.startswith("bias")}
    arrays = {name: value.array for name, value in operands.items()} | biases | replaced
    with fused_scope(op.name, activation, bool(biases)):
        return apply(rules.fusion, op, arrays)["out"]


def _merged(array: Array, axes: Axes, first: bool = False) -> Array:
    """With `axes` made into one, which comes first or last."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    rest, size = [array.shape[axis] for axis in others], math.prod(array.shape[axis] for axis in axes)
    if first:
        return array.transpose(*axes, *others).reshape(size, *rest)
    return array.transpose(*others, *axes).reshape(*rest, size)


def _matrix(dense: Dense, w: Value) -> Array:
    split = len(dense.layout.features if dense.transpose_w else dense.x_axes)
    return w.array.reshape(math.prod(w.aval.shape[:split]), math.prod(w.aval.shape[split:]))


def _dense(rules: Rules, dense: Dense, operands: Operands) -> Array:
    count = len(dense.x_axes)
    transpose_x = dense.x_axes == tuple(range(count)) and dense.x.aval.ndim > count
    op = Linear(
        layer=_layer(rules, dense, transpose_x), out_dtype=_out_dtype(rules, dense, operands.get("bias"))
    )
    x, w = _merged(operands["x"].array, dense.x_axes, transpose_x), _matrix(dense, operands["w"])
    return dense.layout.arranged(_call(rules, op, dense.activation, operands, x=x, w=w))


def _gating(rules: Rules, gating: Gating, operands: Operands) -> Array:
    name, dtype = gating.activation.name, gating.up.aval.dtype
    if rules.casts:
        listed = "mul" if "mul" in rules.low and "gated" not in rules.full else "gated"
        dtype = _activated_dtype(rules, name, rules.dtype(listed, list(operands.values())))
    return _call(rules, Gated(activation=name, out_dtype=dtype), name, operands)


def _mlp(rules: Rules, mlp: Mlp, operands: Operands) -> Array:
    op = GatedMlp(
        activation=mlp.activation,
        gate=_layer(rules, mlp.gate),
        up=_layer(rules, mlp.up),
        down=_layer(rules, mlp.down),
        out_dtype=_out_dtype(rules, mlp.down, operands.get("bias_down")),
    )
    # Whatever moves the rows of the projections can move those of x instead.
    x = _merged(operands["x"].array, mlp.gate.x_axes)
    x = _merged(dataclasses.replace(mlp.gate.layout, features=x.shape[-1:]).arranged(x), mlp.down.x_axes)
    weights = {f"w_{name}": _matrix(getattr(mlp, name), operands[f"w_{name}"]) for name in PROJECTIONS}
    return mlp.down.layout.arranged(_call(rules, op, mlp.activation, operands, x=x, **weights))


def _placed_like(array: Array, aval: Any) -> Array:
    if missing := aval.manual_axis_type.varying - varying_axes(array):
        array = lax.pcast(array, tuple(sorted(missing, key=str)), to="varying")
    if jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    return array


def run_fused(rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    pattern, operands = eqn.params["pattern"], dict(zip(eqn.params["names"], values, strict=True))
    run: Any = {Dense: _dense, Gating: _gating, Mlp: _mlp}[type(pattern)]
    return [Value(_placed_like(run(rules, pattern, operands), eqn.outvars[0].aval))]
