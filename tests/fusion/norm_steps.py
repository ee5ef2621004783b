"""Norms and their near misses, as steps of test_random_programs.py. Every axis there has the same size."""

import functools

import jax.numpy as jnp
from jax import lax

# Large, so that no row of four values magnifies float32's roundings.
EPSILON = 0.1


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def mostly(rng, right, wrong):
    return pick(rng, *(wrong if rng.random() < 0.12 else right))


def mean(rng):
    right = (
        lambda h: h.mean(-1, keepdims=True),
        lambda h: h.sum(2)[..., None] / h.shape[-1],
        lambda h: (h.T.sum(0) * (1 / h.shape[-1])).T[..., None],
    )
    wrong = (
        lambda h: h.mean(1, keepdims=True),
        lambda h: h.mean(-1)[:, None],
        lambda h: h.mean(-1).T[..., None],
        lambda h: h.sum(-1, keepdims=True) / 5,
        lambda h: lax.stop_gradient(h.mean(-1, keepdims=True)),
    )
    return mostly(rng, right, wrong)


def norm(centres, rng):
    first, second = mean(rng), mean(rng)
    square = mostly(rng, (jnp.square, lambda h: h * h, lambda h: h**2), (jnp.abs, lambda h: h[::-1] ** 2))
    variance = pick(rng, lambda h, c: second(square(c)), lambda h, c: h.var(-1, keepdims=True))
    divide = mostly(
        rng,
        (lambda c, v: c * lax.rsqrt(v + EPSILON), lambda c, v: c / jnp.sqrt(EPSILON + v)),
        (lambda c, v: c / (jnp.sqrt(v + EPSILON) + EPSILON), lambda c, v: c * jnp.sqrt(v + EPSILON)),
    )
    finish = pick(
        rng,
        lambda y, p: y,
        lambda y, p: (1 + p["b"]) * y,
        lambda y, p: y * p["w"][0][0] + p["b"],
        lambda y, p: y * p["b"][:, None] + p["b"],
        lambda y, p: y * p["b"] + p["b"][:, None, None],
    )
    has_residual = rng.random() < 0.4

    def step(h, p):
        h = h + jnp.sin(h[::-1]) if has_residual else h
        centred = h - first(h) if centres else h
        out = finish(divide(centred, variance(h, centred) if centres else second(square(h))), p)
        return (out + h) / 2 if has_residual else out

    return step


NORM_STEPS = {"rms_norm": functools.partial(norm, False), "layer_norm": functools.partial(norm, True)}
