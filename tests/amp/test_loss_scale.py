"""Loss scales and tree helpers, against the real jmp where it is right."""

import dataclasses
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxops
from jaxops import DynamicLossScale, NoOpLossScale, StaticLossScale
from tests.support import assert_same_tree

adjust = jax.jit(lambda scale, finite: scale.adjust(finite))


def test_everything_in_jmp_is_here():
    assert set(jmp.__all__) <= set(jaxops.__all__)
    for name in ("NoOpLossScale", "StaticLossScale", "DynamicLossScale", "Policy"):
        ours, theirs = (
            [field.name for field in dataclasses.fields(getattr(module, name))] for module in (jaxops, jmp)
        )
        assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(("period", "factor"), [(1, 2), (3, 2), (5, 4)])
def test_a_dynamic_scale_follows_jmps(period, factor):
    ours, theirs = (
        module.DynamicLossScale(jnp.float32(64), period=period, factor=factor) for module in (jaxops, jmp)
    )
    for finite in np.random.default_rng(0).random(60) < 0.7:
        ours, theirs = adjust(ours, finite), theirs.adjust(jnp.array(finite))
        assert (ours.loss_scale, ours.counter) == (theirs.loss_scale, theirs.counter)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.NoOpLossScale(),
        lambda m: m.StaticLossScale(jnp.float32(8)),
        lambda m: m.DynamicLossScale(jnp.float32(8)),
    ],
)
def test_scaling_is_jmps(make):
    tree = {"a": jnp.arange(3.0), "b": [jnp.ones((), jnp.bfloat16)]}
    ours, theirs = make(jaxops), make(jmp)
    assert ours
    assert ours.loss_scale == theirs.loss_scale
    assert_same_tree(ours.scale(tree), theirs.scale(tree))
    assert_same_tree(ours.unscale(tree), theirs.unscale(tree))
    assert (
        jaxops.optim.mixed_precision(optax.sgd(1), loss_scale=theirs).init(()).loss_scale.loss_scale
        == ours.loss_scale
    )


def test_tree_helpers_are_jmps():
    good, bad = {"a": jnp.ones(2), "n": jnp.arange(2)}, {"a": jnp.array([1, jnp.inf]), "n": jnp.arange(2) + 1}
    for tree in (good, bad, {}):
        for name in ("all_finite", "cast_to_half", "cast_to_full"):
            assert_same_tree(getattr(jaxops, name)(tree), getattr(jmp, name)(tree))
    for pred in jnp.array([True, False]):
        assert_same_tree(jaxops.select_tree(pred, good, bad), jmp.select_tree(pred, good, bad))
    assert jaxops.half_dtype() == jmp.half_dtype()


def test_the_floor_survives_jit():
    scale = DynamicLossScale(256, min_loss_scale=128)
    for _ in range(3):
        scale = adjust(scale, False)
    assert scale.loss_scale == 128


@pytest.mark.parametrize("factor", [2, 2.0**100])
def test_a_floor_of_zero_is_accepted_and_never_reached(factor):
    scale = DynamicLossScale(2.0**-120, factor=factor, min_loss_scale=0)
    for _ in range(10):
        scale = adjust(scale, False)
    assert (scale.loss_scale, scale.min_loss_scale) == (2.0**-126, 0)
    assert scale.unscale(scale.scale(jnp.float32(3))) == 3


def test_the_ceiling_is_float32s_largest_power_of_two_and_still_unscales():
    scale = DynamicLossScale(2.0**126, period=1)
    for _ in range(3):
        scale = adjust(scale, True)
    assert scale.loss_scale == 2.0**127
    for unscale in (scale.unscale, jax.jit(scale.unscale), lambda x: jax.jit(type(scale).unscale)(scale, x)):
        assert unscale(jnp.full(4, 2.0**126)).tolist() == [0.5] * 4
    assert adjust(DynamicLossScale(8, period=1, max_loss_scale=12), True).loss_scale == 12


@pytest.mark.parametrize("cls", [StaticLossScale, DynamicLossScale])
@pytest.mark.parametrize("initial", [np.float16(2**15), jnp.array(2**15), 2**15])
def test_any_initial_scale_is_held_and_applied_in_float32(cls, initial):
    for scale in (cls(initial), jax.jit(cls)(initial)):
        scaled = scale.scale(jnp.float16(4))
        assert (scale.loss_scale.dtype, scaled.dtype, scaled.item()) == (jnp.float32, jnp.float32, 2**17)


def test_float0_integer_and_key_leaves_pass_through():
    tree = [np.zeros(2, jax.dtypes.float0), jnp.arange(2), jax.random.key(0)]
    scale = DynamicLossScale()
    assert jaxops.all_finite(tree)
    for result in (scale.scale(tree), scale.unscale(tree), jaxops.select_tree(True, tree, tree)):
        assert all(after is before for after, before in zip(result, tree, strict=True))


def test_a_policy_leaves_a_loss_scale_alone():
    tree = {"scale": DynamicLossScale(2.0**20), "w": jnp.ones(1)}
    cast = jaxops.get_policy("f16").cast_to_compute(tree)
    assert_same_tree(cast["scale"], tree["scale"])
    assert cast["w"].dtype == jnp.float16


@pytest.mark.parametrize(
    ("scale", "blank"),
    [
        (DynamicLossScale(512, 3, 7, 4, 2, 4096), DynamicLossScale()),
        (StaticLossScale(8), StaticLossScale(1)),
        (NoOpLossScale(),) * 2,
    ],
    ids=["dynamic", "static", "none"],
)
def test_round_trips(scale, blank, tmp_path):
    assert_same_tree(serialization.from_bytes(blank, serialization.to_bytes(scale)), scale)
    assert_same_tree(eqx.filter_jit(lambda scale: scale)(scale), scale)
    assert_same_tree(eqx.combine(*eqx.partition(scale, eqx.is_inexact_array)), scale)
    assert_same_tree(dataclasses.replace(scale), scale)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"scale": scale, "step": jnp.array(1)})
        checkpointer.wait_until_finished()
        assert_same_tree(
            checkpointer.restore(tmp_path / "state", {"scale": blank, "step": jnp.array(0)})["scale"], scale
        )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: StaticLossScale(0), ValueError, "got 0"),
        (lambda: StaticLossScale("8"), TypeError, "loss_scale must be a number; got '8'"),
        (lambda: DynamicLossScale(np.float16(np.inf)), ValueError, "got inf"),
        (lambda: DynamicLossScale(4, min_loss_scale=8), ValueError, "min_loss_scale=8.0"),
        (lambda: DynamicLossScale(period=2.5), ValueError, "period must be a whole number from 1"),
        (lambda: DynamicLossScale(min_loss_scale=-1), ValueError, "min_loss_scale must be a number from 0"),
        (lambda: DynamicLossScale(factor=0.5), ValueError, "got 0.5"),
        (lambda: DynamicLossScale().adjust(jnp.ones(2, bool)), ValueError, "got shape (2,)"),
        (lambda: jaxops.select_tree(1.0, 1, 2), TypeError, "pred must be one boolean; got float32"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
