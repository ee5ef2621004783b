"""Programs that trace almost as a pattern does, and mean something else."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import relu

from tests.constants import F32
from tests.fusion.support import assert_same_in_float32, fused, fusing, listed
from tests.support import normal


def with_rule(function, tangent, by_argument):
    wrapped = jax.custom_jvp(function)
    if by_argument:  # As JAX defines ReLU's.
        wrapped.defjvps(lambda dz, out, z: tangent(z, dz))
    else:
        wrapped.defjvp(lambda zs, dzs: (wrapped(*zs), tangent(*zs, *dzs)))
    return wrapped


TANGENTS = {
    "straight through": lambda z, dz: dz,
    "leaky": lambda z, dz: lax.select(z > 0, dz, dz / 2),
    "another threshold": lambda z, dz: lax.select(z > 0.5, dz, lax.full_like(dz, 0)),
    "the other side": lambda z, dz: lax.select(z > 0, lax.full_like(dz, 0), dz),
}


@pytest.mark.parametrize("tangent", TANGENTS)
@pytest.mark.parametrize("function", [relu, relu.fun], ids=["around relu", "around its body"])
@pytest.mark.parametrize("by_argument", [False, True], ids=["defjvp", "defjvps"])
def test_a_users_rule_on_relu_is_kept(function, tangent, by_argument):
    activate = with_rule(function, TANGENTS[tangent], by_argument)

    def fn(x, w, u, d):
        return activate(x @ w), (activate(x @ u) * (x @ w)) @ d, jax.jit(activate)(x @ u) ** 2

    assert fused(fn) == ["linear"] * 5
    assert_same_in_float32(fn)


def test_a_rule_that_only_transposes_relus_is_kept():
    activate = with_rule(relu.fun, lambda z, dz: lax.select(z.T > 0, dz, lax.full_like(dz, 0)), True)
    assert fused(lambda square: activate(square @ square)) == ["linear"]


def test_a_rule_that_raises_is_left_to_whoever_differentiates():
    def refuse(z, dz):
        raise NotImplementedError

    assert fused(lambda x, w: with_rule(relu.fun, refuse, True)(x @ w)) == ["linear"]


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap, lambda f: jax.vmap(jax.jit(f), 1, 1)])
def test_jaxs_own_rule_is_known_after_transformations(wrap):
    assert fused(lambda x, w: wrap(relu)(x @ w)) == ["linear relu"]


@pytest.mark.parametrize("order", list(itertools.permutations((1, 2, 3))), ids=str)
def test_a_broadcast_that_transposes_a_bias(order):
    def fn(x, w, b):
        return jnp.tensordot(x, w, 1) + lax.broadcast_in_dim(b, (5, 3, 3, 3), order)

    inputs = normal(0, (5, 4), F32), normal(1, (4, 3, 3, 3), F32), normal(2, (3, 3, 3), F32)
    try:
        fn(*inputs)
    except TypeError:
        pytest.skip("this JAX takes a broadcast's axes only in order")
    assert listed(fusing(fn), *inputs) == ["linear bias" if order == (1, 2, 3) else "linear"]
    assert_same_in_float32(fn, *inputs)
