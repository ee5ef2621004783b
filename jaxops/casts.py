"""Casts the float arrays of a tree, except where a path filter keeps them in float32."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops.dtypes import FLOAT32, FLOATS

Tree = TypeVar("Tree")
PathFilter = str | Iterable[str] | Callable[[str], bool]


def _kept_paths(keep_full: PathFilter, paths: list[str]) -> set[str]:
    if callable(keep_full):
        return set(filter(keep_full, paths))
    kept: set[str] = set()
    for pattern in (
        [keep_full] if isinstance(keep_full, str) or not isinstance(keep_full, Iterable) else keep_full
    ):
        try:
            search = re.compile(pattern.strip(), re.IGNORECASE).search
        except (re.error, AttributeError) as error:
            raise ValueError(f"keep_full takes regular expressions or a function; got {pattern!r}") from error
        matches = set(filter(search, paths))
        if not matches:  # A misspelt name would silently leave the parameter in half precision.
            raise ValueError(
                f"keep_full={pattern!r} matches no float array; the paths start with {paths[:8]}"
            )
        kept |= matches
    return kept


def cast_floats(tree: Tree, dtype: DTypeLike, keep_full: PathFilter = ()) -> Tree:
    """Loss scales and optimizer states say with `keeps_its_dtypes` that they must not be cast."""
    entries, structure = jax.tree.flatten_with_path(
        tree, lambda node: hasattr(type(node), "keeps_its_dtypes")
    )
    paths = {
        i: jax.tree_util.keystr(path, simple=True, separator="/")
        for i, (path, leaf) in enumerate(entries)
        if isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype in FLOATS
    }
    kept = _kept_paths(keep_full, list(paths.values()))

    def cast(i: int, leaf: Any) -> Any:
        return leaf.astype(FLOAT32 if paths[i] in kept else dtype) if i in paths else leaf

    return jax.tree.unflatten(structure, [cast(i, leaf) for i, (_, leaf) in enumerate(entries)])
