"""Puts a spelling under transformations, with autocast inside them, between them or around them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from tests.fusion.mutants.draw import COPIES, Draw, mesh
from tests.fusion.mutants.spellings import SPELLINGS


def _scanned(fn, mapped, choice):
    def run(*inputs):
        def turn(carry, own):
            own = iter(own)
            return carry, fn(*(next(own) if each else x for x, each in zip(inputs, mapped, strict=True)))

        return lax.scan(turn, (), [x for x, each in zip(inputs, mapped, strict=True) if each], COPIES)[1]

    return run


def _vmapped(fn, mapped, choice):
    return jax.vmap(fn, [0 if each else None for each in mapped], axis_size=COPIES)


def _sharded(fn, mapped, choice):
    """Each result is summed over the devices, or is returned as it is: shared, or once for each."""

    def local(*inputs):
        results = fn(*(x[0] if each else x for x, each in zip(inputs, mapped, strict=True)))
        if choice % 2:
            return [lax.psum(x, "i") for x in results], []
        varies = ["{V:i}" in str(jax.typeof(x)) for x in results]
        return (
            [x for x, each in zip(results, varies, strict=True) if not each],
            [x[None] for x, each in zip(results, varies, strict=True) if each],
        )

    specs = tuple(P("i") if each else P() for each in mapped)
    run = jax.shard_map(local, mesh=mesh(), in_specs=specs, out_specs=(P(), P("i")))
    return lambda *inputs: jax.tree.leaves(run(*inputs))


def _checkpointed(fn, mapped, choice):
    policies = jax.checkpoint_policies
    each = None, policies.dots_saveable, policies.dots_with_no_batch_dims_saveable
    each += (policies.save_only_these_names("saved"), policies.save_anything_except_these_names("saved"))
    return jax.checkpoint(fn, policy=each[choice % len(each)])


MAPS = [_scanned, _vmapped, _sharded]


def _mapped(rng, count):
    """Often a single input, and a late one such as a scale, a mask or the labels. Most values stay shared."""
    if rng.random() < 0.5:
        return np.arange(count) == max(rng.integers(count, size=2))
    return rng.random(count) < 0.5


class Program:
    def __init__(self, seed, spellings=SPELLINGS):
        self._seed, self.spelling = seed, spellings[seed % len(spellings)]
        draw, rng = Draw(seed), np.random.default_rng([seed, 2])
        jax.eval_shape(lambda: self.spelling(draw))
        order = rng.choice([*MAPS, _checkpointed], 4, replace=False, p=[0.2, 0.2, 0.45, 0.15])
        self.layers = [
            (kind, _mapped(rng, len(draw.made)) & (kind in MAPS), rng.integers(6))
            for kind in order[: rng.choice([0, 1, 1, 1, 2, 2])]
        ]
        self._autocast_at = rng.integers(len(self.layers) + 1)
        self.inputs = [
            make(*[COPIES] * sum(mapped[place] for _, mapped, _ in self.layers))
            for place, make in enumerate(draw.made)
        ]

    def function(self, autocast=lambda fn: fn):
        steps = [
            functools.partial(kind, mapped=mapped, choice=choice) for kind, mapped, choice in self.layers
        ]
        steps.insert(self._autocast_at, autocast)
        return functools.reduce(
            lambda fn, step: step(fn), steps, lambda *inputs: self.spelling(Draw(self._seed, inputs))
        )

    def step(self, autocast=lambda fn: fn):
        """From the inputs to the results and the gradients."""
        fn = self.function(autocast)

        def run(*inputs):
            results, pullback = jax.vjp(fn, *inputs)
            gradients = pullback([_cotangent(each) for each in results])
            return results, [each for each in gradients if each.dtype != jax.dtypes.float0]

        return run


def _cotangent(result):
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return np.zeros(result.shape, jax.dtypes.float0)
    return jnp.asarray(np.random.default_rng(0).normal(1, 1, result.shape), result.dtype)
