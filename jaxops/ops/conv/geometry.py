"""A convolution's static arguments, and the shapes that follow from them."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, with_gradients
from jaxops.backends.stage import Avals, Shape
from jaxops.ops.linear.layer import SAVED

_PARAMS = (
    "window_strides",
    "padding",
    "lhs_dilation",
    "rhs_dilation",
    "dimension_numbers",
    "feature_group_count",
    "batch_group_count",
)
OF_OUTPUT = ("out", "dout", *SAVED)


def _placed(spec: Sequence[int], values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value for _, value in sorted(zip(spec, values, strict=True), key=lambda pair: pair[0]))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Under `vmap`, x and the output have more axes in front, which count as batch."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    # Along the spatial axes. A gradient can't tell them from its other operands.
    image: Shape
    kernel: Shape

    @classmethod
    def of(cls, params: Mapping[str, Any], x_shape: Shape, w_shape: Shape) -> "Geometry":
        """From the parameters of JAX's primitive."""
        x_spec, w_spec, _ = params["dimension_numbers"]
        sizes: dict[str, Any] = {
            "image": tuple(x_shape[axis] for axis in x_spec[2:]),
            "kernel": tuple(w_shape[axis] for axis in w_spec[2:]),
        }
        return cls(**{name: params[name] for name in _PARAMS}, **sizes)

    @property
    def params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PARAMS}

    @property
    def rank(self) -> int:
        return len(self.image) + 2

    def spec(self, name: str) -> Sequence[int]:
        """The places of its batch, its channels and its spatial axes, counted from the end."""
        numbers = self.dimension_numbers
        spec = (
            numbers.out_spec
            if name in OF_OUTPUT
            else numbers.rhs_spec
            if name in ("w", "dw")
            else numbers.lhs_spec
        )
        return [axis - self.rank for axis in spec]

    def size(self, operands: Avals, name: str, place: int) -> Any:
        return operands[name].shape[self.spec(name)[place]]

    def output_shape(self, operands: Avals) -> Shape:
        axes = zip(
            self.image,
            self.kernel,
            self.window_strides,
            self.padding,
            self.lhs_dilation,
            self.rhs_dilation,
            strict=True,
        )
        sizes = (
            max(
                (max((size - 1) * spacing + 1, 0) + sum(padding) - (taps - 1) * dilation - 1) // stride + 1, 0
            )
            for size, taps, stride, padding, spacing, dilation in axes
        )
        own = self.size(operands, "x", 0) // self.batch_group_count, self.size(operands, "w", 0), *sizes
        return *operands["x"].shape[: -self.rank], *_placed(self.spec("out"), own)

    def gradient_shape(self, result: str, operands: Avals) -> Shape:
        """Of dx or dw, from dout and the other operand."""
        if result == "dw":
            inputs = self.size(operands, "x", 1) // self.feature_group_count
            return _placed(self.spec("w"), (self.size(operands, "dout", 1), inputs, *self.kernel))
        batch, channels = self.size(operands, "dout", 0), self.size(operands, "w", 1)
        own = batch * self.batch_group_count, channels * self.feature_group_count, *self.image
        return *operands["dout"].shape[: -self.rank], *_placed(self.spec("x"), own)

    def merged(self, name: str, array: Array) -> Array:
        """With any axes in front as part of its batch."""
        extra, batch = array.ndim - self.rank, self.spec(name)[0] + self.rank
        moved = jnp.moveaxis(array, range(extra), range(batch, batch + extra))
        return lax.collapse(moved, batch, batch + extra + 1)

    def split(self, name: str, array: Array, like: str, other: Array) -> Array:
        """Undoes that, given another array that has those axes."""
        front, batch = other.shape[: -self.rank], self.spec(name)[0] + self.rank
        if not front:
            return array
        sizes = *array.shape[:batch], *front, other.shape[self.spec(like)[0]], *array.shape[batch + 1 :]
        return jnp.moveaxis(array.reshape(sizes), range(batch, batch + len(front)), range(len(front)))

    def batch_axis(self, name: str) -> int | None:
        return 0 if name in ("x", "dx", *OF_OUTPUT) and self.batch_group_count == 1 else None

    def labels(self, rank: int) -> AxisLabels:
        """Only the batch and the output's channels can be sharded, and neither if it is in groups."""
        front, whole = tuple(range(rank - self.rank)), (None,) * len(self.image)
        batch: Hashable = "batch" if self.batch_group_count == 1 else None
        channels = "n" if self.feature_group_count == self.batch_group_count == 1 else None
        return with_gradients(
            {
                "x": front + _placed(self.spec("x"), (batch, None, *whole)),
                **dict.fromkeys(
                    ("out", *SAVED), front + _placed(self.spec("out"), (batch, channels, *whole))
                ),
                "w": _placed(self.spec("w"), (channels, None, *whole)),
                "bias": (channels,),
            }
        )
