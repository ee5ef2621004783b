"""How one parameter, its float32 weight and its update relate."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, rounded_in_float32

# Adding it changes no value. Adding 0.0 would change -0.0.
NO_CHANGE = -0.0
# So many parameters tell a cast of them all from an edit.
_EVIDENCE = 1024
_OTHER_HALF = {FLOAT16: BFLOAT16, BFLOAT16: FLOAT16}


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    )


def is_half(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in (FLOAT16, BFLOAT16)


def widened(leaf: Any) -> Any:
    return leaf.astype(FLOAT32) if is_half(leaf) else leaf


def _is_rounding(param: Array, master: Array, *dtypes: np.dtype) -> Array:
    """Whether it is the master, cast to each of these in turn."""
    return param.astype(FLOAT32) == functools.reduce(rounded_in_float32, dtypes, master)


def _were_cast(pairs: list[tuple[Array, Array]], dtype: np.dtype) -> Array:
    """Whether these parameters had the other half dtype at the last step, judged by the smallest of them.

    A small edit can land on such a rounding too, but hardly in every element. Where it does, the edit
    before it has left a master that is almost a float16, as few others are.
    """
    pairs = sorted(pairs, key=lambda pair: pair[0].size)
    sizes = np.cumsum([param.size for param, _ in pairs])
    fit, tell = [], []
    for param, master in pairs[: np.searchsorted(sizes, _EVIDENCE) + 1]:
        is_off_the_grid = jnp.abs(master - rounded_in_float32(master, FLOAT16)) > 2.0**-15 * jnp.abs(master)
        fit.append(_is_rounding(param, master, _OTHER_HALF[dtype], dtype).all())
        tell.append((is_off_the_grid & ~_is_rounding(param, master, dtype)).any())
    return jnp.stack(fit).all() & jnp.stack(tell).any()


def weights_of(params: Any, masters: Any, on_every_device: Callable[[Array], Array]) -> Any:
    """Each master, wherever its parameter is still a rounding of it. Elsewhere the user has changed that."""
    structure: Any = jax.tree.structure(params)
    pairs = list(zip(jax.tree.leaves(params), structure.flatten_up_to(masters), strict=True))
    were_cast = {
        dtype: on_every_device(_were_cast(alike, dtype))
        for dtype in _OTHER_HALF
        if (
            alike := [
                (param, master) for param, master in pairs if master is not None and param.dtype == dtype
            ]
        )
    }

    def weight(param: Array, master: Array | None) -> Array:
        if master is None:
            return widened(param)
        agrees = _is_rounding(param, master, dtype := param.dtype)
        if dtype in were_cast:
            agrees |= were_cast[dtype] & _is_rounding(param, master, _OTHER_HALF[dtype], dtype)
        else:  # It has been widened, as Equinox's `apply_updates` does.
            agrees |= _is_rounding(param, master, FLOAT16) | _is_rounding(param, master, BFLOAT16)
        return jnp.where(agrees, master, param.astype(FLOAT32))

    return structure.unflatten([weight(*pair) for pair in pairs])


def change_towards(target: Array, param: Array) -> Array:
    """An infinity that stays where it is would otherwise change by NaN."""
    wide = param.astype(FLOAT32)
    return jnp.where(target == wide, NO_CHANGE, target - wide)
