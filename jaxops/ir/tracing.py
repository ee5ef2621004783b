"""Traces a function over its array arguments. All its other arguments and results stay static."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: Any
    inputs: list[Any]
    rebuild: Callable[[Sequence[Any]], Any]  # The function's result, from the jaxpr's outputs.


def _split(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays of a tree, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}
    places, static = list(arrays), [None if i in arrays else leaf for i, leaf in enumerate(leaves)]

    def rebuild(replacements: Sequence[Any]) -> Any:
        replaced = dict(zip(places, replacements, strict=True))
        return jax.tree.unflatten(structure, [replaced.get(i, leaf) for i, leaf in enumerate(static)])

    return list(arrays.values()), rebuild


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU" and leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    inputs, rebuild_arguments = _split((args, kwargs))
    rebuilders = []

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = rebuild_arguments(arrays)
        outputs, rebuild = _split(fn(*args, **kwargs))
        rebuilders.append(rebuild)
        return outputs

    return Traced(jax.make_jaxpr(flat)(*inputs), inputs, rebuilders[0])
