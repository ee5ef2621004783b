"""The mean, whose forward computes the gradients. The shared tests cover the loss of each token."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16
from tests.ops.cross_entropy.support import assert_right, cotangent, differentiated, inputs, loss
from tests.support import assert_normwise

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 4.0}


def plain(floats, labels):
    z = 4 * jnp.tanh((floats["x"] @ floats["w"] + floats["bias"]) / 4)
    targets = 0.9 * jax.nn.one_hot(labels, z.shape[-1]) + 0.1 / z.shape[-1]
    losses = 0.01 * jax.nn.logsumexp(z, -1) ** 2 - (targets * jax.nn.log_softmax(z)).sum(-1)
    return jnp.average(losses, weights=floats["weights"] * (labels >= 0))


def squared_gradient(fn):
    return lambda *inputs: sum(jnp.square(each).sum() for each in jax.grad(fn)(*inputs).values())


def stacked(floats, *names):
    return floats | {name: jnp.stack([floats[name], floats[name] / 2]) for name in names}


def mapped(fn, *names):
    axes = {name: 0 if name in names else None for name in ("x", "w", "bias", "weights")}
    return lambda floats, labels: jax.vmap(fn, (axes, None))(stacked(floats, *names), labels)


def scanned(fn):
    def run(floats, labels):
        xs = stacked(floats, "x")["x"]
        return lax.scan(lambda total, x: (total + fn(floats | {"x": x}, labels), None), 0.0, xs)[0]

    return run


def inner_gradient_of_x(fn):
    """Tokens of weight 0 matter to the outer derivative, as when weights are learned."""
    return lambda floats, labels: jax.grad(lambda x: fn(floats | {"x": x}, labels))(floats["x"]).sum()


TRANSFORMATIONS = {
    "examples": lambda fn: jax.grad(lambda *inputs: mapped(fn, "x")(*inputs) @ jnp.array([1.0, -3])),
    "ensemble": lambda fn: jax.grad(lambda *inputs: mapped(fn, "w")(*inputs) @ jnp.array([1.0, -3])),
    "per example": lambda fn: mapped(jax.grad(fn), "x", "weights"),
    "scan": lambda fn: jax.grad(scanned(fn)),
    "checkpoint": lambda fn: jax.grad(jax.checkpoint(fn)),
    "jacrev": lambda fn: jax.jacrev(lambda *inputs: fn(*inputs) * jnp.arange(3.0)),
    "second order": lambda fn: jax.grad(squared_gradient(fn)),
    "learned weights": lambda fn: jax.grad(inner_gradient_of_x(fn)),
    "jvp": lambda fn: (
        lambda floats, labels: jax.jvp(
            lambda floats: fn(floats, labels), (floats,), (jax.tree.map(jnp.cos, floats),)
        )
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    floats, labels = inputs((2, 5), 6, 40, ignored=0.2)
    floats["weights"] = floats["weights"].at[0, :3].set(0)
    with jaxops.config(forward_mode=name == "jvp"):
        results = jax.jit(TRANSFORMATIONS[name](functools.partial(loss, **OPTIONS)))(floats, labels)
    with jax.enable_x64():
        exact = jax.jit(TRANSFORMATIONS[name](plain))(jax.tree.map(f64, floats), labels)
    jax.tree.map(lambda got, wanted: assert_normwise(got, f64(wanted)), results, exact)


# The tokens' spec, and the vocabulary's.
LAYOUTS = {
    "batch": (P(("data", "model"), None), None),
    "batch and sequence": (P("data", "model"), None),
    "vocabulary": (P(None, None), ("data", "model")),
    "both": (P("data", None), "model"),
}


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ["explicit", "auto", "shard_map"])
def test_sharding_gathers_nothing(engine, layout):
    tokens, words = LAYOUTS[layout]
    reduction = "sum" if engine == "shard_map" else "mean"
    floats, labels = inputs((4, 1024 if layout == "batch and sequence" else 601), 4, 4100, BF16, True, 0.2)
    specs = {"x": tokens, "w": P(words), "bias": P(words), "weights": tokens}
    options = {"transpose_w": True, "reduction": reduction, "z_loss": 0.01, "label_smoothing": 0.1}
    fn = functools.partial(loss, **options)
    if engine == "shard_map":
        axes = tuple(jax.tree.leaves(tuple(tokens)))
        fn = jax.shard_map(
            lambda *shards: lax.psum(loss(*shards, axis_name=words, **options), axes),
            in_specs=(specs, tokens),
            out_specs=P(),
        )

    kind = AxisType.Explicit if engine == "explicit" else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        arguments = *jax.device_put((floats, labels), (specs, tokens)), cotangent(labels)
        compiled = jax.jit(differentiated(fn)).lower(*arguments).compile()
        results = jax.device_get(compiled(*arguments))
    assert_right(results, floats, labels, cotangent(labels), **options)
    assert not re.findall(r" (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 0.9 * 4 * labels.size * 4100 / 4 * 2


def test_shards_of_padding_and_labels_out_of_range():
    floats, labels = inputs((6,), 4, 8)
    floats["bias"] = floats["bias"].at[4:].set(-jnp.inf)
    specs = {"x": P(), "w": P(None, "model"), "bias": P("model"), "weights": P()}
    fn = functools.partial(loss, axis_name="model", reduction="none")
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
        step = jax.jit(differentiated(jax.shard_map(fn, in_specs=(specs, P()), out_specs=P())))
        dout = cotangent(labels, "none")
        assert_right(step(floats, labels % 4, dout), floats, labels % 4, dout, reduction="none")
        wrong = step(floats, jnp.array([0, 3, 8, -1, -100, 4]), dout)["out"]
    np.testing.assert_array_equal(np.isnan(wrong), [0, 0, 1, 1, 0, 0])
