"""Stores frozen weights in 8 or 4 bits."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxops.base import validate
from jaxops.base.codes import FORMATS, Packing, encoded, packing_for
from jaxops.base.dtypes import FLOAT32, FLOATS
from jaxops.base.nnx_objects import is_variable, loaded_nnx
from jaxops.base.packed import QuantizedArray, fitted_in_turn, guarded, is_packed, sharded_like, unpacked
from jaxops.base.paths import chosen_paths, path_name
from jaxops.ir.tracing import is_array

Params = TypeVar("Params")
_LEAST_SIDE, _LEAST_HEAD = 256, 32


def _long_axis(shape: Sequence[int]) -> int | None:
    """The last long one that isn't last, counted from the end."""
    return next((axis for axis in range(-2, -len(shape) - 1, -1) if shape[axis] >= _LEAST_SIDE), None)


def _is_large_matrix(shape: Sequence[int], shapes: set[tuple[int, ...]]) -> bool:
    """`shapes` has those of the whole tree."""
    if axis := _long_axis(shape):
        return math.prod(shape[axis + 1 :]) >= _LEAST_SIDE
    if len(shape) < 3:
        return False
    # Heads come first in attention's last layer. A stack of adapters looks alike, but has its other half.
    *stack, heads, size, width = shape
    is_adapter = any(
        other[:-2] == (*stack, heads) and other[-2] >= _LEAST_SIDE and other[-1] == size for other in shapes
    )
    return size >= _LEAST_HEAD and min(heads * size, width) >= _LEAST_SIDE and not is_adapter


def _check_finite(name: str, is_finite: Any) -> None:
    if not np.all(is_finite):
        raise ValueError(f"{name} can't be quantised: it holds an inf or a NaN, as float32")


def _encoded(packing: Packing, array: Array) -> tuple[Array, Array, Array]:
    codes, scales = sharded_like(array, functools.partial(encoded, packing), array)
    return codes, scales, jnp.isfinite(array.astype(FLOAT32)).all()


_encoded_at_once = jax.jit(_encoded, static_argnums=0)
_unpacked_at_once = jax.jit(unpacked)


def _placed_like(like: Any, tree: Any) -> Any:
    """On an Auto mesh, XLA chooses the sharding of a result."""
    if isinstance(like, jax.core.Tracer) or not isinstance(
        sharding := getattr(like, "sharding", None), NamedSharding
    ):
        return tree

    def placed(x: Any, own: NamedSharding) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=own)
        return x if isinstance(x, jax.core.Tracer) else jax.device_put(x, own)

    return jax.tree.map(placed, tree, fitted_in_turn(sharding, tree))


def _quantized(name: str, format: str, leaf: Any) -> QuantizedArray:
    axis = _long_axis(leaf.shape) or -min(leaf.ndim, 2)
    packing = packing_for(format, leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), axis)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        codes, scales, _ = _encoded_at_once.eval_shape(packing, leaf)
        return _placed_like(leaf, QuantizedArray(codes, scales, packing))
    codes, scales, is_finite = _encoded_at_once(packing, leaf)
    if isinstance(is_finite, jax.core.Tracer):
        jax.debug.callback(functools.partial(_check_finite, name), is_finite)
    else:
        _check_finite(name, is_finite)
    return _placed_like(leaf, QuantizedArray(codes, scales, packing))


def _is_weight(leaf: Any) -> bool:
    return is_array(leaf) and leaf.dtype in FLOATS


def _changes_in_training(node: Any) -> bool:
    nnx = loaded_nnx()
    return is_variable(node) and isinstance(
        node, nnx.LoRAParam | nnx.Cache | nnx.BatchStat | nnx.Intermediate
    )


def _name(keys: Sequence[Any]) -> str:
    return repr(path_name(keys)) if keys else "the array"


def quantize_weights(params: Params, format: str, *, where: Any = None) -> Params:
    """Returns the tree with its large matrices as `QuantizedArray`s, to be fine-tuned around.

    "int8" rounds to 255 levels, with a scale for each channel, or for each stretch of 128 or more of a long
    one. "nf4" rounds to 16 quantiles of the normal distribution, with a scale for each block of 64. So they
    take about 8.2 and 4.5 bits a weight. Each result is sharded like its weight. It works under `jax.jit`
    and `jax.eval_shape`, and raises if a chosen weight holds an inf or a NaN.

    Args:
        params: Any pytree, such as a dictionary, an Equinox module, or a Flax NNX module or its state.
        format: "int8" or "nf4".
        where: Which float arrays to quantise: regular expressions that are searched for in paths such as
            "layers/0/mlp/up", a function of such a path, or a tree of booleans. By default, the matrices
            with both sides at least 256, stacked or not, with the axes of heads counted together. That
            includes an embedding, and leaves out vectors, narrower routers and adapters, and NNX's caches,
            statistics and `LoRAParam`s. What is quantised already keeps its format.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.quantize_weights({"w": jnp.ones((256, 512)), "b": jnp.ones(1)}, "nf4")
        {'b': Array([1.], dtype=float32), 'w': QuantizedArray(nf4, float32[256, 512])}
    """
    format = validate.one_of("format", format, FORMATS)
    structure: Any
    entries, structure = jax.tree.flatten_with_path(params, lambda node: is_packed(node) or is_variable(node))
    weights = {path_name(keys): list(filter(_is_weight, jax.tree.leaves(node))) for keys, node in entries}
    shapes = {leaf.shape for leaves in weights.values() for leaf in leaves}
    paths = [path for path, leaves in weights.items() if leaves]
    chosen = None if where is None else chosen_paths("where", where, paths, must_match=True)

    def converted(keys: Sequence[Any], leaf: Any) -> Any:
        is_chosen = _is_weight(leaf) and (
            _is_large_matrix(leaf.shape, shapes) if chosen is None else path_name(keys) in chosen
        )
        return _quantized(_name(keys), format, leaf) if is_chosen else leaf

    return structure.unflatten(
        node
        if chosen is None and _changes_in_training(node)
        else jax.tree.map(functools.partial(converted, keys), node, is_leaf=is_packed)
        for keys, node in entries
    )


def dequantize_weights(packed: Params) -> Params:
    """Returns the tree with each `QuantizedArray` as the array that it stands for.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> packed = jaxops.quantize_weights(jnp.array([0.0, 0.5, -2.0]), "nf4", where=True)
        >>> jaxops.dequantize_weights(packed)
        Array([ 0.       ,  0.4922246, -2.       ], dtype=float32)
    """

    def converted(keys: Sequence[Any], leaf: Any) -> Any:
        return (
            _placed_like(leaf.codes, _unpacked_at_once(guarded(_name(keys), leaf)))
            if is_packed(leaf)
            else leaf
        )

    return jax.tree.map_with_path(converted, packed, is_leaf=is_packed)
