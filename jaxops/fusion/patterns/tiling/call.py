"""Calls the op for a region, with the steps of each block under the same autocast."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jaxops.backends.devices import default_platform
from jaxops.backends.stage import Arrays
from jaxops.base import compat
from jaxops.base.dtypes import FLOAT16, FLOAT32
from jaxops.dispatch.sharding import explicit_mesh, placed_like, resharded
from jaxops.fusion.pattern import Autocast, Caster
from jaxops.fusion.patterns.tiling.shortening import RowShape, Shortened
from jaxops.fusion.patterns.tiling.tile import RowRegion
from jaxops.ir import jaxprs
from jaxops.ir.jaxprs import Program, Var, variables
from jaxops.ops.tiled.blocks import tiling_for
from jaxops.ops.tiled.rule import Tiled
from jaxops.ops.tiled.stages import wide
from jaxops.ops.tiled.work import End, Rowwise, positions_of, ties_of


@dataclasses.dataclass(frozen=True)
class _OnRows:
    """Layers with equal ones are traced once between them."""

    signature: Hashable = dataclasses.field(repr=False)
    caster: Caster = dataclasses.field(repr=False)
    region: RowRegion = dataclasses.field(compare=False, repr=False)

    def __call__(self, operands: Arrays) -> Arrays:
        return jaxops_block(self, operands)


@functools.partial(jax.jit, static_argnums=0)
def jaxops_block(function: _OnRows, operands: Arrays) -> Arrays:
    region = function.region
    program, extremes = region.flat.program, _extremes(region)
    positions = [operands[positions_of(axis)] for axis in range(len(region.axes))]
    counts = [len(each) for each in positions]
    inputs = [
        operands[name].reshape(region.unfolded(var).folded(counts))
        for name, var in zip(region.inputs, program.invars, strict=True)
    ]
    reductions = [
        next(eqn for eqn in program.eqns if region.own[var] in eqn.outvars) for var in extremes.values()
    ]
    reduced = [eqn.invars[0] for eqn in reductions]
    flat = dataclasses.replace(
        region.flat, program=dataclasses.replace(program, outvars=[*program.outvars, *reduced])
    )

    def steps(inputs: list[Array], positions: list[Array]) -> list[Array]:
        return Shortened(region.axes, positions).run(flat, inputs)

    types = [
        jax.typeof(x).update(dtype=var.aval.dtype) for x, var in zip(inputs, program.invars, strict=True)
    ]
    with compat.inspectable_calls():
        values = function.caster(jax.make_jaxpr(steps)(types, positions), [*inputs, *positions])
    found = dict(zip(region.results, values, strict=False))
    variables = dict(region.results)
    for (name, var), eqn, array in zip(extremes.items(), reductions, values[len(found) :], strict=True):
        best = jnp.broadcast_to(lax.expand_dims(found[name], eqn.params["axes"]), array.shape)
        found[ties_of(name)] = jnp.sum(array.astype(best.dtype) == best, eqn.params["axes"], dtype=FLOAT32)
        variables[ties_of(name)] = var
    return {
        name: found[name].reshape(region.unfolded(region.own[var]).with_rows(counts))
        for name, var in variables.items()
    }


def _extremes(region: RowRegion) -> dict[str, Var]:
    return {name: var for name, var in region.results.items() if region.end_of(var) in (End.MAX, End.MIN)}


def _reshaped(array: Array, shape: Sequence[int], spec: P) -> Array:
    mesh = explicit_mesh([array])
    sharding = jax.NamedSharding(mesh, spec) if mesh else None
    return array if tuple(shape) == array.shape else lax.reshape(array, shape, out_sharding=sharding)


def _with_own_dimensions(array: Array, unfolded: RowShape, counts: Sequence[int]) -> Array:
    """A dimension's mesh axes go to its first part, if they divide that."""
    sharding, shape = jax.typeof(array).sharding, unfolded.with_rows(counts)
    spec: list[Any] = []
    for place, (dim, size) in enumerate(zip(unfolded.dims, shape, strict=True)):
        axes = sharding.spec.partitions[dim] if unfolded.dims.index(dim) == place else None
        devices = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(axes))
        spec.append(axes if size % devices == unfolded.shape[place] % devices == 0 else None)
    array = _reshaped(array, unfolded.shape, P(*spec))
    if tuple(shape) == array.shape:
        return array
    if explicit_mesh([array]):
        array = jax.sharding.reshard(array, sharding.update(spec=P(*spec)))
    starts, stops = np.array(unfolded.starts), np.add(unfolded.starts, shape)
    kept = lax.slice(array, starts.clip(0).tolist(), np.minimum(stops, array.shape).tolist())
    edges = np.stack([-starts, stops - array.shape], 1).clip(0)
    return jnp.pad(kept, edges.tolist(), "edge") if edges.any() else kept


