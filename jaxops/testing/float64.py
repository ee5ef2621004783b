"""`check_against_float64`: a function and its gradients, against the same in float64."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.testing.compare import Tolerance, WorstElement, compare, verdict
from jaxops.testing.reference import require_float64, without_custom_vjps
from jaxops.testing.ulps import is_float, widened


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    return [*names, *(f"args[{position}]" for position in range(len(names), count))]


def _of_floats(fn: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """`fn` as a function of the floating-point arrays in `args`. The other leaves are fixed."""

    def call(*floats: Array) -> Any:
        remaining = iter(floats)
        return fn(*jax.tree.map(lambda leaf: next(remaining) if is_float(leaf) else leaf, args))

    return call


def _cotangents(output: Any, given: Any) -> list[np.ndarray]:
    """For the output's floating-point arrays, in their dtypes, so that both runs get the same values."""
    structure: Any
    leaves, structure = jax.tree.flatten(output)
    if given is None:
        # Ones would hide a misplaced element, and their products are exact.
        generator = np.random.default_rng(0)
        values = [generator.standard_normal(leaf.shape) for leaf in leaves]
    else:
        values = structure.flatten_up_to(given)
    pairs = [(leaf, value) for leaf, value in zip(leaves, values, strict=True) if is_float(leaf)]
    for leaf, value in pairs:
        if np.shape(value) not in ((), leaf.shape):
            raise ValueError(f"cotangent must have the output's shape {leaf.shape}; got {np.shape(value)}")
    return [np.broadcast_to(value, leaf.shape).astype(leaf.dtype) for leaf, value in pairs]


def _vjp(fn: Callable[..., Any], inputs: Sequence[Array]) -> tuple[Any, Callable[..., Any]]:
    def floats_first(*arrays: Array) -> tuple[list[Array], Any]:
        output = jax.tree.map(jnp.asarray, fn(*arrays))
        return list(filter(is_float, jax.tree.leaves(output))), output

    _, pullback, output = jax.vjp(floats_first, *inputs, has_aux=True)
    return output, pullback


def check_against_float64(
    fn: Callable[..., Any],
    *args: Any,
    ulps: float = 1,
    gradient_ulps: float | None = None,
    atol: float = 0,
    reference: Callable[..., Any] | None = None,
    cotangent: Any = None,
) -> WorstElement | None:
    """Asserts that `fn(*args)` and its gradients are close to float64 arithmetic on the same stored values.

    The reference must be traceable, and run on a device that has float64. A `jax.custom_jvp` rule is used in
    both runs, so only its rounding is checked. If a `jax.custom_vjp` rule differs from the true derivative on
    purpose, pass `reference=fn`. Random floats differ in float64, so pass such noise as an argument.

    Args:
        fn: A JAX function that returns an array, or a pytree of them.
        *args: Pytrees. Each floating-point array is differentiated, and all other leaves are passed as they
            are. Bind keywords with `functools.partial`.
        ulps: The steps allowed from the correctly rounded value, in each result's own dtype.
        gradient_ulps: The same for gradients, if it differs.
        atol: An absolute error that passes too, for results that cancel or are flushed to zero.
        reference: The JAX function to run in float64. By default it is `fn`, with each `jax.custom_vjp`
            differentiated through its forward code, which puts the rule itself to the test.
        cotangent: Has the output's structure, with arrays or scalars. By default, seeded normal values.

    Returns:
        The element that came closest to failing, or None if every array is empty.

    Raises:
        AssertionError: With the worst element of each output and gradient that fails.
        ValueError: If the reference rounds to a narrower dtype, and so couldn't show that error.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops.testing
        >>> x = jnp.array([1, 8], jnp.bfloat16)
        >>> jaxops.testing.check_against_float64(jax.nn.sigmoid, x, cotangent=1)
        Traceback (most recent call last):
        AssertionError: gradient of x at [1] is 0.0, expected 0.000335...: 14768 ulps of bfloat16 (1 of 2 ...
    """
    __tracebackhide__ = True
    for argument, function in (("fn", fn), ("reference", fn if reference is None else reference)):
        if not callable(function):
            raise TypeError(f"{argument} must be a function; got {function!r}")
    tolerance = Tolerance(ulps, atol, signed_zeros=False)
    gradient_tolerance = dataclasses.replace(tolerance, ulps=ulps if gradient_ulps is None else gradient_ulps)
    named = [
        (name + jax.tree_util.keystr(path), jnp.asarray(leaf))
        for name, argument in zip(_argument_names(fn, len(args)), args, strict=False)
        for path, leaf in jax.tree.leaves_with_path(argument)
        if is_float(leaf)
    ]
    if not named:
        raise ValueError(f"args must hold a floating-point array; got {args!r}")
    inputs = [array for _, array in named]

    call = _of_floats(fn, args)
    # A custom rule has a forward of its own, which needn't agree with the plain call.
    output, (differentiated, pullback) = jax.tree.map(jnp.asarray, call(*inputs)), _vjp(call, inputs)
    cotangents = _cotangents(output, cotangent)
    gradients = pullback([jnp.asarray(array) for array in cotangents])

    with jax.enable_x64():
        wide = [jnp.asarray(widened(array)) for array in inputs]
        oracle = without_custom_vjps(call, wide) if reference is None else _of_floats(reference, args)
        require_float64("fn" if reference is None else "reference", oracle, *wide)
        exact, exact_pullback = _vjp(oracle, wide)
        comparisons = list(compare("output", output, exact, tolerance))
        if not any(comparison.failure for comparison in comparisons):
            comparisons += compare("output under jax.grad", differentiated, exact, tolerance)
        exact_floats = filter(is_float, jax.tree.leaves(exact))
        exact_gradients = exact_pullback(
            [
                jnp.asarray(widened(array), out.dtype)
                for array, out in zip(cotangents, exact_floats, strict=True)
            ]
        )

    for (name, array), gradient, expected in zip(named, gradients, exact_gradients, strict=True):
        if gradient.dtype != array.dtype:
            raise AssertionError(f"gradient of {name} has dtype {gradient.dtype}, expected {array.dtype}")
        comparisons += compare(f"gradient of {name}", gradient, expected, gradient_tolerance)
    return verdict(comparisons)
