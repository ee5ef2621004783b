"""JAX's policies see the products of autocast and of our ops."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies

import jaxops
from tests.constants import F32
from tests.support import assert_same_tree, normal

X, W = normal(0, (48, 64), F32), normal(1, (64, 64), F32, 0.1)


def layers(w, x, multiply=jnp.matmul):
    for _ in range(4):
        x = jnp.tanh(multiply(x, w))
    return x.sum()


FUNCTIONS = {
    "autocast": jaxops.autocast(layers, "c=bf16"),
    "fused": jaxops.autocast(layers, "c=bf16", fuse=True),
    "called": functools.partial(layers, multiply=jaxops.linear),
}
POLICIES = {
    "nothing": policies.nothing_saveable,
    "dots": policies.dots_saveable,
    "dots with no batch": policies.dots_with_no_batch_dims_saveable,
    "offloaded": policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
}
each_function = pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_a_policy_spares_the_products_that_it_spares_in_plain_jax(fn, policy):
    def products(fn):
        step = jax.value_and_grad(jax.checkpoint(fn, policy=policy))
        return round(jaxops.explain(step)(W, X).flops / (2 * len(X) * W.size))

    assert products(fn) == products(layers)


@each_function
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_a_policy_changes_no_gradient(fn, policy):
    options = {"compiler_options": {"xla_allow_excess_precision": False}}
    assert_same_tree(
        *(jax.jit(jax.grad(each), **options)(W, X) for each in (jax.checkpoint(fn, policy=policy), fn))
    )


@each_function
def test_offloaded_products_wait_on_the_host(fn):
    saving = jax.checkpoint(fn, policy=POLICIES["offloaded"])
    saved = jax.make_jaxpr(lambda w: jax.vjp(lambda w: saving(w, X), w)[1])(W).out_avals
    assert sum(each.memory_space == jax.memory.Space.Host for each in saved) == 4
