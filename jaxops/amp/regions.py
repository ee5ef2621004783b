"""The regions that autocast leaves in float32: by `full_precision()`, `full_scopes` or an inner autocast."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jaxops import compat, jaxprs
from jaxops.jaxprs import Equation
from jaxops.settings import FULL_PRECISION_SCOPE
from jaxops.sources import user_line

NAMED_REGION_SCOPE, INNER_AUTOCAST_SCOPE = "jaxops_full_scopes", "jaxops_wide_policy"
# What a pattern is searched for in: an op's "file.py:line", and its name stack.
Place = tuple[str, tuple[str, ...]]


def region_of(eqn: Equation) -> str | None:
    """How the user asked to leave the equation alone, if they did."""
    scopes = compat.scope_names(eqn)
    if FULL_PRECISION_SCOPE in scopes:
        return "full_precision()"
    if INNER_AUTOCAST_SCOPE in scopes:
        return "an autocast whose policy is float32"
    return "full_scopes" if NAMED_REGION_SCOPE in scopes else None


def checked_patterns(full_scopes: Any) -> tuple[re.Pattern[str], ...]:
    patterns = []
    is_one = isinstance(full_scopes, str) or not isinstance(full_scopes, Iterable)
    for pattern in [full_scopes] if is_one else full_scopes:
        if not isinstance(pattern, str | re.Pattern):
            raise TypeError(f"full_scopes must be a sequence of regular expressions; got {pattern!r}")
        if isinstance(pattern, str) and not pattern.strip():
            raise ValueError(f"an empty pattern in full_scopes would match everything; got {pattern!r}")
        try:
            patterns.append(re.compile(pattern.strip()) if isinstance(pattern, str) else pattern)
        except re.error as error:
            raise ValueError(f"full_scopes has a bad regular expression, {pattern!r}: {error}") from None
    return tuple(patterns)


@dataclasses.dataclass
class _Marker:
    patterns: Sequence[re.Pattern[str]]
    matched: set[re.Pattern[str]] = dataclasses.field(default_factory=set)
    places: dict[Place, None] = dataclasses.field(default_factory=dict)

    def jaxpr(self, jaxpr: Any, scopes: tuple[str, ...], callers: tuple[Any, ...]) -> Any:
        return jaxprs.with_equations(jaxpr, [self.equation(eqn, scopes, callers) for eqn in jaxpr.eqns])

    def equation(self, eqn: Equation, scopes: tuple[str, ...], callers: tuple[Any, ...]) -> Equation:
        scopes += tuple(name for name in compat.scope_names(eqn) if not name.startswith("jaxops_"))
        callers = (eqn.source_info.traceback, *callers)
        path, line = "/".join(scopes), user_line(callers)
        self.places[line, scopes] = None
        found = {pattern for pattern in self.patterns if pattern.search(path) or pattern.search(line)}
        self.matched |= found
        if eqn.primitive.name == "jit":  # As in profiles, a jitted function's name is a scope too.
            scopes += (f"jit({eqn.params['name']})",)
        inside = jaxprs.with_bodies(eqn, lambda body: self.jaxpr(body, scopes, callers))
        # A custom rule is traced later, and our own primitives don't run their jaxprs, so those go whole.
        is_whole = eqn.primitive.name.startswith(("custom_", "jaxops_"))
        return (
            jaxprs.in_scope(eqn, NAMED_REGION_SCOPE) if found or (is_whole and inside is not eqn) else inside
        )


def places_in(jaxpr: Any) -> list[Place]:
    """All that `full_scopes` can name."""
    marker = _Marker(())
    marker.jaxpr(jaxpr, (), ())
    return list(marker.places)


def with_named_regions(jaxpr: Any, patterns: Sequence[re.Pattern[str]]) -> Any:
    """Marks each equation whose name stack or line has one of the patterns. Raises if one matches nothing."""
    if not patterns:
        return jaxpr
    marker = _Marker(patterns)
    marked = marker.jaxpr(jaxpr, (), ())
    if unmatched := [pattern.pattern for pattern in patterns if pattern not in marker.matched]:
        names = list(dict.fromkeys("/".join(scopes) for _, scopes in marker.places if scopes))[:8]
        raise ValueError(
            f"full_scopes={unmatched[0]!r} matches no op's name stack or file.py:line; "
            + (f"the name stacks start with {names}" if names else "the function has no named scopes")
        )
    return marked
