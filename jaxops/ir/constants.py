"""The values that are known while tracing."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxops.ir import elementwise
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import MOVES, Layout, after, before
from jaxops.ir.jaxprs import Equation, Var

_DEEPEST = 64
_KEEP_VALUES = ("copy", "name", "reshard", "sharding_constraint", "stop_gradient")
_FOLDED = frozenset((*MOVES, *_KEEP_VALUES, *elementwise.NAMES, "iota"))
# An array may outgrow its inputs only up to this size, so that a long mask is never built.
_SMALL = 4096


def _is_uniform(array: np.ndarray) -> bool:
    """A weight shows that it isn't by its first few values."""
    return array.size > 0 and all((part == array.flat[0]).all() for part in (array.flat[:16], array))


class Constants:
    """Equations are added in the order in which they run. Values are computed when they are asked for."""

    def __init__(self, consts: dict[Var, Any]) -> None:
        self.stored = {
            var: value
            for var, value in consts.items()
            if not isinstance(value, jax.core.Tracer)
            and isinstance(var.aval, jax.core.ShapedArray)
            and elementwise.is_real(var.aval.dtype)
        }
        self._depths = dict.fromkeys(self.stored, 0)
        self._makers: dict[Var, Equation] = {}
        self._scalars: dict[Var, np.ndarray | None] = {}
        self._arrays: dict[Var, np.ndarray | None] = {}

    def __contains__(self, var: Var) -> bool:
        return isinstance(var, Literal) or var in self._depths

    def store(self, var: Var, value: np.ndarray) -> None:
        self.stored[var], self._depths[var] = value, 0

    def add(self, eqn: Equation) -> None:
        name = eqn.primitive.name
        if name not in _FOLDED or not all(map(self.__contains__, eqn.invars)):
            return
        depth = 1 + max((self._depths[var] for var in eqn.invars if not isinstance(var, Literal)), default=0)
        if depth <= _DEEPEST and (name not in elementwise.NAMES or elementwise.is_computable(eqn)):
            self._depths[eqn.outvars[0]], self._makers[eqn.outvars[0]] = depth, eqn

    def scalar(self, var: Var) -> np.ndarray | None:
        """The value that fills it, in its dtype."""
        aval = var.aval
        if isinstance(var, Literal):
            return (
                np.asarray(var.val, aval.dtype)
                if elementwise.is_real(aval.dtype) and not aval.shape
                else None
            )
        if var in self._depths and var not in self._scalars:
            self._scalars[var] = self._scalar(var)
        return self._scalars.get(var)

    def _scalar(self, var: Var) -> np.ndarray | None:
        if var in self.stored:
            array = np.asarray(self.stored[var], var.aval.dtype)
            return np.asarray(array.flat[0]) if _is_uniform(array) else None
        eqn = self._makers[var]
        operands = list(map(self.scalar, eqn.invars))
        if not operands or any(each is None for each in operands):
            return None
        return elementwise.computed(eqn, operands) if eqn.primitive.name in elementwise.NAMES else operands[0]

    def array(self, var: Var) -> np.ndarray | None:
        """Of its rank, with the size 1 where it is a broadcast."""
        if (scalar := self.scalar(var)) is not None:
            return scalar.reshape([1] * var.aval.ndim)
        if isinstance(var, Literal):
            return array if elementwise.is_real((array := np.asarray(var.val)).dtype) else None
        if var in self._depths and var not in self._arrays:
            is_static = all(isinstance(size, int) and size for size in var.aval.shape)
            self._arrays[var] = self._array(var) if is_static else None
        return self._arrays.get(var)

    def _array(self, var: Var) -> np.ndarray | None:
        if var in self.stored:
            return np.asarray(self.stored[var], var.aval.dtype)
        eqn, shape = self._makers[var], var.aval.shape
        operands: list[Any] = list(map(self.array, eqn.invars))
        if any(each is None for each in operands):
            return None
        if eqn.primitive.name == "iota":
            sizes = [size if place == eqn.params["dimension"] else 1 for place, size in enumerate(shape)]
            return np.arange(np.prod(sizes)).astype(var.aval.dtype).reshape(sizes)
        if eqn.primitive.name in MOVES:
            return _moved(eqn, operands[0])
        if eqn.primitive.name in _KEEP_VALUES:
            return operands[0]
        size = np.prod(np.broadcast_shapes(*(each.shape for each in operands)))
        return (
            elementwise.computed(eqn, operands) if size <= max(_SMALL, *(x.size for x in operands)) else None
        )


def laid_out(array: np.ndarray, layout: Layout) -> Layout:
    """Of a constant's array, given its variable's."""
    return layout.with_dims(
        () if size == 1 else dim for size, dim in zip(array.shape, layout.dims, strict=True)
    )


def _moved(move: Equation, array: np.ndarray) -> np.ndarray | None:
    if source := before(move, target := Layout.of(move.outvars[0])):
        return arranged(array, laid_out(array, source), target)
    result = after(move, source := Layout.of(move.invars[0]))
    return result and arranged(array, laid_out(array, source), result)
