"""Flax NNX modules with quantised weights, and with 8-bit layers."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from tests.constants import F32
from tests.frozen.support import assert_close_trees
from tests.support import normal


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.LoRALinear(256, 256, lora_rank=4, rngs=rngs)
        self.norm = nnx.BatchNorm(256, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(256, 256, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 3)
        )

    def __call__(self, x):
        layers = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        return layers(self.norm(self.first(x)), self.stack).std()


def test_adapters_train_around_a_quantised_module():
    x, loss = normal(0, (8, 256), F32), jaxops.autocast(lambda model, x: model(x), "c=bf16", fuse=True)
    small = jaxops.quantize_weights(Model(nnx.Rngs(0)), "nf4")
    wide, step = (
        jaxops.dequantize_weights(small),
        nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))),
    )
    assert_close_trees(step(small, x), step(wide, x), 0.01)
    assert isinstance(small.stack.kernel.get_value(), jaxops.QuantizedArray) and small.norm.mean[...].any()
    with pytest.raises(TypeError, match=r"first/kernel.* is a QuantizedArray"):
        nnx.grad(loss)(small, x)


def test_our_layers_take_quantised_weights_and_8_bits():
    x = normal(0, (8, 256), F32)
    for kind in (jaxops.nnx.Linear, jaxops.nnx.GatedMLP):
        small = jaxops.quantize_weights(kind(256, 256, quantize="int8", rngs=nnx.Rngs(0)), "int8")
        assert_close_trees(small(x), jaxops.dequantize_weights(small)(x), 1e-3)
        assert "quantized_linear_forward" in str(jaxops.explain(small)(x))


def test_the_default_leaves_what_training_changes():
    kinds = nnx.Param, nnx.Variable, nnx.LoRAParam, nnx.Cache, nnx.BatchStat
    small = jaxops.quantize_weights([kind(jnp.ones((256, 256))) for kind in kinds], "int8")
    assert [len(jax.tree.leaves(each)) for each in small] == [2, 2, 1, 1, 1]
