"""`QuantizedArray`: a frozen weight, as codes and scales."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.base import compat
from jaxops.base.codes import Packing, decoded
from jaxops.base.dtypes import FLOATS
from jaxops.base.paths import path_name

STORED_FORMAT = 1


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray:
    """A frozen weight in 8 or 4 bits, from `quantize_weights`.

    It is a pytree of two arrays, `codes` and `scales`, each with the weight's number of axes. Pass it as an
    argument of a function under `autocast`, or as a weight of `linear`, `gated_mlp`, `ragged_dot` or
    `linear_cross_entropy`. It has no gradient.

    Attributes:
        shape: That of the weight. So are `dtype`, `ndim` and `size`.
        format: "int8" or "nf4".
        nbytes: What the codes and the scales take.
    """

    __module__ = "jaxops"  # Pickles name it.
    keeps_its_dtypes = True

    def __init__(self, codes: Any, scales: Any, packing: Packing) -> None:
        self.codes, self.scales, self.packing = codes, scales, packing
        _register_with_flax()

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axis = list(self.codes.shape), self.packing.axis
        if len(shape) < max(-axis, 1):
            raise ValueError(
                f"a QuantizedArray has its blocks along axis {axis}, so it can be indexed only along earlier "
                f"axes; got codes of shape {tuple(shape)}"
            )
        shape[axis] = self.packing.length(self.codes.shape)
        return tuple(shape if axis else shape[:-1])

    @property
    def dtype(self) -> np.dtype:
        return self.packing.dtype

    @property
    def format(self) -> str:
        return self.packing.format

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(each.size * each.dtype.itemsize for each in (self.codes, self.scales))

    def astype(self, dtype: Any) -> "QuantizedArray":
        """The same codes, standing for the weight in another float dtype."""
        dtype, before = np.dtype(dtype), self.packing.rounded_to
        if dtype not in FLOATS:
            raise TypeError(f"a QuantizedArray stands for floats, so it can't be cast to {dtype}")
        rounded_to = dtype if dtype.itemsize < before.itemsize else before
        packing = dataclasses.replace(self.packing, dtype=dtype, rounded_to=rounded_to)
        return QuantizedArray(self.codes, self.scales, packing)

    def __repr__(self) -> str:
        if not hasattr(self.codes, "shape"):
            return f"QuantizedArray({self.format}, codes={self.codes!r}, scales={self.scales!r})"
        return f"QuantizedArray({self.format}, {self.dtype}{list(self.shape)})"

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError(
            f"plain JAX can't multiply by {self!r}. Pass it as an argument of a function under "
            "jaxops.autocast, which then sees an ordinary array, or call jaxops.dequantize_weights"
        )

    __rmatmul__ = __matmul__

    def tree_flatten(self) -> tuple[tuple[Any, Any], Packing]:
        # jax.grad would refuse the codes for being integers, without saying where they are.
        if (arguments := compat.arguments_that_grad_checks()) is not None:
            refuse_gradient(arguments[0] if len(arguments) == 1 else arguments)
        return (self.codes, self.scales), self.packing

    def tree_flatten_with_keys(self) -> Any:
        keys = map(jax.tree_util.GetAttrKey, ("codes", "scales"))
        return tuple(zip(keys, (self.codes, self.scales), strict=True)), self.packing

    @classmethod
    def tree_unflatten(cls, packing: Packing, leaves: Any) -> "QuantizedArray":
        codes, scales = leaves
        return cls(codes, scales, packing)

    def __getstate__(self) -> dict[str, Any]:
        return {"codes": self.codes, "scales": self.scales, **_description(self.packing)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.codes, self.scales, self.packing = state["codes"], state["scales"], _packing_in(state)
        _register_with_flax()


def _description(packing: Packing) -> dict[str, Any]:
    names = {"dtype": packing.dtype.name, "rounded_to": packing.rounded_to.name}
    return {"version": STORED_FORMAT} | dataclasses.asdict(packing) | names


def _packing_in(state: Mapping[str, Any]) -> Packing:
    if state["version"] != STORED_FORMAT:
        raise ValueError(
            f"this jaxops reads quantised weights of format {STORED_FORMAT}; got {state['version']!r}"
        )
    dtype, rounded_to = (np.dtype(state[name]) for name in ("dtype", "rounded_to"))
    return Packing(state["format"], dtype, state["axis"], state["block"], state["padding"], rounded_to)


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jaxops.QuantizedArray",
    serialize_auxdata=lambda packing: json.dumps(_description(packing)).encode(),
    deserialize_auxdata=lambda stored: _packing_in(json.loads(stored)),
)


def _from_flax(target: QuantizedArray, state: Any) -> QuantizedArray:
    if not (isinstance(state, Mapping) and "codes" in state):
        raise ValueError(f"expected what {target!r} stores; got a {type(state).__name__} without codes")
    return QuantizedArray(state["codes"], state["scales"], _packing_in(state))


@functools.cache
def _register_with_flax() -> None:
    """Flax reads no pytrees, and the user may import it later than this."""
    with contextlib.suppress(ImportError):
        register = importlib.import_module("flax.serialization").register_serialization_state
        register(QuantizedArray, QuantizedArray.__getstate__, _from_flax)


def is_packed(value: Any) -> bool:
    """`equinox.partition` leaves empty ones in the half that doesn't get the arrays."""
    return isinstance(value, QuantizedArray) and value.codes is not None


