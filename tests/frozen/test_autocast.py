"""Unmodified functions on quantised weights."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.constants import BF16, F32
from tests.frozen.support import assert_close_trees, formats, packed
from tests.support import example, normal, saved_for_backward

llama, lora = example("llama"), example("lora")
MODES = {
    "fused": functools.partial(jaxops.autocast, policy="c=bf16", fuse=True),
    "cast": functools.partial(jaxops.autocast, policy="c=bf16"),
    "float32": functools.partial(jaxops.autocast, policy="f32"),
}
modes = pytest.mark.parametrize("mode", MODES)
TOKENS = np.array([[0, 5, 127, 64], [-1, 3, 3, 77]])


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def with_own_rule(x, w):
    return x @ w


with_own_rule.defvjp(lambda x, w: (x @ w, w), lambda w, g: (2 * g @ w.T, None))


@jax.custom_jvp
def with_own_tangent(x, w):
    return x @ w


with_own_tangent.defjvp(lambda xs, dxs: (xs[0] @ xs[1], 3 * dxs[0] @ xs[1]))

# x is [6, 128], and w is [3, 128, 128].
USES = {
    "indexed": lambda x, w: layer(layer(x, w[0]), w[2].T),
    "unstacked": lambda x, w: functools.reduce(layer, w, x),
    "scan": lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, w, reverse=True)[0],
    "scan of checkpoints": lambda x, w: lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), x)), x, w)[1],
    "fori_loop": lambda x, w: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, w: x @ w.T, x, w[1]),
    "while": lambda x, w: (
        x * lax.while_loop(lambda y: y.std() > 0.6, lambda y: layer(y, w[0] / 2), lax.stop_gradient(x))
    ),
    "jit": lambda x, w: jax.jit(layer)(x, jax.jit(lambda w: w[1].astype(BF16))(w)),
    "heads": lambda x, w: jnp.einsum(
        "thd,hdn->tn", jnp.einsum("tk,khd->thd", x, w[0].reshape(128, 2, 64)), w[1].reshape(2, 64, 128)
    ),
    "parts of blocks": lambda x, w: (
        jnp.einsum("thd,hdn->tn", x.reshape(6, 4, 32), w[0].reshape(4, 32, 128)) + x[:, :50] @ w[1, 3:53]
    ),
    "joined": lambda x, w: x @ jnp.concatenate([w[0], w[1]], 1),
    "split": lambda x, w: sum(x @ each for each in jnp.split(w[0], 2, 1)),
    "scaled": lambda x, w: layer(x, w[0] * x[0] * 0.5),
    "merged adapter": lambda x, w: layer(x, w[0] + 0.1 * (x.T @ x)),
    "experts": lambda x, w: (
        lax.ragged_dot(x, w, jnp.array([1, 3, 2])) + jnp.einsum("etk,ekn->tn", jnp.stack([x] * 3), w)
    ),
    "picked experts": lambda x, w: jnp.einsum("tk,ekn->etn", x, w[jnp.array([2, 0])]),
    "vector": lambda x, w: jax.vmap(lambda row: w[0] @ row)(x),
    "embedding": lambda x, w: layer(w[0][TOKENS] * x[0], w[0].T),
    "take": lambda x, w: (
        jnp.take(w[0], TOKENS + 3, axis=0, fill_value=2) * jax.vmap(lambda i: w[1][i])(TOKENS[0]) * x[0]
        + w[2][9]
    ),
    "columns": lambda x, w: w[0][:, TOKENS[0]] * x[0, :4],
    "own rules": lambda x, w: with_own_rule(with_own_tangent(x, w[0]), w[1]),
    "highest": lambda x, w: jnp.matmul(x, w[0], precision="highest") @ w[1],
    "reduced": lambda x, w: x * jnp.linalg.norm(w[0], axis=0) + w.mean(),
    "convolution": lambda x, w: lax.conv_general_dilated(
        x[None], w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
}


@formats
@modes
@pytest.mark.parametrize("use", USES)
def test_any_use_is_right_and_saves_no_weight(use, mode, format):
    loss = MODES[mode](lambda x, w: jnp.arctan(USES[use](x, w).astype(F32)).sum())
    inputs = normal(0, (6, 128), F32), packed(format, 1, (3, 128, 128))
    step = jax.jit(jax.value_and_grad(loss))
    (value, gradient), wanted = step(*inputs), step(*jaxops.dequantize_weights(inputs))
    assert_close_trees(gradient, wanted[1], 1e-4 if mode == "float32" else 0.01)
    assert float(value) == pytest.approx(float(wanted[0]), abs=1e-3 if mode == "float32" else 0.2)
    saved = saved_for_backward(lambda x: loss(x, inputs[1]), inputs[0])
    assert [each for each in saved if each.dtype.itemsize > 1 and each.size >= 50 * 128] == []


@formats
def test_a_look_up_unpacks_only_its_rows(format):
    table = jax.eval_shape(lambda: jaxops.quantize_weights(jnp.ones((50_000, 256)), format))
    loss = MODES["fused"](lambda scale, table, tokens: jnp.tanh(table[tokens] * scale).sum())
    memory = jax.jit(jax.grad(loss)).lower(jnp.ones(256), table, TOKENS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**5


@modes
@pytest.mark.optimised
@pytest.mark.parametrize("layer", [layer, lambda x, w: jnp.tanh(x @ w.T)], ids=["plain", "transposed"])
def test_one_layer_is_unpacked_at_a_time(mode, layer):
    def temporary(layers):
        weights = jax.eval_shape(lambda: jaxops.quantize_weights([jnp.ones((1024, 1024))] * layers, "nf4"))
        loss = MODES[mode](lambda x, weights: functools.reduce(layer, weights, x).sum())
        return (
            jax.jit(jax.grad(loss))
            .lower(jnp.ones((8, 1024)), weights)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary(12) < temporary(2) + 2**21


@formats
@pytest.mark.parametrize("kind", [None, AxisType.Auto])
def test_a_llama_with_adapters(format, kind):
    config = llama.Config(320, 64, 128, 2, 4, 2, 16)
    params, tokens = (
        llama.init(config, jax.random.key(0)),
        jax.random.randint(jax.random.key(1), (4, 17), 0, 320),
    )
    adapters = jax.tree.map(lambda x: x + 0.01, lora.init(params, 4, jax.random.key(2)))
    if kind:
        rows = NamedSharding(jax.make_mesh((4,), ("a",), (kind,)), P("a"))
        params, tokens = jax.device_put((params, tokens), rows)
    frozen, loss = (
        jaxops.quantize_weights(params, format, where=["proj", "embed"]),
        MODES["fused"](functools.partial(lora.loss, config)),
    )
    step = jax.jit(jax.value_and_grad(loss))
    assert_close_trees(
        step(adapters, frozen, tokens), step(adapters, jaxops.dequantize_weights(frozen), tokens), 0.02
    )
    report = jaxops.explain(loss)(adapters, frozen, tokens)
    assert report.summary == "attention 2 of 2, losses 1 of 1, norms 5 of 5, matmuls 47 of 47"
    assert sum(row.calls for row in report.kernels if format in row.why) == 15


@formats
@pytest.mark.parametrize("rows", [256, 192, 100])
def test_explicit_meshes_and_shard_map(format, rows):
    mesh = jax.make_mesh((2, 2), ("a", "b"))

    def local(x, w):
        return jnp.tanh(x @ lax.all_gather(w, "b", tiled=True))

    def loss(x, table, w):
        x = x + table.at[TOKENS[0]].get(out_sharding=P("a"))
        y = jax.shard_map(local, in_specs=(P("a"), P("b")), out_specs=P("a", "b"))(x, w)
        return (y**2).sum() + jnp.arctan(x @ jax.sharding.reshard(w, P())).sum()

    with jax.set_mesh(mesh):
        x, table, w = (
            jax.device_put(normal(0, shape, F32, 0.2), spec)
            for shape, spec in [((4, rows), P("a")), ((128, rows), P("b")), ((rows, 64), P("b"))]
        )
        inputs, step = (
            (x, *jaxops.quantize_weights([table, w], format, where=True)),
            jax.jit(jax.grad(MODES["fused"](loss))),
        )
        assert_close_trees(step(*inputs), step(*jaxops.dequantize_weights(inputs)), 0.005)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadDotProductAttention(4, dtype=BF16)(x)
        return x + nn.Dense(256)(nn.gelu(nn.Dense(256)(x))), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, offset):
        embed, blocks = (
            nn.Embed(300, 256),
            nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2),
        )
        return embed.attend(blocks()(embed(TOKENS) + offset, None)[0]).std()


@modes
def test_linen_and_equinox(mode):
    x, key = normal(0, (4, 256), F32), jax.random.key(0)
    mlp = eqx.nn.MLP(256, 256, 256, 1, key=key)
    for fn, params, count in (
        (Linen().apply, jax.jit(Linen().init)(key, x), 7),
        (lambda model, x: jax.vmap(model)(x).std(), mlp, 2),
    ):
        small, loss = jaxops.quantize_weights(params, "nf4"), MODES[mode](fn)
        assert sum(getattr(leaf, "dtype", None) == np.uint8 for leaf in jax.tree.leaves(small)) == count
        step = eqx.filter_jit(jax.grad(lambda x, params, loss=loss: loss(params, x)))
        assert_close_trees(step(x, small), step(x, jaxops.dequantize_weights(small)), 0.02)
        assert all(
            each.size < 256**2 or each.dtype == np.uint8
            for each in saved_for_backward(functools.partial(loss, small), x)
        )
    assert_close_trees(MODES[mode](small)(x[0]), MODES[mode](jaxops.dequantize_weights(small))(x[0]), 0.005)


@modes
@pytest.mark.optimised
def test_weights_with_their_heads_first_are_unpacked_one_at_a_time(mode):
    def heads(x, w):
        return jnp.tanh(jnp.einsum("btd,ndh->btnh", x, w)).reshape(x.shape)

    step = jax.jit(jax.grad(MODES[mode](lambda x, weights: functools.reduce(heads, weights, x).sum())))
    x, weights = (
        normal(0, (1, 8, 512), F32),
        [packed("nf4", seed, (4, 512, 128), scale=0.04) for seed in range(6)],
    )
    assert_close_trees(step(x, weights), step(x, jaxops.dequantize_weights(weights)), 0.02)
    assert step.lower(x, weights).compile().memory_analysis().temp_size_in_bytes < 4 * 4 * 512**2


def test_equinox_may_partition_a_quantised_model():
    def gradient(model):
        trained, frozen = eqx.partition(model, lambda leaf: eqx.is_array(leaf) and leaf.ndim == 1)
        loss = jaxops.autocast(
            lambda trained, frozen: eqx.combine(trained, frozen)(jnp.ones(256)).sum(), "f32"
        )
        return jax.tree.leaves(eqx.filter_grad(loss)(trained, frozen))

    small = jaxops.quantize_weights(eqx.nn.MLP(256, 256, 256, 1, key=jax.random.key(0)), "nf4")
    assert_close_trees(gradient(small), gradient(jaxops.dequantize_weights(small)), 1e-5)
