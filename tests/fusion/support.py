"""What the fusion tests share. A function's oracle is the same function in plain JAX."""

import functools
import inspect

import jax
import jax.numpy as jnp

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import F32
from tests.support import assert_normwise, normal

# A test function's parameters are named after these. Every size differs, so that a wrong axis fails.
SHAPES = {
    "x": (2, 3, 4),
    "y": (2, 3, 4),
    "m": (3, 4),
    "v": (4,),
    "w": (4, 6),
    "u": (4, 6),
    "d": (6, 5),
    "wt": (6, 4),
    "ut": (6, 4),
    "dt": (5, 6),
    "b": (6,),
    "c": (6,),
    "e": (5,),
    "heads": (4, 7, 5),
    "square": (4, 4),
}

fusing = functools.partial(jaxops.autocast, policy="c=bf16", fuse=True)


def inputs_of(fn, dtype=F32):
    seeds = list(SHAPES)
    return [normal(seeds.index(name), SHAPES[name], dtype, 0.7) for name in inspect.signature(fn).parameters]


def listed(fn, *arguments):
    """What `explain` says was fused: one description for each call."""
    return sorted(
        " ".join(filter(None, [fusion.op, "bias" * fusion.bias, fusion.activation]))
        for fusion in jaxops.explain(fn)(*arguments).fused
        for _ in range(fusion.calls)
    )


def fused(fn, dtype=F32, **options):
    return listed(fusing(fn, **options), *inputs_of(fn, dtype))


def differentiated(fn, jit=jax.jit):
    def step(*inputs):
        out, pullback = jax.vjp(fn, *inputs)
        return out, pullback(jax.tree.map(jnp.cos, out))

    return jit(step)


def assert_same_in_float32(fn, *inputs, transform=differentiated):
    """A float32 policy changes no dtype, so any difference is the fusion's."""
    inputs = inputs or inputs_of(fn)
    results, wanted = (transform(f)(*inputs) for f in (fusing(fn, policy="c=f32"), fn))
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, wanted)
    for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        assert_normwise(got, f64(exact))
