"""The `jax.custom_vjp` of every op."""

import dataclasses
import functools
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import working_dtype
from jaxops.base.packed import is_packed
from jaxops.base.settings import Settings
from jaxops.dispatch.kernel_call import run
from jaxops.dispatch.op import Op
from jaxops.dispatch.sharding import (
    as_parts,
    shares_rounded_copy,
    summed_over,
    unreducing,
    varying_along,
    varying_axes,
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _PerturbedOperand:
    """What the backward rule knows of a perturbed operand."""

    type: jax.ShapeDtypeStruct
    varying: frozenset[Any]
    shared: bool  # Several devices use this same value, so each has only a part of its gradient.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Devices:
    """The mesh axes along which each device has only a part of the gradient of anything that they share."""

    axes: frozenset[Any]


def _run_forward(settings: Settings, op: Op, operands: Arrays, perturbed: frozenset[str]) -> Any:
    """The results, and what it saves."""
    made = op.forward(functools.partial(run, settings), operands, perturbed)
    if not op.checkpoint_names:
        return made
    named = {id(array): array for array in jax.tree.leaves(operands)}
    return jax.tree.map(
        lambda x: named[id(x)] if id(x) in named else named.setdefault(id(x), op.named("", x)), made
    )


def _primal(settings: Settings, op: Op, operands: Arrays) -> Arrays:
    return _run_forward(settings, op, operands, frozenset())[0]


def _forward(settings: Settings, op: Op, primals: dict[str, CustomVJPPrimal]) -> tuple[Arrays, Any]:
    operands = {name: jax.tree.map(lambda each: each.value, primal) for name, primal in primals.items()}
    perturbed = frozenset(
        name for name, primal in primals.items() if not is_packed(primal) and primal.perturbed
    )
    copies = {
        name: operand.astype(op.compute_dtype)
        for name, operand in operands.items()
        if op.rounds(name) and shares_rounded_copy(operand, op.compute_dtype)
    }
    results, saved = _run_forward(settings, op, operands | copies, perturbed)
    axes = varying_axes(*operands.values())

    def describe(operand: jax.Array) -> _PerturbedOperand:
        varying = varying_axes(operand)
        return _PerturbedOperand(jax.ShapeDtypeStruct(operand.shape, operand.dtype), varying, varying != axes)

    described = {name: describe(x) if name in perturbed else None for name, x in operands.items()}
    return results, (saved, described, _Devices(axes - set(op.summed_mesh_axes)))


def _backward(settings: Settings, op: Op, residuals: Any, cotangents: dict[str, Any]) -> tuple[Any]:
    saved, operands, devices = residuals
    # The cotangent of a result that devices share is whole on each, and must count once in the sums below.
    cotangents = {
        name: as_parts(value, devices.axes)
        for name, value in cotangents.items()
        if not isinstance(value, SymbolicZero)
    }
    wanted = {
        name: operand.type.update(dtype=working_dtype(operand.type.dtype)) if operand.shared else operand.type
        for name, operand in operands.items()
        if operand
    }
    gradients = dict.fromkeys(operands)
    if cotangents and wanted:
        for name, gradient in op.backward(
            functools.partial(run, settings), saved, cotangents, wanted
        ).items():
            operand = operands[name]
            gradient = summed_over(gradient, varying_axes(gradient) - operand.varying)
            gradients[name] = varying_along(gradient.astype(operand.type.dtype), operand.varying)
    return (gradients,)


_with_rule = jax.custom_vjp(_primal, nondiff_argnums=(0, 1))
_with_rule.defvjp(_forward, _backward, symbolic_zeros=True)


def has_own_rule(settings: Settings, op: Op) -> bool:
    return type(op).backward is not Op.backward and not settings.forward_mode


def differentiable(settings: Settings, op: Op, operands: Arrays) -> Arrays:
    """Runs an op on local arrays. Without its own rule, it has the derivatives of its stages."""
    operands = {name: jax.tree.map(unreducing, operand) for name, operand in operands.items()}
    return (_with_rule if has_own_rule(settings, op) else _primal)(settings, op, operands)
