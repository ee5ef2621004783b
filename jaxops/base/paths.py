"""Chooses leaves of a tree by their paths, such as "blocks/0/norm/scale"."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.base.nnx_objects import without_variables

PathFilter = str | Iterable[str] | Callable[[str], bool]


def path_name(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def matching(argument: str, chosen: PathFilter, paths: list[str], *, must_match: bool = True) -> set[str]:
    if callable(chosen):
        return set(filter(chosen, paths))
    found: set[str] = set()
    for pattern in [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else chosen:
        try:
            search = re.compile(pattern.strip(), re.IGNORECASE).search
        except (re.error, AttributeError) as error:
            raise ValueError(
                f"{argument} takes regular expressions or a function; got {pattern!r}"
            ) from error
        matches = set(filter(search, paths))
        if must_match and not matches:  # A misspelt name would silently choose nothing.
            raise ValueError(
                f"{argument}={pattern!r} matches no float array; the paths start with {paths[:8]}"
            )
        found |= matches
    return found


def chosen_paths(argument: str, chosen: Any, paths: list[str], must_match: bool) -> set[str]:
    """`chosen` is a `PathFilter`, or a tree of booleans that is a prefix of the paths."""
    flags = jax.tree.leaves_with_path(without_variables(chosen))
    if not flags or not all(isinstance(flag, bool | np.bool_) for _, flag in flags):
        return matching(argument, chosen, paths, must_match=must_match)
    found = set()
    roots = {path_name(keys): flag for keys, flag in flags}
    for path in paths:
        parts = path.split("/")
        prefixes = ("/".join(parts[:end]) for end in range(len(parts) + 1))
        flag = next((roots[prefix] for prefix in prefixes if prefix in roots), None)
        if flag is None and must_match:
            raise ValueError(f"{argument} has no entry for {path!r}; its paths start with {list(roots)[:8]}")
        if flag:
            found.add(path)
    return found
