"""How many products `linear_cross_entropy` takes, and how much memory."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.cross_entropy import oracle, xla
from jaxops.ops.linear.arguments import make_layer
from tests.backends.pallas import targets
from tests.constants import BF16, F32
from tests.ops.cross_entropy.support import cotangent, differentiated, inputs, loss, products
from tests.support import assert_normwise, saved_for_backward

M, K, V = 512, 256, 1000


def types(m=M, k=K, n=V):
    return (
        jax.ShapeDtypeStruct((m, k), BF16),
        jax.ShapeDtypeStruct((k, n), BF16),
        jax.ShapeDtypeStruct((m,), "i4"),
    )


def summed(reduction="mean", **options):
    return lambda *arrays: jaxops.linear_cross_entropy(*arrays, reduction=reduction, **options).sum()


@pytest.mark.parametrize(
    "fn, count",
    [
        (summed(), 1),
        (jax.value_and_grad(summed(), (0, 1)), 3),
        (jax.value_and_grad(summed("sum", z_loss=0.1, soft_cap=9, label_smoothing=0.1), (0, 1)), 3),
        (jax.value_and_grad(summed(), 0), 2),
        (jax.value_and_grad(summed(), 1), 2),
        (lambda *arrays: jax.grad(summed(), (0, 1))(*arrays)[0], 2),
        (jax.value_and_grad(summed("none"), (0, 1)), 4),
        (jax.value_and_grad(summed("none"), 0), 3),
        (jax.value_and_grad(jax.checkpoint(summed()), (0, 1)), 4),
    ],
)
def test_products(fn, count):
    assert products(fn, *types(), size=M * K * V) == count


def test_vmap_saves_no_gradient_for_each_example():
    x, w, labels = (jnp.zeros(each.shape, each.dtype) for each in types(64, 32, 40))

    def batch(x, w):
        return jax.vmap(jaxops.linear_cross_entropy, (0, None, 0))(
            x.reshape(4, 16, 32), w, labels.reshape(4, 16)
        )

    assert max(each.size for each in saved_for_backward(batch, x, w)) == x.size


@pytest.mark.parametrize(
    "around", [lambda fn: fn, jax.jit, functools.partial(jaxops.autocast, policy="c=bf16")]
)
def test_a_scan_saves_no_gradient_for_each_step(around):
    x, w, labels = (jnp.zeros(each.shape, each.dtype) for each in types(64, 32, 400))

    def chunks(x, w):
        step = around(lambda x, w, labels: jaxops.linear_cross_entropy(x, w, labels))
        return jax.lax.map(
            lambda chunk: step(chunk[0], w, chunk[1]), (x.reshape(4, 16, 32), labels.reshape(4, 16))
        )

    assert max(each.size for each in saved_for_backward(chunks, x, w)) == w.size


def temporary_bytes(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["xla", "ffi"])
def test_memory_is_a_block_and_the_gradients(name, reduction):
    m, k, n = 4096, 16, 32768
    step = jax.grad(summed(reduction, implementation=name), (0, 1))
    few, many = (temporary_bytes(step, *types(tokens, k, n)) for tokens in (m, 10 * m))
    assert few < 4 * m * n / 5
    assert many - few < 9 * m * 4 * (2 * k + 16) + 4 * 12 * n


@pytest.mark.parametrize("target", [targets.H100, targets.V5E], ids=["h100", "v5e"])
def test_an_accelerator_gets_large_blocks_of_16_bit_products(target):
    text = targets.lowered(target, jax.grad(summed(), (0, 1)), types(2**16, 576, 49152)).as_text()
    shapes = re.findall(r"stablehlo\.dot_general.* : \(tensor<(\w+)>, tensor<(\w+)>\)", text)
    assert len(shapes) == 3 and set(np.ravel(shapes)) == {
        "1024x576xbf16",
        "576x49152xbf16",
        "1024x49152xbf16",
    }


def test_the_xla_kernel_stops_after_the_last_token_that_counts(monkeypatch):
    blocks, on_whole_arrays = [], xla.on_whole_arrays

    def counted(head, operands, results):
        jax.debug.callback(lambda wanted: blocks.append(int(wanted)), operands["is_wanted"].sum())
        return on_whole_arrays(head, operands, results)

    monkeypatch.setattr(xla, "on_whole_arrays", counted)
    floats, labels = inputs((2000,), 2, 4100, ignored=0.85)
    head = xla.Head(make_layer(F32, None))
    operands = {"x": floats["x"], "w": floats["w"], "labels": labels, "per_lse": 1.0 * (labels >= 0)}
    jax.block_until_ready(xla.in_blocks(head, operands, ["loss", "dw"], 256))
    jax.effects_barrier()
    assert len(blocks) == math.ceil(sum(blocks) / 256) == 2 and sum(blocks) == (labels >= 0).sum()


@pytest.mark.parametrize("level", ["O1", "O2", "OD"])
def test_autocast_rounds_only_x_and_w(level):
    floats, labels = inputs((300,), 8, 40)
    floats["weights"] *= 1e-9
    fn = jaxops.autocast(loss, "c=f16", level=level, promote=level != "O2")
    got, wanted = (
        jax.jit(differentiated(each))(floats, labels, cotangent(labels))
        for each in (fn, functools.partial(loss, policy="c=f16"))
    )
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xla", "ffi"])
def test_more_than_2_to_the_31_logits(name):
    floats, labels = inputs((2**15 + 3,), 2, 2**16 + 1)
    step = differentiated(functools.partial(loss, reduction="none", implementation=name))
    results = jax.jit(step)(floats, labels, jnp.ones(labels.shape))
    last = floats | {name: floats[name][-2:] for name in ("x", "weights")}
    exact = oracle.linear_cross_entropy(labels=labels[-2:], dout=1, reduction="none", **last)
    assert_normwise(results["out"][-2:], exact["out"])
    assert_normwise(results["dx"][-2:], exact["dx"])
