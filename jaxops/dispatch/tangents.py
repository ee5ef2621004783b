"""Differentiates a function inside a primitive's rule."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def jvp_of_perturbed(
    function: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp`, closing over the arguments whose tangent is a symbolic zero, so that they cost nothing."""
    perturbed = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def restricted(varied: dict[int, Array]) -> Sequence[Array]:
        return function(*(varied.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(restricted, ({i: primals[i] for i in perturbed},), (perturbed,))


_reverse_only_p = Primitive("jaxops_reverse_mode_only")


def for_reverse_mode(tangent: Any, op: str) -> Any:
    """It can only be transposed, like a `custom_vjp`'s. Otherwise its error comes before JAX's own."""
    return tangent if type(tangent) is ad.Zero else _reverse_only_p.bind(tangent, op=op)


def _refuse(*_: Any, op: str) -> NoReturn:
    raise TypeError(
        f"forward-mode autodiff (jax.jvp, jax.jacfwd, jax.linearize) reached jaxops' {op}, which is a "
        "custom_vjp. It was called, or autocast(..., fuse=True) put it there. Differentiate inside "
        "`with jaxops.config(forward_mode=True):`"
    )


_reverse_only_p.def_abstract_eval(lambda aval, op: aval)
_reverse_only_p.def_impl(_refuse)
mlir.register_lowering(_reverse_only_p, _refuse)
batching.fancy_primitive_batchers[_reverse_only_p] = _refuse
ad.deflinear2(_reverse_only_p, lambda cotangent, _, op: [cotangent])
