"""The primitives that call a jaxpr, and where each keeps it. Every walk reads them from here."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxops.base import compat
from jaxops.ir.jaxprs import Equation, Var, opened


class Call(enum.Flag):
    JIT = enum.auto()
    CHECKPOINT = enum.auto()
    CLOSED = enum.auto()  # What differentiating a scan under a checkpoint leaves.
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()
    SHARD_MAP = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()

    CUSTOM_RULE = CUSTOM_JVP | CUSTOM_VJP
    # `jax.numpy` and `jax.nn` wrap their functions in these.
    FUNCTION = JIT | CUSTOM_JVP
    # The body takes the call's operands, and gives its results.
    DIRECT = JIT | CHECKPOINT | CLOSED | CUSTOM_RULE | SHARD_MAP
    # `with_first_operands` can give these more operands.
    EXTENSIBLE = JIT | CHECKPOINT | SCAN
    LOOP = SCAN | WHILE
    CONTROL_FLOW = LOOP | COND


# Each primitive's kind, and the parameter that holds its body. A cond's holds a tuple of them.
_CALLS = {
    "jit": (Call.JIT, "jaxpr"),
    "remat2": (Call.CHECKPOINT, "jaxpr"),
    "checkpoint": (Call.CHECKPOINT, "jaxpr"),
    "closed_call": (Call.CLOSED, "call_jaxpr"),
    "custom_jvp_call": (Call.CUSTOM_JVP, "call_jaxpr"),
    "custom_vjp_call": (Call.CUSTOM_VJP, "call_jaxpr"),
    "shard_map": (Call.SHARD_MAP, "jaxpr"),
    "scan": (Call.SCAN, "jaxpr"),
    "while": (Call.WHILE, "body_jaxpr"),
    "cond": (Call.COND, "branches"),
}
_NO_CALL = Call(0), ""


def call_kind(eqn: Equation) -> Call:
    """It is false for any other primitive."""
    return _CALLS.get(eqn.primitive.name, _NO_CALL)[0]


def is_call(eqn: Equation, kinds: Call) -> bool:
    return eqn.primitive.name in _CALLS and call_kind(eqn) in kinds


def body_of(eqn: Equation) -> Any:
    """Of any call but a cond, with its constants."""
    return eqn.params[_CALLS[eqn.primitive.name][1]]


def alternatives(eqn: Equation) -> tuple[Any, ...]:
    """The jaxprs that may give a call's results: a cond's branches, or else the one body."""
    return body_of(eqn) if is_call(eqn, Call.COND) else (body_of(eqn),)


def with_body(eqn: Equation, body: Any) -> dict[str, Any]:
    """The change to a call's parameters that gives it this body, or a cond these branches."""
    return {_CALLS[eqn.primitive.name][1]: body}


def is_plain_jit(eqn: Equation) -> bool:
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in layouts)
        or params["compiler_options_kvs"]
    )


def with_first_operands(eqn: Equation, body: Any, operands: Sequence[Var]) -> Equation:
    """A jit, a checkpoint or a scan, with a body that takes more operands before its own."""
    params, count = eqn.params | with_body(eqn, body), len(operands)
    if is_call(eqn, Call.SCAN):
        params |= compat.with_more_scan_consts(eqn, count)
    padding = {
        "in_shardings": compat.NO_SHARDING,
        "in_layouts": None,
        "donated_invars": False,
        "prevent_cse": False,
    }
    params |= {
        name: (value,) * count + params[name]
        for name, value in padding.items()
        if isinstance(params.get(name), tuple)
    }
    return eqn.replace(invars=[*operands, *eqn.invars], params=params)


def with_results(eqn: Equation, body: Any, results: Sequence[Var]) -> Equation:
    """A plain jit or a checkpoint, with a body that gives other results."""
    params = eqn.params | with_body(eqn, body)
    if is_call(eqn, Call.JIT):
        params |= {
            "out_shardings": (compat.NO_SHARDING,) * len(results),
            "out_layouts": (None,) * len(results),
        }
    return eqn.replace(outvars=list(results), params=params)


def with_alternatives(eqn: Equation, change: Callable[[Any], Any]) -> dict[str, Any]:
    changed = tuple(map(change, alternatives(eqn)))
    return with_body(eqn, changed if is_call(eqn, Call.COND) else changed[0])


def inner_jaxprs(eqn: Equation) -> list[Any]:
    """All that an equation runs, whether or not its primitive is listed here, without their constants."""
    # The jaxpr of a scatter or reduction only says how elements combine.
    if not eqn.params or eqn.primitive.name.startswith(("scatter", "reduce")):
        return []
    if is_call(eqn, Call.EXTENSIBLE):  # Fusion may have made the body a `Program`.
        return [opened(body_of(eqn))]
    return list(jaxprs_in_params(eqn.params))


def first_body_operand(eqn: Equation) -> int:
    """A cond's index, and the constants of a while's condition, come before what the body takes."""
    return eqn.params["cond_nconsts"] if is_call(eqn, Call.WHILE) else int(is_call(eqn, Call.COND))


def carry_of(loop: Equation) -> range:
    """Which of its body's inputs a loop carries."""
    if is_call(loop, Call.SCAN):
        return compat.scan_carry(loop)
    return range(loop.params["body_nconsts"], len(loop.invars) - first_body_operand(loop))


def trips(eqn: Equation) -> int:
    """How often it runs each of its jaxprs. Where only the run can tell, that counts as once."""
    length = eqn.params["length"] if is_call(eqn, Call.SCAN) else 1
    return length if isinstance(length, int) else 1
