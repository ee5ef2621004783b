"""Chooses some of a test's cases, so that every value, or every pair of values, of its options occurs."""

import collections
import itertools
import zlib

# Equal values of these types are one value. Any other is known by its identity.
_PLAIN = (str, int, float, type(None))


def _value(value):
    if isinstance(value, tuple):
        return tuple(map(_value, value))
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _combinations(options, strength):
    values = [(name, _value(options[name])) for name in sorted(options)]
    return set(itertools.combinations(values, min(strength, len(values))))


def covering(cases, strength):
    """Names from `{name: {option: value}}`, whose cases have each combination of `strength` values."""
    # By a hash, so that a tie doesn't always go to the first implementation and dtype.
    order = sorted(cases, key=lambda name: zlib.crc32(name.encode()))
    uncovered = {name: _combinations(cases[name], strength) for name in order}
    chosen = set()
    while uncovered:
        chosen.add(best := max(uncovered, key=lambda name: len(uncovered[name])))
        covered = uncovered[best]
        uncovered = {name: rest for name, each in uncovered.items() if (rest := each - covered)}
    return chosen


def left_out(items, strength):
    """Of pytest's items."""
    tests = collections.defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec"):
            tests[item.nodeid.partition("[")[0]][item.nodeid] = item.callspec.params
    dropped = {name for cases in tests.values() for name in cases.keys() - covering(cases, strength)}
    return {item for item in items if item.nodeid in dropped}
