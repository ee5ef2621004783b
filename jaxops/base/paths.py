"""Chooses leaves of a tree by their paths, such as "blocks/0/norm/scale"."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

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
