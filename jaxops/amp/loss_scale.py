"""Loss scales, with jmp's arguments and fields.

Each is a named tuple of arrays, which jit, Orbax, `flax.serialization` and Equinox's filters all take apart
and put together whole. Each is a dataclass too, like jmp's, so `dataclasses.replace` works.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.base.dtypes import FLOATS, working_dtype
from jaxops.base.nnx_objects import without_variables

Tree = TypeVar("Tree")

LARGEST_SCALE = 2.0**127
_SMALLEST_SCALE, _LARGEST_FLOAT = 2.0**-126, float(np.finfo(np.float32).max)
# A value of `counter`, since stored states have no room for another field.
OVERFLOWED_AT_FLOOR = -1


def _number(argument: str, value: Any, dtype: Any, lowest: float, highest: float) -> Array:
    is_number = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not is_number:
        raise TypeError(f"{argument} must be a number; got {value!r}")
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value).astype(dtype)
    # Compared in NumPy, since JAX would trace the comparison under jit.
    exact = np.asarray(value, np.float64)
    if not np.all((lowest <= exact) & (exact <= highest)) or (dtype == np.int32 and np.any(exact % 1)):
        kind = "a whole number" if dtype == np.int32 else "a number"
        raise ValueError(f"{argument} must be {kind} from {lowest:g} to {highest:g}; got {value}")
    return jnp.asarray(value if isinstance(value, jax.Array) else exact.astype(dtype), dtype)


def _scale(argument: str, value: Any) -> Array:
    return _number(argument, value, np.float32, _SMALLEST_SCALE, _LARGEST_FLOAT)


def _map_floats(function: Callable[[Array], Array], tree: Tree) -> Tree:
    def apply(leaf: Any) -> Any:
        dtype = np.dtype(np.float32) if type(leaf) is float else getattr(leaf, "dtype", None)
        if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
            return leaf
        leaf = jnp.asarray(leaf)
        return function(
            leaf.astype(working_dtype(leaf.dtype)) if leaf.dtype in FLOATS or leaf.itemsize == 1 else leaf
        )

    return jax.tree.map(apply, tree)


class _LossScaleBase:
    keeps_its_dtypes = True
    loss_scale: Any

    def __bool__(self) -> bool:
        return True

    def scale(self, tree: Tree) -> Tree:
        """Multiplies in float32, and returns float32: a scaled loss rarely fits in float16."""
        scale = without_variables(self.loss_scale)
        return _map_floats(lambda leaf: leaf * scale.astype(leaf.dtype), tree)

    def unscale(self, tree: Tree) -> Tree:
        """Divides in float32, and returns float32. Integer and `float0` leaves pass through."""
        scale = without_variables(self.loss_scale)
        # XLA divides by multiplying with the reciprocal, and that of the largest scale would flush to zero.
        first = jnp.where(scale > 2.0**64, np.float32(2.0**-64), np.float32(1))
        first, second = lax.optimization_barrier((first, 1 / (scale * first)))
        return _map_floats(lambda leaf: leaf * first.astype(leaf.dtype) * second.astype(leaf.dtype), tree)

    def adjust(self, grads_finite: ArrayLike) -> Self:
        """The loss scale for the next step."""
        return self


def _pytree(cls: Any) -> Any:
    keys = [jax.tree_util.GetAttrKey(field) for field in cls._fields]
    # Transformations rebuild trees around placeholders, which the constructor's checks would refuse.
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda scale: (list(zip(keys, scale, strict=True)), None),
        lambda _, leaves: tuple.__new__(cls, leaves),
    )
    return cls


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class NoOpLossScale(_LossScaleBase, collections.namedtuple("NoOpLossScale", [])):  # type: ignore[misc]
    """A loss scale that changes nothing, for bfloat16 and float32 training."""

    @property
    def loss_scale(self) -> int:
        return 1

    def scale(self, tree: Tree) -> Tree:
        return tree

    def unscale(self, tree: Tree) -> Tree:
        return tree


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class StaticLossScale(collections.namedtuple("StaticLossScale", ["loss_scale"]), _LossScaleBase):  # type: ignore[misc]
    """A fixed loss scale, held in float32."""

    loss_scale: Array

    def __new__(cls, loss_scale: ArrayLike) -> Self:
        return tuple.__new__(cls, [_scale("loss_scale", loss_scale)])


_FIELDS = ["loss_scale", "counter", "period", "factor", "min_loss_scale", "max_loss_scale"]


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class DynamicLossScale(collections.namedtuple("DynamicLossScale", _FIELDS), _LossScaleBase):  # type: ignore[misc]
    """A loss scale that shrinks on overflow, and grows after `period` good steps in a row.

    All six fields are leaves, so they survive `jit`, Orbax, `flax.serialization`, Equinox's filters and
    `nnx.Optimizer`. A first scale outside its bounds, or a `period` or `factor` below 1, raises.

    Args:
        loss_scale: The first scale. It is held in float32, whatever it is given as.
        counter: Good steps since the scale last changed. `mixed_precision` sets it to -1 when a step
            overflows at the floor.
        period: How many good steps it takes to grow.
        factor: By how much it grows or shrinks.
        min_loss_scale: The floor. With 0, the scale stops at float32's smallest normal number.
        max_loss_scale: The ceiling.

    Example:
        >>> import jaxops
        >>> jaxops.DynamicLossScale(1024).adjust(False).loss_scale
        Array(512., dtype=float32)
    """

    loss_scale: Array
    counter: Array
    period: Array
    factor: Array
    min_loss_scale: Array
    max_loss_scale: Array

    def __new__(
        cls,
        loss_scale: ArrayLike = 2.0**16,
        counter: ArrayLike = 0,
        period: ArrayLike = 2000,
        factor: ArrayLike = 2,
        min_loss_scale: ArrayLike = 1,
        max_loss_scale: ArrayLike = LARGEST_SCALE,
    ) -> Self:
        fields = [
            _scale("loss_scale", loss_scale),
            _number("counter", counter, np.int32, OVERFLOWED_AT_FLOOR, 2**31 - 1),
            _number("period", period, np.int32, 1, 2**31 - 1),
            _number("factor", factor, np.float32, 1, LARGEST_SCALE),
            _number("min_loss_scale", min_loss_scale, np.float32, 0, _LARGEST_FLOAT),
            _scale("max_loss_scale", max_loss_scale),
        ]
        bounded = (min_loss_scale, loss_scale, max_loss_scale)
        if not any(isinstance(value, jax.core.Tracer) for value in bounded):
            low, value, high = (np.asarray(value, np.float32) for value in bounded)
            if np.any((value < low) | (value > high)):
                raise ValueError(
                    f"loss_scale must be from min_loss_scale={low} to max_loss_scale={high}; got {value}"
                )
        return tuple.__new__(cls, fields)

    def adjust(self, grads_finite: ArrayLike) -> Self:
        if np.shape(grads_finite) != ():
            raise ValueError(
                f"grads_finite must be one boolean, as from all_finite; got shape {np.shape(grads_finite)}"
            )
        now = without_variables(self)
        good_steps = jnp.maximum(now.counter, 0)
        grows = good_steps >= now.period - 1
        grown = jnp.where(grows, jnp.minimum(now.loss_scale * now.factor, now.max_loss_scale), now.loss_scale)
        shrunk = jnp.maximum(now.loss_scale / now.factor, jnp.maximum(now.min_loss_scale, _SMALLEST_SCALE))
        return now._replace(
            loss_scale=jnp.where(grads_finite, grown, shrunk),
            counter=jnp.where(jnp.logical_and(grads_finite, ~grows), good_steps + 1, 0),
        )


LossScale = NoOpLossScale | StaticLossScale | DynamicLossScale


def adjusted_and_marked(scale: LossScale, grads_finite: Array) -> LossScale:
    """`adjust`, which also records an overflow that the scale couldn't shrink for. jmp's doesn't."""
    new: Any = scale.adjust(grads_finite)
    if not isinstance(scale, DynamicLossScale):
        return new
    at_floor = ~grads_finite & (new.loss_scale >= scale.loss_scale)
    return new._replace(counter=jnp.where(at_floor, OVERFLOWED_AT_FLOOR, new.counter))


def as_loss_scale(value: Any) -> LossScale:
    """From one of ours or jmp's, None, a number or "dynamic"."""
    if isinstance(value, LossScale):
        return value
    if value is None:
        return NoOpLossScale()
    if isinstance(value, str) and value.strip().lower() == "dynamic":
        return DynamicLossScale()
    if isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        return StaticLossScale(value)
    for cls in (NoOpLossScale, StaticLossScale, DynamicLossScale):
        if type(value).__name__ == cls.__name__:
            return cls(**vars(value))
    raise TypeError(f"loss_scale must be a loss scale, a number, 'dynamic' or None; got {value!r}")
