"""Values that are known while tracing: numbers, and arrays of indices."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxops.fusion.graph import Graph
from jaxops.ir.jaxprs import Equation, Var

_DEEPEST = 8
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "neg": operator.neg,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "pow": np.power,
}
_COPIES = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pvary",
    "reshape",
    "reshard",
    "stop_gradient",
    "transpose",
)


def given_value(graph: Graph, var: Var) -> Any:
    value = var.val if isinstance(var, Literal) else graph.consts.get(var)
    return None if isinstance(value, jax.core.Tracer) else value


@np.errstate(all="ignore")
def number(graph: Graph, var: Var, depth: int = _DEEPEST) -> float | None:
    """The real number that fills `var`."""
    dtype = var.aval.dtype
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if not (is_float or jnp.issubdtype(dtype, jnp.integer)):
        return None
    if (given := given_value(graph, var)) is not None:
        return None if np.ndim(given) else float(given)
    eqn = graph.maker(var, *_COPIES, *(_ARITHMETIC if is_float else ()))
    if eqn is None or not depth:
        return None
    operands = [number(graph, each, depth - 1) for each in eqn.invars]
    if None in operands:
        return None
    value = _ARITHMETIC.get(eqn.primitive.name, lambda first, *_: first)(*operands)
    return float(np.asarray(value).astype(dtype))


def _spread(array: np.ndarray, axes: Any, rank: int) -> np.ndarray | None:
    sizes = dict(zip(axes, array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in range(rank)]) if list(axes) == sorted(axes) else None


def _computed(eqn: Equation, operands: list[Any]) -> np.ndarray | None:
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    if name == "iota":
        axis = eqn.params["dimension"]
        return _spread(np.arange(out.shape[axis]).astype(out.dtype), [axis], out.ndim)
    if name == "broadcast_in_dim":
        return _spread(operands[0], eqn.params["broadcast_dimensions"], out.ndim)
    if name == "reshape" and eqn.params["dimensions"] is None:
        return operands[0].reshape(out.shape) if operands[0].size == math.prod(out.shape) else None
    if name == "select_n" and len(operands) == 3:
        return np.where(operands[0], operands[2], operands[1])
    if name in ("add", "lt"):
        return (np.add if name == "add" else np.less)(*operands)
    return operands[0].astype(out.dtype) if name in ("convert_element_type", "pvary") else None


def indices(graph: Graph, var: Var, depth: int = _DEEPEST) -> np.ndarray | None:
    """An array of integers or booleans that broadcasts to `var`."""
    if np.dtype(var.aval.dtype).kind not in "iub" or not all(
        isinstance(size, int) for size in var.aval.shape
    ):
        return None
    if (given := given_value(graph, var)) is not None:
        return np.asarray(given)
    names = "add", "broadcast_in_dim", "convert_element_type", "iota", "lt", "pvary", "reshape", "select_n"
    if not depth or (eqn := graph.maker(var, *names)) is None:
        return None
    operands = [indices(graph, each, depth - 1) for each in eqn.invars]
    return None if any(each is None for each in operands) else _computed(eqn, operands)
