"""Casts the float arrays of a tree, except where a path filter keeps them in float32."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops.base.dtypes import FLOAT32, FLOATS
from jaxops.base.paths import PathFilter, matching, path_name

Tree = TypeVar("Tree")


def cast_floats(tree: Tree, dtype: DTypeLike, keep_full: PathFilter = ()) -> Tree:
    """Loss scales and optimizer states say with `keeps_its_dtypes` that they must not be cast."""
    entries, structure = jax.tree.flatten_with_path(
        tree, lambda node: hasattr(type(node), "keeps_its_dtypes")
    )
    paths = {
        i: path_name(path)
        for i, (path, leaf) in enumerate(entries)
        if isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype in FLOATS
    }
    kept = matching("keep_full", keep_full, list(paths.values()))

    def cast(i: int, leaf: Any) -> Any:
        return leaf.astype(FLOAT32 if paths[i] in kept else dtype) if i in paths else leaf

    return jax.tree.unflatten(structure, [cast(i, leaf) for i, (_, leaf) in enumerate(entries)])
