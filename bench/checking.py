"""Checks what a contender returns against plain JAX in a wider dtype, on the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bench.contenders import Entrant
from jaxops.ops.specs.bounds import NORMWISE
from jaxops.ops.specs.spec import with_gradients
from jaxops.tuning.case import Case

# Norm-wise. Peers round more often than we promise to, so it only shows that they computed the same thing.
_PEER_TOLERANCE = 0.2


class WrongResultError(Exception):
    pass


def as_jax(arrays: Sequence[Any]) -> list[jax.Array]:
    return [
        jnp.from_dlpack(array.detach().contiguous()) if hasattr(array, "detach") else array
        for array in arrays
    ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _widely(fn: Callable[..., Any], count: int, dtype: str, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    with jax.default_matmul_precision("highest"):
        return with_gradients(fn, count, [array.astype(dtype) for array in inputs])


def expected(case: Case, dtype: str, inputs: Sequence[jax.Array], out: jax.Array) -> list[jax.Array]:
    if case.benchmark.expected:
        return case.benchmark.expected([array.astype(dtype) for array in inputs], out)
    return _widely(case.plain, len(case.sample.operands), dtype, inputs)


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
    return NORMWISE[jnp.dtype("bfloat16" if rounds_factors else case.dtype)] * max(case.products, 1) ** 0.5


def check(entrant: Entrant, is_ours: bool, references: dict[str, list[jax.Array]]) -> None:
    """Runs the entrant once. `references` keeps the expected results for the next one of the same case."""
    case, results = entrant.case, as_jax(entrant.run())
    if case.benchmark.expected or case.size not in references:
        references[case.size] = expected(case, "float32", entrant.inputs, results[0])
    first = len(case.sample.operands) + 1 - len(results)  # The gradients come last, and count from 1.
    for index, error in enumerate(_errors(results, references[case.size]), first):
        if not error <= (_our_tolerance(case) if is_ours else _PEER_TOLERANCE):
            raise WrongResultError(
                f"{f'gradient {index}' if index > 0 else 'the output'} is off by {error:.1e}"
            )