def _no_gradient(name: str) -> NoReturn:
    raise TypeError(
        f"{name} is a QuantizedArray, which is frozen and has no gradient. Pass what you train as an "
        "argument of its own, and differentiate only that."
    )


def refuse_gradient(tree: Any) -> None:
    for keys, leaf in jax.tree.leaves_with_path(tree, is_packed):
        if is_packed(leaf):
            _no_gradient(repr(path_name(keys)) if keys else "the argument")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(name: str, scales: Array) -> Array:
    return scales


_constant.defjvp(lambda name, primals, tangents: _no_gradient(name))


def guarded(name: str, packed: QuantizedArray) -> QuantizedArray:
    """With JAX's arrays, and raising if a derivative reaches it."""
    codes, scales = (
        each if isinstance(each, Array) else jax.numpy.asarray(each) for each in (packed.codes, packed.scales)
    )
    if codes.dtype != ("int8" if packed.format == "int8" else "uint8") or scales.dtype != "float32":
        raise TypeError(
            f"{name} is a QuantizedArray whose codes or scales have been cast; got {codes.dtype} and "
            f"{scales.dtype}. A jaxops.Policy casts a tree and leaves those alone."
        )
    return QuantizedArray(codes, _constant(name, scales), packed.packing)


def fitted(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Without the mesh axes of any dimension that they don't divide."""
    entries = zip(sharding.spec.partitions, shape, strict=False)
    return sharding.update(
        spec=PartitionSpec(
            *(None if size % shard_count(sharding.mesh, axes) else axes for axes, size in entries)
        )
    )


def fitted_in_turn(sharding: NamedSharding, tree: Any) -> Any:
    """For each leaf. Scales can't be split along an axis where their codes aren't."""
    leaves, structure = jax.tree.flatten(tree)
    shardings = itertools.accumulate((leaf.shape for leaf in leaves), fitted, initial=sharding)
    return jax.tree.unflatten(structure, list(shardings)[1:])


def shard_count(mesh: Any, axes: Any) -> int:
    """For one entry of a `PartitionSpec`."""
    return math.prod(
        mesh.shape[axis] for axis in jax.tree.leaves(axes) if axis is not PartitionSpec.UNCONSTRAINED
    )


def sharded_like(like: Array, function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(*arrays)`, whose results have the axes of `like`. An Explicit mesh refuses its reshapes."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        plain = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays)
        shardings = fitted_in_turn(sharding, jax.eval_shape(function, *plain))
        return jax.sharding.auto_axes(function, axes=sharding.mesh.explicit_axes, out_sharding=shardings)(
            *arrays
        )


def unpacked(packed: QuantizedArray) -> Array:
    return sharded_like(packed.codes, functools.partial(decoded, packed.packing), packed.codes, packed.scales)


def type_of(packed: QuantizedArray) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(packed.codes)
    sharding = None if aval.sharding.mesh.empty else fitted(aval.sharding, packed.shape)
    return jax.ShapeDtypeStruct(
        packed.shape, packed.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type
    )


def in_parts(packed: QuantizedArray, count: int) -> QuantizedArray | None:
    """With blocks that each lie within one of so many equal parts of their axis, if its bytes do."""
    packing, length = packed.packing, packed.packing.length(packed.codes.shape)
    if count == 1 or length % (count * packing.block) == 0:
        return packed
    block = math.gcd(length // count, packing.block)
    if length % count or block % packing.per_byte:
        return None

    def repeated(scales: Array) -> Array:
        return jax.lax.slice_in_dim(
            scales.repeat(packing.block // block, packing.axis), 0, length // block, axis=packing.axis
        )

    scales = sharded_like(packed.codes, repeated, packed.scales)
    return QuantizedArray(packed.codes, scales, dataclasses.replace(packing, block=block))
