"""Inputs for a cross-entropy, and its comparison with the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.ops.cross_entropy import oracle
from jaxops.ops.specs.float64 import rounded
from tests.constants import F32
from tests.support import assert_normwise, normal


def inputs(tokens, k, n, dtype=F32, transpose_w=False, ignored=0.0):
    """The floats by name, and labels that include the last class."""
    rng = np.random.default_rng(5)
    labels = np.where(rng.random(tokens) < ignored, -100, rng.integers(0, n, tokens)).astype(np.int32)
    labels.flat[-1:] = n - 1
    floats = {
        "x": normal(0, (*tokens, k), dtype),
        "w": normal(1, (n, k) if transpose_w else (k, n), dtype, 2 * max(k, 1) ** -0.5),
        "bias": normal(2, (n,), dtype),
        "weights": jnp.asarray(rng.uniform(0.5, 2, tokens), F32),
    }
    return floats, jnp.asarray(labels)


def loss(floats, labels, **options):
    return jaxops.linear_cross_entropy(labels=labels, **floats, **options)


def differentiated(fn):
    def step(floats, labels, dout):
        out, pullback = jax.vjp(lambda floats: fn(floats, labels), floats)
        return {"out": out} | {f"d{name}": gradient for name, gradient in pullback(dout)[0].items()}

    return step


@functools.cache
def step(**options):
    """Cached, so that the instruction sets share one compilation."""
    return jax.jit(differentiated(functools.partial(loss, **options)))


def cotangent(labels, reduction="mean"):
    return normal(3, labels.shape, F32) if reduction == "none" else jnp.float32(-1.5)


def assert_right(results, floats, labels, dout, compute=None, **options):
    compute = compute or floats["x"].dtype
    operands = floats | {name: rounded(floats[name], compute) for name in ("x", "w")}
    exact = oracle.linear_cross_entropy(labels=labels, dout=dout, **operands, **options)
    assert results["out"].dtype == F32
    assert_normwise(results["out"], exact["out"])
    for name, operand in floats.items():
        assert results[f"d{name}"].dtype == operand.dtype
        assert_normwise(results[f"d{name}"], exact[f"d{name}"], compute if name in ("x", "w") else F32)


def check(floats, labels, implementation=None, dout=None, **options):
    dout = cotangent(labels, options.get("reduction")) if dout is None else dout
    results = step(implementation=implementation, **options)(floats, labels, dout)
    assert_right(results, floats, labels, dout, **options)
    return results


def products(fn, *arguments, size):
    """How many products of `size` multiply-adds it takes, to the nearest."""
    return round(jaxops.explain(fn)(*arguments).flops / (2 * size))