def _as_written(array: Array, unfolded: RowShape, var: Var) -> Array:
    if array.shape != unfolded.shape:
        if explicit_mesh([array]):
            spec = zip(jax.typeof(array).sharding.spec.partitions, array.shape, unfolded.shape, strict=True)
            array = resharded(array, P(*(axes if old == new else None for axes, old, new in spec)))
        starts = np.negative(unfolded.starts)
        array = lax.slice(array, starts.tolist(), (starts + unfolded.shape).tolist())
    return _reshaped(array, var.aval.shape, var.aval.sharding.spec).astype(var.aval.dtype)


def _total(region: RowRegion, dtype: np.dtype) -> str | None:
    """Its cotangent holds any loss scale, which float16 needs on the way, and a rule may do anything with."""
    flat = region.flat
    dtypes = {dtype, *(var.aval.dtype for eqn in flat.program.eqns for var in eqn.outvars)}
    if FLOAT16 in dtypes or region.nonlinear_rules:
        return None
    return next((name for name, var in region.results.items() if var is region.span.total), None)


def _work(region: RowRegion, autocast: Autocast) -> Rowwise:
    product = region.span.products[0]
    dtype = autocast.operand_dtype(product)
    caster = autocast.caster(region.inputs, region.span.steps)
    labels = {name: unfolded.labels for (_, unfolded), name in region.operands.items()}
    labels |= {positions_of(axis): (axis,) for axis in range(len(region.axes))}
    labels |= {name: region.unfolded(region.own[var]).labels for name, var in region.results.items()}
    ends = {name: end for name, var in region.results.items() if (end := region.end_of(var))}
    summed = product.params["dimension_numbers"][0][0]
    return Rowwise(
        compute=_OnRows((region.signature, tuple(region.inputs)), caster, region),
        axes=len(region.axes),
        labelled=tuple(labels.items()),
        ends=tuple(ends.items()),
        dtypes=tuple(
            (name, wide(var.aval.dtype) if name in ends else var.aval.dtype)
            for name, var in region.results.items()
        ),
        width=region.width,
        depth=math.prod(product.invars[0].aval.shape[dim] for dim in summed),
        compute_dtype=dtype,
        rounded=tuple(name for name in caster.rounded if dtype.itemsize == 2),
        total=_total(region, dtype),
        before_rules=tuple(map(region.operands_before, region.nonlinear_rules)),
    )


def _saved_bytes(region: RowRegion, work: Rowwise, operands: Arrays) -> int:
    """The products' results in the dtypes that the program has for them, less one block's."""
    shapes = {name: operand.shape for name, operand in operands.items()}
    rows = math.prod(tiling_for(work, shapes, default_platform(), not work.total).lengths)
    results = (product.outvars[0].aval for product in region.span.products)
    return sum((each.size - rows * work.width) * each.dtype.itemsize for each in results)


def run(region: RowRegion, autocast: Autocast, operands: Arrays) -> Arrays:
    counts, work = region.counts, _work(region, autocast)
    arrays = {
        name: _with_own_dimensions(operands[name], unfolded, counts)
        for (_, unfolded), name in region.operands.items()
    }
    arrays |= {positions_of(axis): lax.iota(jnp.int32, count) for axis, count in enumerate(counts)}
    found = autocast.apply(Tiled.of(work), arrays, _saved_bytes(region, work, arrays))
    results = {
        name: _as_written(found[name], region.unfolded(region.own[var]), var)
        for name, var in region.results.items()
    }
    return _with_exact_infinities(region, operands, results)


@jax.custom_jvp
def _unless_nan(value: Array, instead: Array) -> Array:
    return jnp.where(jnp.isnan(value), instead, value)


_unless_nan.defjvp(lambda primals, tangents: (_unless_nan(*primals), tangents[0]))


def _with_exact_infinities(region: RowRegion, operands: Arrays, results: Arrays) -> Arrays:
    """A block's part of a sum over 0 may be NaN where the whole is infinite. So the tail runs whole too."""
    tail = region.span.tail
    made = {var for eqn in tail for var in eqn.outvars}
    summed = {
        name: var for name, var in region.results.items() if var in made and region.end_of(var) is End.SUM
    }
    known = {var: operands[name] for (var, _), name in region.operands.items()}
    known |= {var: results[name] for name, var in region.results.items()} | region.scalars
    inputs = list(dict.fromkeys(var for eqn in tail for var in variables(eqn.invars) if var not in made))
    arrays = [
        placed_like(lax.stop_gradient(jnp.asarray(known[var], var.aval.dtype)), var.aval) for var in inputs
    ]
    wholes = jaxprs.evaluate(Program((), (), inputs, tail, list(summed.values())), arrays, jaxprs.bind)
    return results | {
        name: _unless_nan(placed_like(results[name], var.aval), whole)
        for (name, var), whole in zip(summed.items(), wholes, strict=True)
    }
