"""What the tests of unmodified Flax and Equinox models share."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxops
from tests.constants import F32
from tests.fusion.support import differentiated, fusing, listed
from tests.support import assert_tracks_float32, normal, product_dtypes

TOKENS = jnp.arange(24).reshape(3, 8) * 7 % 20
IMAGES = normal(0, (4, 8, 8, 3), F32)
CAUSAL = jnp.tri(8, dtype=bool)


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.zeros(logits.shape[:-1], int)).mean()


def assert_products_run_in_half(loss, params):
    expected = jax.jit(jax.value_and_grad(loss))(params)
    products = len(product_dtypes(jax.value_and_grad(loss), params, platform="tpu"))
    for dtype, level in [("bf16", "O1"), ("f16", "O1"), ("f16", "O2")]:
        step = jax.jit(jax.value_and_grad(jaxops.autocast(loss, f"c={dtype}", level=level)))
        assert product_dtypes(step, params, platform="tpu") == [dtype] * products
        assert_tracks_float32(step(params), expected)


def from_layers(make, call, x):
    """A block, which is a dense layer and a gated MLP: its function, and its parameters' types."""

    def fn(layers, x):
        first, gate, up, down = (functools.partial(call, layer) for layer in layers)
        x = jax.nn.gelu(first(x))
        return down(jax.nn.silu(gate(x)) * up(x))

    return fn, jax.eval_shape(lambda: [make(*sizes) for sizes in [(4, 6), (6, 8), (6, 8), (8, 5)]])


def assert_block_is_fused(block):
    x = jax.ShapeDtypeStruct((2, 3, 4), F32)
    fn, types = block(x=x)
    assert listed(fusing(fn), types, x) == ["gated_mlp bias silu", "linear bias gelu_tanh"]


def assert_fusion_keeps_results(block):
    x = normal(0, (2, 3, 4), F32)
    fn, types = block(x=x)
    seeds = iter(range(1, 99))
    params = jax.tree.map(lambda leaf: normal(next(seeds), leaf.shape, F32, 0.5), types)
    with jaxops.config(implementation="ffi"):
        assert_tracks_float32(differentiated(fusing(fn))(params, x), differentiated(fn)(params, x))
