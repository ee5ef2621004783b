"""Differentiates a function inside a primitive's rule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad


def jvp_of_perturbed(
    function: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp`, closing over the arguments whose tangent is a symbolic zero, so that they cost nothing."""
    perturbed = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def restricted(varied: dict[int, Array]) -> Sequence[Array]:
        return function(*(varied.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(restricted, ({i: primals[i] for i in perturbed},), (perturbed,))
