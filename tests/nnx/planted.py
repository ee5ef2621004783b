"""Flax NNX models for `diagnose`, each with one fault."""

import jax
from flax import nnx

from tests.diagnose.survey import Call, Case, cross_entropy

D = 16


class Block(nnx.Module):
    def __init__(self, rngs, gain=1, offset=0, weight=1):
        self.norm, self.up = nnx.RMSNorm(D, rngs=rngs), nnx.Linear(D, D, rngs=rngs)
        self.down = nnx.Linear(D, D, use_bias=False, rngs=rngs)
        self.gain, self.offset, self.weight = gain, offset, weight

    def __call__(self, x):
        h = nnx.silu(self.up(self.norm(x)))
        h = self.down(h * self.gain + self.offset)  # planted
        return x + (h - h.mean(0)) * (self.weight / self.gain)


def _network(draw, **fault):
    rngs, depth = nnx.Rngs(draw.below(1000)), draw.below(4)
    blocks = (Block(rngs, **(fault if place == depth else {})) for place in range(4))
    model = nnx.Sequential(*blocks, jax.nn.standardize, nnx.Linear(D, 6, rngs=rngs))
    return Call(
        lambda model, x, y: cross_entropy(model(x), y), model, draw.normal(32, D), draw.integers(6, 32)
    )


def nnx_gain(draw, k):
    return _network(draw, gain=k)


def nnx_weight(draw, k):
    return _network(draw, weight=1 / k)


def nnx_offset(draw, k):
    return _network(draw, offset=k - 1)


CASES = [
    Case(nnx_gain, 1e5, "overflow"),
    Case(nnx_weight, 1e6, "underflow", "backward"),
    Case(nnx_offset, 100, "rounding", dtype="bf16"),
]
