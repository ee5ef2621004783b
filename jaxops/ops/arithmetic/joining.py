"""`concatenate`, for parts of any dtypes."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.backends.stage import Arrays
from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, apply, labels_except


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concatenate(Op):
    """Operands are named by their index. XLA's copies need no kernel, and fuse with their neighbours."""

    name = "concatenate"
    axis: int
    sizes: tuple[int, ...]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        parts = [operands[str(index)].astype(self.out_dtype) for index in range(len(operands))]
        return {"out": jnp.concatenate(parts, self.axis)}, {}

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dout, edges = cotangents["out"], [0, *itertools.accumulate(self.sizes)]
        return {
            name: lax.slice_in_dim(dout, edges[int(name)], edges[int(name) + 1], axis=self.axis).astype(
                like.dtype
            )
            for name, like in wanted.items()
        }

    def labels(self, shapes: Shapes) -> AxisLabels:
        return dict.fromkeys((*shapes, "out"), labels_except(self.axis, len(shapes["0"])))


def concatenate(
    arrays: Iterable[ArrayLike],
    axis: int = 0,
    *,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Array:
    """Joins arrays along an axis, rounding each straight to the result's dtype.

    Args:
        arrays: Of any float dtypes, with the same shape except along `axis`, where they may be empty.
        axis: The axis to join along.
        out_dtype: The result's dtype. By default the parts promote as in `jax.numpy`.
        implementation: Checked, and otherwise unused: this op is always XLA's.

    Returns:
        The joined array. Each part's gradient has that part's dtype.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.concatenate([jnp.ones(2, jnp.float16), jnp.zeros(1)], out_dtype=jnp.bfloat16)
        Array([1, 1, 0], dtype=bfloat16)
    """
    if not isinstance(arrays, Iterable):
        raise TypeError(f"arrays must be a sequence of arrays; got {type(arrays).__name__}")
    parts = [validate.float_array(f"arrays[{index}]", array) for index, array in enumerate(arrays)]
    if not parts:
        raise ValueError(f"arrays must have at least one array; got {arrays!r}")
    first = parts[0].shape
    along = validate.axis_index("axis", axis, first)
    for index, part in enumerate(parts):
        if part.ndim != len(first) or any(
            part.shape[i] != first[i] for i in range(-part.ndim, 0) if i != along
        ):
            raise ValueError(
                f"shapes must match except along axis {axis}; "
                f"got arrays[0] {first} and arrays[{index}] {part.shape}"
            )
    dtype = result_dtype(*parts) if out_dtype is None else validate.float_dtype("out_dtype", out_dtype)
    op = Concatenate(
        axis=along,
        sizes=tuple(part.shape[along] for part in parts),
        out_dtype=dtype,
        out_dtype_is_explicit=out_dtype is not None,
    )
    return apply(
        current_settings(implementation), op, {str(index): part for index, part in enumerate(parts)}
    )["out"]
