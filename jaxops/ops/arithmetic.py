"""`add`, `subtract`, `multiply` and `divide`, for any mix of dtypes and any broadcast."""

import dataclasses

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops import checks
from jaxops.dispatch import Labels, Op, Run, Shapes, Wanted, apply, by_operand, gradient_dtypes
from jaxops.dtypes import result_dtype, working_dtype
from jaxops.kernels.elementwise_stages import ArithmeticBackward, ArithmeticForward, gradient_reads
from jaxops.kernels.stage import Arrays
from jaxops.settings import current_settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic(Op):
    """Its operands have the same rank."""

    op: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.op

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        stage = ArithmeticForward(op=self.op, result_dtypes=(("out", self.out_dtype),))
        saved = {
            name: operands[name]
            for wanted in sorted(perturbed)
            for name in gradient_reads(self.op, f"d{wanted}")
        }
        return run(stage, operands), saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dout = cotangents["out"]

        def summed_axes(name: str) -> tuple[int, ...]:
            shape = wanted[name].shape if name in wanted else dout.shape
            return tuple(axis for axis in range(-dout.ndim, 0) if shape[axis] != dout.shape[axis])

        # A kernel would only copy these.
        unchanged = {
            name: dout
            for name in {"add": ("x", "y"), "subtract": ("x",)}.get(self.op, ())
            if name in wanted and (wanted[name].shape, wanted[name].dtype) == (dout.shape, dout.dtype)
        }
        dtypes = gradient_dtypes(wanted, tuple(name for name in ("x", "y") if name not in unchanged))
        if not dtypes:
            return unchanged
        stage = ArithmeticBackward(
            op=self.op, dx_axes=summed_axes("x"), dy_axes=summed_axes("y"), result_dtypes=dtypes
        )
        return unchanged | by_operand(run(stage, {"dout": dout, **saved}))

    def labels(self, shapes: Shapes) -> Labels:
        labels = {
            name: tuple(None if size == 1 else axis for axis, size in enumerate(shapes[name]))
            for name in "xy"
        }
        # The larger operand stays where it is.
        order = sorted(labels, key=lambda name: labels[name].count(None))
        return {**{name: labels[name] for name in order}, "out": tuple(range(len(shapes["x"])))}

    def broadcasts(self, operand: str) -> bool:
        return True


def _arithmetic(
    op: str, x: ArrayLike, y: ArrayLike, out_dtype: DTypeLike | None, implementation: str | None
) -> Array:
    operands = {"x": checks.array_or_scalar("x", x), "y": checks.array_or_scalar("y", y)}
    rank = len(checks.broadcast_shape(**operands))
    promoted = result_dtype(*operands.values())
    dtype = promoted if out_dtype is None else checks.float_dtype("out_dtype", out_dtype)

    def aligned(operand: Array) -> Array:
        if operand.weak_type:  # A Python scalar is a float64 when 64-bit types are on.
            operand = operand.astype(working_dtype(promoted, dtype))
        return lax.expand_dims(operand, range(rank - operand.ndim))

    operands = {name: aligned(operand) for name, operand in operands.items()}
    return apply(
        current_settings(implementation),
        Arithmetic(op=op, out_dtype=dtype, out_dtype_is_explicit=out_dtype is not None),
        operands,
    )["out"]


def add(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x + y` in float32, and rounds it once.

    Each gradient has its operand's dtype and shape. Along a broadcast it is summed in float32, from unrounded
    terms.

    Args:
        x: An array of any float dtype, or a Python scalar, which keeps float32 precision.
        y: Likewise. The two broadcast as in NumPy.
        out_dtype: The result's dtype. By default the arrays promote as in `jax.numpy`, and a Python scalar
            doesn't widen them. `a += b` is `add(a, b, out_dtype=a.dtype)`.
        implementation: For the backward, as in `linear`. The forward is always XLA's, so that it can fuse
            with its neighbours.

    Returns:
        The sum, with the broadcast shape.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.add(jnp.float16(2048), jnp.float32(1.0002), out_dtype=jnp.float16).item()
        2050.0
    """
    return _arithmetic("add", x, y, out_dtype, implementation)


def subtract(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x - y` in float32, and rounds it once. The arguments and gradients are as in `add`."""
    return _arithmetic("subtract", x, y, out_dtype, implementation)


def multiply(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x * y` in float32, and rounds it once. The arguments and gradients are as in `add`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.multiply(jnp.float16(0.01), 65536.0)  # The scalar doesn't fit in float16.
        Array(655.5, dtype=float16)
    """
    return _arithmetic("multiply", x, y, out_dtype, implementation)


def divide(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x / y` in float32, and rounds it once. The arguments and gradients are as in `add`."""
    return _arithmetic("divide", x, y, out_dtype, implementation)
