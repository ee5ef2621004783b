"""Checks the arguments of a norm, and runs it. The functions and the layers share this."""

from typing import Any

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.norm.rule import Norm


def checked_epsilon(value: Any, argument: str = "epsilon") -> float:
    if (epsilon := validate.number(argument, value)) < 0:
        raise ValueError(f"{argument} must be 0 or more; got {value}")
    return epsilon


def normalise(
    kind: type[Norm],
    x: Any,
    scale: Any,
    bias: Any,
    *,
    epsilon: Any,
    scale_offset: Any = 0.0,
    residual: Any = None,
    out_dtype: Any = None,
    implementation: str | None = None,
) -> Any:
    """`layer_norm`, for either kind."""
    x = validate.float_array("x", x)
    if not x.shape:
        raise ValueError("x must have an axis to normalise; got shape ()")
    operands = {"x": x}
    if residual is not None:
        operands["residual"] = validate.shaped_array("residual", residual, x.shape, "like x")
    sum_dtype = None if residual is None else result_dtype(*operands.values())
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None:
            operands[name] = validate.shaped_array(name, vector, x.shape[-1:], f"since x has {x.shape}")
    op = kind(
        epsilon=checked_epsilon(epsilon),
        scale_offset=validate.number("scale_offset", scale_offset),
        results=("out",) if residual is None else ("out", "sum"),
        sum_dtype=sum_dtype,
        out_dtype=x.dtype if out_dtype is None else validate.float_dtype("out_dtype", out_dtype),
        out_dtype_is_explicit=out_dtype is not None,
    )
    results = apply(current_settings(implementation), op, operands)
    return results["out"] if residual is None else (results["out"], results["sum"])
