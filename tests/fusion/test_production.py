"""A decoder as large trainers such as MaxText write it: packed, scanned, rematerialised and sharded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, fusing
from tests.fusion.test_attention import calls
from tests.support import normal

LAYERS, BATCH, LENGTH, WIDTH, HEADS, KEY_HEADS, SIZE, HIDDEN, VOCAB_SIZE = 2, 4, 20, 24, 6, 2, 8, 40, 50
MASKED = -0.7 * float(np.finfo(F32).max)
SHAPES = {
    "norms": (2, WIDTH),
    "query": (WIDTH, HEADS, SIZE),
    "key": (WIDTH, KEY_HEADS, SIZE),
    "value": (WIDTH, KEY_HEADS, SIZE),
    "out": (HEADS, SIZE, WIDTH),
    "wide": (WIDTH, 2, HIDDEN),
    "down": (HIDDEN, WIDTH),
}
PARAMS = {name: normal(seed, (LAYERS, *shape), F32, 0.2) for seed, (name, shape) in enumerate(SHAPES.items())}
EMBEDDING = normal(9, (VOCAB_SIZE, WIDTH), F32, 0.5)
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, (BATCH, LENGTH), np.int32)
SEGMENTS = np.int32((np.arange(LENGTH) // [[7], [20], [3], [9]] + 1) * (np.arange(LENGTH) < 17))


def pinned(mesh, x, *spec):
    return x if mesh is None else lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(*spec)))


def norm(x, scale):
    wide = x.astype(F32)
    y = (wide * lax.rsqrt(lax.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)
    return jnp.einsum("i...k,...k->i...k", y, (scale + 1).astype(x.dtype))


def attention(pin, q, k, v, segments):
    grouped = q.reshape(BATCH, LENGTH, KEY_HEADS, -1, SIZE)
    scores = pin(jnp.einsum("btkgd,bskd->bkgts", grouped.astype(F32), k.astype(F32)), "data", "model")
    scores = jnp.tanh(scores / 30) * 30
    rows, columns = (lax.broadcasted_iota(np.int32, (LENGTH, LENGTH), axis) for axis in range(2))
    is_seen = (segments[:, :, None] == segments[:, None])[:, None, None] & (columns <= rows)[None, None, None]
    scores = jnp.where(pin(jnp.where(is_seen, 0.0, MASKED), "data") >= MASKED / 2, scores, MASKED)
    scores = scores.reshape(BATCH, HEADS, LENGTH, LENGTH)
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = jnp.moveaxis(terms.sum(-1, keepdims=True), -2, 1)
    terms = terms.reshape(BATCH, KEY_HEADS, -1, LENGTH, LENGTH)
    out = jnp.einsum("bkgts,bskd->btkgd", terms, v).reshape(q.shape)
    return (pin(out, "data", None, "model") / total).astype(q.dtype)


def block(pin, segments, x, params):
    weights = jax.tree.map(lambda w: w.astype(x.dtype), params)
    h = pin(norm(x, params["norms"][0]), "data")
    q, k, v = (
        checkpoint_name(pin(jnp.tensordot(h, weights[name], 1), "data", None, "model"), name)
        for name in ("query", "key", "value")
    )
    x += jnp.tensordot(attention(pin, q * SIZE**-0.5, k, v, segments), weights["out"], 2)
    both = checkpoint_name(jnp.tensordot(norm(x, params["norms"][1]), weights["wide"], 1), "wide")
    gate, up = (both[:, :, place].astype(F32) for place in range(2))
    hidden = pin((jax.nn.silu(gate) * up).astype(x.dtype), "data", None, "model")
    return x + checkpoint_name(hidden @ weights["down"], "down"), None


def loss(dtype, mesh, params, embedding):
    tokens, segments = lax.optimization_barrier((TOKENS, SEGMENTS))  # As if they were arguments.
    policy = jax.checkpoint_policies.save_only_these_names("query", "key", "value", "wide")
    pin = functools.partial(pinned, mesh)
    layer = jax.checkpoint(functools.partial(block, pin, segments), policy=policy)
    x, _ = lax.scan(layer, embedding[tokens].astype(dtype), params)
    logits = pin(norm(x, jnp.zeros(WIDTH)) @ embedding.T.astype(dtype), "data").astype(F32)
    losses = -(jax.nn.one_hot(jnp.roll(tokens, -1, 1), VOCAB_SIZE) * jax.nn.log_softmax(logits)).sum(-1)
    return (pin(losses, "data") * (segments != 0)).sum() / (segments != 0).sum()


MESH = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
each_mesh = pytest.mark.parametrize("mesh", [None, MESH], ids=["one device", "a mesh"])


@each_mesh
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_all_of_it_fuses(dtype, mesh):
    fn = fusing(functools.partial(loss, dtype, mesh))
    report = jaxops.explain(jax.grad(fn))(PARAMS, EMBEDDING)
    assert report.summary == "attention 2 of 2, losses 1 of 1, norms 5 of 5, matmuls 17 of 17"
    assert not report.near_misses and "gated_mlp" in [fusion.op for fusion in report.fused]
    ((op, operands),) = calls(fn, PARAMS, EMBEDDING)
    assert set(operands) == {"query", "key", "value", "query_segments", "key_segments"}
    assert (op.scores.band.upper, op.scores.layer.compute_dtype) == (0, BF16)


@pytest.mark.long
@each_mesh
def test_its_gradient_is_kept(mesh):
    assert_same_in_float32(functools.partial(loss, F32, mesh), PARAMS, EMBEDDING)


@pytest.mark.long
def test_it_is_more_accurate_than_a_cast():
    def gradient(fn):
        leaves = jax.tree.leaves(jax.jit(jax.grad(fn, (0, 1)))(PARAMS, EMBEDDING))
        return np.concatenate([f64(x).ravel() for x in leaves])

    exact, cast = (gradient(functools.partial(loss, each, None)) for each in (F32, BF16))
    ours = gradient(fusing(functools.partial(loss, F32, None)))
    assert np.linalg.norm(ours - exact) <= np.linalg.norm(cast - exact)
