"""Checks what a contender returns against plain JAX in a wider dtype, on the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bench.case import Case
from bench.contenders import Entrant, forward_and_backward

# Norm-wise. Ours is the accuracy promise.
_OUR_TOLERANCE = {"float32": 2e-5, "float16": 7e-4, "bfloat16": 5e-3}
# Peers round more often. Their bound only has to show that they computed the same thing.
_PEER_TOLERANCE = 0.2


class WrongResultError(Exception):
    pass


def as_jax(arrays: Sequence[Any]) -> list[jax.Array]:
    return [
        jnp.from_dlpack(array.detach().contiguous()) if hasattr(array, "detach") else array
        for array in arrays
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _widely(fn: Callable[..., jax.Array], dtype: str, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    with jax.default_matmul_precision("highest"):
        return forward_and_backward(fn, [array.astype(dtype) for array in inputs])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dropped_like(rate: float, dtype: str, inputs: Sequence[jax.Array], out: jax.Array) -> Any:
    """The output shows the mask, since no element of x is 0."""
    return jnp.mean(out == 0), [jnp.where(out != 0, array.astype(dtype) / (1 - rate), 0) for array in inputs]


def expected(case: Case, dtype: str, inputs: Sequence[jax.Array], out: jax.Array) -> list[jax.Array]:
    if case.rate is None:
        return _widely(case.plain, dtype, inputs)
    dropped, results = _dropped_like(case.rate, dtype, inputs, out)
    if abs(dropped - case.rate) > 5 * (case.rate / out.size) ** 0.5 + 2**-16:
        raise WrongResultError(f"{dropped:.2%} of the elements were dropped")
    return results


@jax.jit
def _errors(results: Sequence[jax.Array], wanted: Sequence[jax.Array]) -> list[jax.Array]:
    return [
        jnp.linalg.norm(result.astype(exact.dtype) - exact) / jnp.linalg.norm(exact)
        for result, exact in zip(results, wanted, strict=True)
    ]


def _our_tolerance(case: Case) -> float:
    # An accelerator's default precision rounds the factors of a float32 product.
    rounds_factors = case.products and case.dtype == "float32" and jax.default_backend() != "cpu"
    # Each product in a chain holds its result in the compute dtype.
    return _OUR_TOLERANCE["bfloat16" if rounds_factors else case.dtype] * max(case.products, 1) ** 0.5


def check(entrant: Entrant, is_ours: bool, references: dict[str, list[jax.Array]]) -> None:
    """Runs the entrant once. `references` keeps the expected results for the next one of the same case."""
    case, results = entrant.case, as_jax(entrant.run())
    if case.rate is not None or case.size not in references:
        references[case.size] = expected(case, "float32", entrant.inputs, results[0])
    for index, error in enumerate(_errors(results, references[case.size])):
        if not error <= (_our_tolerance(case) if is_ours else _PEER_TOLERANCE):
            raise WrongResultError(f"{f'gradient {index}' if index else 'the output'} is off by {error:.1e}")
