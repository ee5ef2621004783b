"""Remembers what was made from a jaxpr, for as long as that jaxpr lives."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class JaxprCache:
    """A repeated layer is then read once. And eager calls find the same jaxprs, so JAX compiles them once."""

    def __init__(self) -> None:
        self._results = weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]()

    def get(self, jaxpr: Any, key: Hashable, compute: Callable[[], T]) -> T:
        results = self._results.setdefault(jaxpr, {})
        if key not in results:
            results[key] = compute()
        return results[key]
