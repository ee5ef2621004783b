"""Brings ops to local shards, where kernels can run."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops.backends.shards import AxisLabels, with_spare_axes
from jaxops.backends.stage import Arrays
from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16


def varying_axes(*arrays: Array) -> frozenset[Any]:
    """The `shard_map` axes along which any of the arrays differs between devices."""
    return frozenset().union(
        *(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(arrays))
    )


def varying_along(array: Array, axes: Iterable[Any]) -> Array:
    missing = tuple(sorted(set(axes) - varying_axes(array), key=str))
    return lax.pcast(array, missing, to="varying") if missing else array


def zeros_for(function: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
    """Zeros of the types of `function(arrays)`, to start a loop's sums from."""
    axes, types = varying_axes(*arrays.values()), jax.eval_shape(function, arrays)
    return {name: varying_along(jnp.zeros(each.shape, each.dtype), axes) for name, each in types.items()}


def placed_like(array: Array, aval: Any) -> Array:
    array = varying_along(array, aval.manual_axis_type.varying)
    if jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    return array


def summed_over(array: Array, axes: Iterable[Any]) -> Array:
    # Sorted, because every process must build the same program.
    names = tuple(sorted(axes, key=str))
    return lax.psum(array, names) if names else array


def as_parts(array: Array, axes: Iterable[Any]) -> Array:
    """Varying along `axes` too, so that `summed_over` the new ones gives it back: one device has it all."""
    missing = tuple(sorted(set(axes) - varying_axes(array), key=str))
    return jnp.where(lax.axis_index(missing) == 0, array, jnp.zeros_like(array)) if missing else array


def unreducing(array: Array) -> Array:
    """Varying along any axes that it is `reduced` over, so that JAX leaves its gradient's parts apart."""
    axes = tuple(sorted(jax.typeof(array).manual_axis_type.reduced, key=str))
    return lax.pcast(array, axes, to="varying") if axes else array


def explicit_mesh(arrays: Iterable[Array]) -> AbstractMesh | None:
    meshes = (
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(list(arrays))),
    )
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return mesh if mesh is not None and mesh.explicit_axes else None


def is_on_auto_mesh(array: Array) -> bool:
    """Whether XLA may split it, as far as tracing can tell."""
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(jax.tree.leaves(array)[0]).sharding.mesh
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)


def shares_rounded_copy(array: Array, dtype: Any) -> bool:
    """Whether the forward and backward should read one cast of the array, so that XLA gathers it only once.

    A second derivative then passes through that cast, where float16 would lose small numbers.
    """
    return dtype == BFLOAT16 and is_on_auto_mesh(array)


def resharded(array: Array, sharding: NamedSharding | PartitionSpec) -> Array:
    if isinstance(sharding, PartitionSpec):
        mesh = explicit_mesh([array])
        if mesh is None:
            raise ValueError(f"out_sharding={sharding} needs a mesh with Explicit axes; see jax.set_mesh")
        sharding = NamedSharding(mesh, sharding)
    return jax.sharding.reshard(array, sharding)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _sent_as(array: Array, sharding: NamedSharding, dtype: Any) -> Array:
    """It is rounded for the journey, and its gradient isn't."""
    return jax.sharding.reshard(array.astype(dtype), sharding).astype(array.dtype)


_sent_as.defjvp(
    lambda sharding, dtype, xs, dxs: (
        _sent_as(xs[0], sharding, dtype),
        jax.sharding.reshard(dxs[0], sharding),
    )
)


def _moved(array: Array, sharding: NamedSharding, read_as: Any) -> Array:
    moves = jax.typeof(array).sharding.spec.partitions != sharding.spec.partitions
    is_narrower = read_as is not None and read_as.itemsize < array.dtype.itemsize
    return _sent_as(array, sharding, read_as) if moves and is_narrower else resharded(array, sharding)


def mesh_axes_of_labels(labels: AxisLabels, operands: Arrays) -> dict[Hashable, tuple[Any, ...]]:
    """Gives labels the mesh axes that the operands have, first come first served."""
    assigned: dict[Hashable, tuple[Any, ...]] = {}
    for name in (name for name in labels if name in operands):
        for label, entry in zip(
            labels[name], jax.typeof(operands[name]).sharding.spec.partitions, strict=True
        ):
            axes = entry if isinstance(entry, tuple) else (entry,)
            taken = {axis for used in assigned.values() for axis in used}
            if label is not None and entry is not None and label not in assigned and taken.isdisjoint(axes):
                assigned[label] = axes
    return assigned


def on_local_shards(
    function: Callable[[Arrays, Mapping[Hashable, Any]], Arrays],
    mesh: AbstractMesh,
    labels: AxisLabels,
    operands: Arrays,
    results: Iterable[str],
    rounded: Mapping[str, Any],
    spreads_rows: bool,
) -> Arrays:
    """Calls `function(shards, the mesh axes of each sharded label)` under `shard_map`.

    `rounded` gives the dtypes that it first rounds some operands to.
    """
    axis_names = frozenset(mesh.explicit_axes) - compat.vmapped_mesh_axes()
    if not axis_names:
        return function(operands, {})
    assigned = mesh_axes_of_labels(labels, operands)
    if spreads_rows:
        used = [jax.typeof(operand).sharding.spec.partitions for operand in operands.values()]
        shapes = {name: operand.shape for name, operand in operands.items()}
        assigned = with_spare_axes(assigned, jax.tree.leaves(used), labels, shapes, mesh.shape)
    final = specs = {name: PartitionSpec(*map(assigned.get, axes)) for name, axes in labels.items()}
    if mesh.auto_axes:  # XLA's partitioner then fails on a sum over an axis of size 1.
        real = {
            label: tuple(axis for axis in axes if mesh.shape[axis] > 1) for label, axes in assigned.items()
        }
        assigned = {label: axes for label, axes in real.items() if axes}
        specs = {name: PartitionSpec(*map(assigned.get, axes)) for name, axes in labels.items()}
    in_specs = {}
    for name, operand in operands.items():
        # A weight that is `reduced` over an axis that shards the others leaves its gradient unsummed there.
        reduced = jax.typeof(operand).sharding.spec.reduced & set(jax.tree.leaves(list(assigned.values())))
        in_specs[name] = specs[name].update(reduced=reduced - set(jax.tree.leaves(specs[name].partitions)))

    def local(shards: Arrays) -> Arrays:
        return function(shards, assigned)

    found = jax.shard_map(
        # Inside another shard_map, JAX shards what this one saves wrongly. So it saves only its inputs.
        jax.checkpoint(local) if mesh.manual_axes else local,
        mesh=mesh,
        axis_names=axis_names,
        in_specs=(in_specs,),
        out_specs={name: specs[name] for name in results},
    )(
        {
            name: _moved(x, NamedSharding(mesh, in_specs[name]), rounded.get(name))
            for name, x in operands.items()
        }
    )
    if specs == final:
        return found
    return {name: resharded(each, NamedSharding(mesh, final[name])) for name, each in found.items()}
