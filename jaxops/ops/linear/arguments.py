"""The arguments that `linear`, `linear_grad` and `gated_mlp` share."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.linear.layer import Layer
from jaxops.policy import compute_dtype
from jaxops.recipe import Recipe, checked_recipe, warn_if_no_faster


def _precision(precision: Any) -> Any:
    """Resolves what `jnp.matmul` accepts, now: the backward is traced outside `default_matmul_precision`."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT  # type: ignore[attr-defined, unused-ignore]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    if isinstance(
        precision, str
    ) and precision.strip().upper() in lax.DotAlgorithmPreset.__members__.keys() - {"DEFAULT"}:
        return lax.DotAlgorithmPreset[precision.strip().upper()]
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    try:
        left, right = (
            lax.Precision(side.strip().lower() if isinstance(side, str) else side) for side in pair
        )
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest', a lax.Precision, a pair of those, "
            f"or a dot algorithm; got {precision!r}"
        ) from None
    return left, right


def make_layer(
    dtype: np.dtype,
    precision: Any,
    activation: str | None = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    recipe: Recipe | None = None,
) -> Layer:
    return Layer(
        activation=activation,
        transpose_x=transpose_x,
        transpose_w=transpose_w,
        compute_dtype=dtype,
        precision=_precision(precision),
        recipe=recipe,
    ).in_dtype(dtype)


def recipe_of_call(quantize: Any) -> Recipe | None:
    recipe = checked_recipe(quantize)
    warn_if_no_faster(recipe)
    return recipe


def checked_layer(
    x: Array,
    w: Array,
    activation: Any,
    transpose_x: Any,
    transpose_w: Any,
    policy: Any,
    precision: Any,
    quantize: Any = None,
) -> tuple[Layer, tuple[int, ...]]:
    """The layer, and the shape of its output."""
    transpose_x, transpose_w = (
        validate.flag("transpose_x", transpose_x),
        validate.flag("transpose_w", transpose_w),
    )
    x_form, w_form = "[K, ...]" if transpose_x else "[..., K]", "[N, K]" if transpose_w else "[K, N]"
    if x.ndim < 1 or w.ndim != 2 or x.shape[0 if transpose_x else -1] != w.shape[transpose_w]:
        raise ValueError(f"x must have shape {x_form} and w {w_form}; got x {x.shape} and w {w.shape}")
    rows = x.shape[1:] if transpose_x else x.shape[:-1]

    dtype = result_dtype(x, w) if policy is None else compute_dtype(policy)
    if activation is not None:
        activation = validate.one_of("activation (if not None)", activation, ACTIVATIONS)
    layer = make_layer(dtype, precision, activation, transpose_x, transpose_w, recipe_of_call(quantize))
    return layer, (*rows, w.shape[not transpose_w])
