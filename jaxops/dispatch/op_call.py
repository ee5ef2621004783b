"""The primitive around each op's `custom_vjp`, which lets `vmap` fold before the rule is batched.

A batched `custom_vjp` computes a shared weight's gradient for every example, rounds each, and adds them up
in 16 bits. Folding the batch into rows first gives one kernel call and one rounding.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops.backends.stage import Arrays, Avals
from jaxops.base import compat
from jaxops.base.dtypes import FLOATS, working_dtype
from jaxops.base.settings import Settings
from jaxops.dispatch.batching import Maps, batch, depth, mapped_labels, one_example, vectorised
from jaxops.dispatch.kernel_call import as_product, kernel_p
from jaxops.dispatch.op import Op
from jaxops.dispatch.packed import Packings, WithPacked, fit_for_mesh, flattened, folded, owner
from jaxops.dispatch.rule import differentiable, has_own_rule
from jaxops.dispatch.sharding import explicit_mesh, on_local_shards
from jaxops.dispatch.tangents import for_reverse_mode, jvp_of_perturbed
from jaxops.ir.walk import walk


@dataclasses.dataclass(frozen=True)
class OpCall:
    op: Op
    names: tuple[str, ...]
    settings: Settings
    maps: Maps = ()
    packings: Packings = ()

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(self.names)})"

    def operands(self, arrays: Iterable[Any]) -> Arrays:
        return folded(dict(zip(self.names, arrays, strict=True)), self.packings)

    def example(self, avals: Iterable[Any]) -> Avals:
        """The op's operands, without the axes of any maps."""
        return folded(one_example(dict(zip(self.names, avals, strict=True)), self.maps), self.packings)

    def evaluate(self, *arrays: Array) -> list[Array]:
        mesh = explicit_mesh(arrays)
        results = (
            self._on_mesh(mesh, arrays)
            if mesh
            else self._on_shards(dict(zip(self.names, arrays, strict=True)), {})
        )
        return [results[name] for name in self.op.results]

    def _on_mesh(self, mesh: Any, arrays: Sequence[Array]) -> Arrays:
        labels = self.op.labels({name: x.shape for name, x in self.example(arrays).items()})
        operands = self.operands(arrays)
        if self.packings:
            operands, labels = fit_for_mesh(
                mesh, mapped_labels(labels, self.maps, operands), labels, operands
            )
        flat, packings = flattened(operands)
        rounded = {
            name: self.op.compute_dtype
            for name in flat
            if self.op.rounds(name) and name not in dict(packings)
        }
        local = dataclasses.replace(self, packings=packings)._on_shards
        labels = mapped_labels(labels, self.maps, flat)
        return on_local_shards(local, mesh, labels, flat, self.op.results, rounded, self.op.spreads_rows)

    def _on_shards(self, arrays: Arrays, mesh_axes: Mapping[Hashable, Any]) -> Arrays:
        call = functools.partial(differentiable, self.settings)
        return vectorised(
            lambda example: self.op.on_shards(call, folded(example, self.packings), mesh_axes),
            self.maps,
            arrays,
        )


op_p = Primitive("jaxops_op")
op_p.multiple_results = True
_trace = jax.make_jaxpr(OpCall.evaluate, static_argnums=0)


def _bind(call: OpCall, *operands: Array) -> list[Array]:
    # The jaxpr gives the types, and shows in printouts. The rules trace `call` anew, in their own context.
    return op_p.bind(*operands, call=call, jaxpr=_trace(call, *operands))


@functools.cache
def _jitted(name: str) -> Any:
    """jit compiles eager calls once, traces a repeated layer once, and names the op in profiles."""

    def bind(call: OpCall, *operands: Array) -> list[Array]:
        return _bind(call, *operands)

    bind.__name__ = f"jaxops_{name}"
    return jax.jit(bind, static_argnums=0)


def apply(settings: Settings, op: Op, operands: Arrays, maps: Maps = ()) -> Arrays:
    arrays, packings = flattened(operands)
    maps = tuple(frozenset(name for name in arrays if owner(name) in mapped) for mapped in maps)
    results = _jitted(op.name)(OpCall(op, tuple(arrays), settings, maps, packings), *arrays.values())
    return dict(zip(op.results, results, strict=True))


def _evaluate(*operands: Array, call: OpCall, jaxpr: Any) -> list[Array]:
    return call.evaluate(*operands)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: OpCall, jaxpr: Any) -> tuple[Any, Any]:
    if has_own_rule(call.settings, call.op):
        tangents = [for_reverse_mode(tangent, call.op.name) for tangent in tangents]
    return jvp_of_perturbed(call.evaluate, primals, tangents)


def _widen(operand: Array) -> Array:
    return operand.astype(working_dtype(operand.dtype)) if operand.dtype in FLOATS else operand


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, call: OpCall, jaxpr: Any
) -> Any:
    if all(axis is None for axis in axes):
        return op_p.bind(*operands, call=call, jaxpr=jaxpr), [None] * len(call.op.results)
    mapped = {name: axis for name, axis in zip(call.names, axes, strict=True) if axis is not None}
    if op := call.op.with_vmap_inside(frozenset(mapped), axis_data.size):
        moved = (
            jnp.moveaxis(x, mapped[name], depth(call.maps, name)) if name in mapped else x
            for name, x in zip(call.names, operands, strict=True)
        )
        return _bind(dataclasses.replace(call, op=op), *moved), [len(call.maps)] * len(op.results)
    batched = batch(
        WithPacked(call.op, call.packings), call.names, call.maps, axis_data, operands, axes, _widen
    )
    return _bind(dataclasses.replace(call, maps=batched.maps), *batched.operands), batched.result_axes


def _first_product(op: Any) -> compat.StandIn | None:
    kernels = (eqn for eqn, _ in walk(op.params["jaxpr"]) if eqn.primitive is kernel_p)
    return next(filter(None, map(as_product, kernels)), None)


op_p.def_impl(_evaluate)
op_p.def_effectful_abstract_eval(lambda *avals, call, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(op_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[op_p] = _jvp
batching.fancy_primitive_batchers[op_p] = _batch
# An op that no derivative passes through stays whole.
compat.show_to_checkpoint_policies(op_p, _first_product)
