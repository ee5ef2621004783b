"""The regions that autocast leaves in float32: by `full_precision()`, `full_scopes` or an inner autocast."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from jaxops.base import compat
from jaxops.base.settings import FULL_PRECISION_SCOPE
from jaxops.base.sources import user_line
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, is_call
from jaxops.ir.jaxprs import Equation
from jaxops.ir.walk import Visit, rewrite, walk

NAMED_REGION_SCOPE, INNER_AUTOCAST_SCOPE = "jaxops_full_scopes", "jaxops_wide_policy"
HALF_SCOPE = "jaxops_half_scopes"
_SCOPES = {"full_scopes": NAMED_REGION_SCOPE, "half_scopes": HALF_SCOPE}
# What a pattern is searched for in: an op's "file.py:line", and its name stack.
CallSite = tuple[str, tuple[str, ...]]


def region_of(eqn: Equation) -> str | None:
    """How the user asked to leave the equation alone, if they did."""
    scopes = compat.scope_names(eqn)
    if FULL_PRECISION_SCOPE in scopes:
        return "full_precision()"
    if INNER_AUTOCAST_SCOPE in scopes:
        return "an autocast whose policy is float32"
    return "full_scopes" if NAMED_REGION_SCOPE in scopes else None


def checked_patterns(given: Any, argument: str = "full_scopes") -> tuple[re.Pattern[str], ...]:
    patterns = []
    for pattern in [given] if isinstance(given, str) or not isinstance(given, Iterable) else given:
        if not isinstance(pattern, str | re.Pattern):
            raise TypeError(f"{argument} must be a sequence of regular expressions; got {pattern!r}")
        if isinstance(pattern, str) and not pattern.strip():
            raise ValueError(f"an empty pattern in {argument} would match everything; got {pattern!r}")
        try:
            patterns.append(re.compile(pattern.strip()) if isinstance(pattern, str) else pattern)
        except re.error as error:
            raise ValueError(f"{argument} has a bad regular expression, {pattern!r}: {error}") from None
    return tuple(patterns)


def _call_site(visit: Visit) -> CallSite:
    scopes = []
    for eqn in visit.path:
        scopes += [name for name in compat.scope_names(eqn) if not name.startswith("jaxops_")]
        # As in profiles, a jitted function's name is a scope too.
        if eqn is not visit.eqn and is_call(eqn, Call.JIT):
            scopes.append(f"jit({eqn.params['name']})")
    return user_line(visit.tracebacks), tuple(scopes)


def call_sites_in(jaxpr: Any) -> list[CallSite]:
    """All that `full_scopes` can name."""
    return list(dict.fromkeys(map(_call_site, walk(jaxpr))))


def with_named_regions(jaxpr: Any, patterns: Sequence[re.Pattern[str]], argument: str = "full_scopes") -> Any:
    """Marks each equation whose name stack or line has one of the patterns. Raises if one matches nothing."""
    if not patterns:
        return jaxpr
    matched: set[re.Pattern[str]] = set()

    def mark(visit: Visit, marked_inside: Equation) -> Equation:
        eqn, (line, scopes) = visit.eqn, _call_site(visit)
        found = {pattern for pattern in patterns if pattern.search("/".join(scopes)) or pattern.search(line)}
        matched.update(found)
        # A custom rule is traced later, and our own primitives don't run their jaxprs, so those go whole.
        is_whole = eqn.primitive.name.startswith(("custom_", "jaxops_")) and marked_inside is not eqn
        return jaxprs.in_scope(eqn, _SCOPES[argument]) if found or is_whole else marked_inside

    marked = rewrite(jaxpr, mark)
    if unmatched := [pattern.pattern for pattern in patterns if pattern not in matched]:
        names = list(dict.fromkeys("/".join(scopes) for _, scopes in call_sites_in(jaxpr) if scopes))[:8]
        raise ValueError(
            f"{argument}={unmatched[0]!r} matches no op's name stack or file.py:line; "
            + (f"the name stacks start with {names}" if names else "the function has no named scopes")
        )
    return marked
