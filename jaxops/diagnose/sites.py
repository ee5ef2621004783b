"""Where in the user's code an op comes from, and the patterns for `full_scopes` that name such places."""

import collections
import functools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jaxops.amp.regions import CallSite
from jaxops.base import compat
from jaxops.base.sources import user_lines
from jaxops.ir.jaxprs import Equation


class SourceSite(NamedTuple):
    source: str
    scopes: tuple[str, ...]
    # The line by which `full_scopes` reaches it. For a step of a derivative rule, that is the call's.
    handle: str

    @property
    def scope(self) -> str:
        """For the user, who didn't write the jits inside our ops."""
        return "/".join(name for name in self.scopes if not name.startswith("jit(jaxops_"))


class CallContext(NamedTuple):
    """What is around an equation."""

    tracebacks: tuple[Any, ...] = ()
    scopes: tuple[str, ...] = ()
    loops: tuple[
        tuple[int, bool], ...
    ] = ()  # Each one's length, or 0 if unknown, and whether it is reversed.
    is_in_op: bool = False  # One of ours, whose steps all belong to its call.

    def at(self, eqn: Equation) -> "CallContext":
        if self.is_in_op:
            return self
        scopes = (*self.scopes, *compat.scope_names(eqn))
        return self._replace(tracebacks=(eqn.source_info.traceback, *self.tracebacks), scopes=scopes)

    def inside(self, jit: str) -> "CallContext":
        """Our ops and products are traced once for all their calls, so their steps have the first's lines."""
        is_op = jit.startswith("jaxops_") and jit != "jaxops_chain"
        return self._replace(scopes=(*self.scopes, f"jit({jit})"), is_in_op=self.is_in_op or is_op)


def _is_subsequence(short: Sequence[str], long: Sequence[str]) -> bool:
    rest = iter(long)
    return all(name in rest for name in short)


class Sites:
    """Knows the places of the function as it was written."""

    def __init__(self, places: Iterable[CallSite]) -> None:
        self._scopes: dict[str, list[tuple[str, ...]]] = collections.defaultdict(list)
        for line, scopes in sorted(places, key=lambda place: -len(place[1])):
            self._scopes[line].append(scopes)
        self._lines_of = functools.cache(lambda traceback: tuple(user_lines([traceback])))
        self._as_written = functools.cache(self._scopes_as_written)

    def lines(self, context: CallContext) -> list[str]:
        """Innermost first."""
        return [line for traceback in context.tracebacks for line in self._lines_of(traceback)]

    def of(self, context: CallContext) -> SourceSite:
        lines = self.lines(context) or [""]
        handle = next((line for line in lines if line in self._scopes), "")
        return SourceSite(lines[0], self._as_written(handle, context.scopes), handle)

    def _scopes_as_written(self, line: str, scopes: tuple[str, ...]) -> tuple[str, ...]:
        """A backward pass repeats some scopes, and JAX and autocast add their own."""
        return next((each for each in self._scopes.get(line, ()) if _is_subsequence(each, scopes)), ())

    def _line_pattern(self, line: str) -> str:
        short = f"{re.escape(os.path.basename(line))}$"
        is_clear = all(other == line for other in self._scopes if re.search(short, other))
        return short if is_clear else f"^{re.escape(line)}$"

    def patterns(self, chosen: Collection[SourceSite], every: Collection[SourceSite]) -> list[str]:
        """Each is a line or a name stack, whichever takes along fewer of the other sites."""
        patterns, left = [], dict.fromkeys(chosen)
        while left:
            site = next(iter(left))
            options = {}
            if site.handle:
                options[self._line_pattern(site.handle)] = [
                    each for each in every if each.handle == site.handle
                ]
            if site.scopes:
                pattern = f"^{re.escape('/'.join(site.scopes))}$"
                options[pattern] = [each for each in every if each.scopes == site.scopes]
            best = min(
                options, key=lambda key: sum(each not in chosen for each in options[key]), default=None
            )
            patterns += [best] if best else []
            for each in options[best] if best else [site]:
                left.pop(each, None)
        return patterns
