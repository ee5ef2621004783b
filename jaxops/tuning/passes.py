"""Compiles a function's forward and backward apart.

In one program, XLA would fuse the two, and never store what a real step keeps between them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array


@dataclasses.dataclass(frozen=True)
class Passes:
    forward: Callable[[Any], tuple[list[Array], list[Array]]]  # arguments -> results, kept
    backward: Callable[
        [Any, list[Array], list[Array]], list[Array]
    ]  # arguments, kept, cotangents -> gradients


def passes_of(fn: Callable[..., Any], arguments: tuple[Sequence[Any], Mapping[str, Any]]) -> Passes:
    """`arguments` are the operands and the keywords."""

    def linearised(arguments: Any) -> Any:
        operands, keywords = arguments
        return jax.vjp(lambda *operands: jax.tree.leaves(fn(*operands, **keywords)), *operands)

    program, (results, pullback) = jax.make_jaxpr(linearised, return_shape=True)(arguments)
    inputs, count, structure = program.jaxpr.invars, len(results), jax.tree.structure(pullback)
    # An operand that is saved as it is would be copied, if the forward returned it.
    sources = [inputs.index(var) if var in inputs else None for var in program.jaxpr.outvars[count:]]

    def forward(arguments: Any) -> tuple[list[Array], list[Array]]:
        values = jax.core.eval_jaxpr(program.jaxpr, program.consts, *jax.tree.leaves(arguments))
        return values[:count], [
            v for v, source in zip(values[count:], sources, strict=True) if source is None
        ]

    def backward(arguments: Any, kept: list[Array], cotangents: list[Array]) -> list[Array]:
        given, rest = jax.tree.leaves(arguments), iter(kept)
        saved = [next(rest) if source is None else given[source] for source in sources]
        return list(jax.tree.unflatten(structure, saved)(list(cotangents)))

    return Passes(forward, backward)
