"""`jaxops.optim.mixed_precision`."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

from jaxops import DynamicLossScale
from jaxops.ops.specs.float64 import f64, rounded
from jaxops.optim import mixed_precision
from jaxops.testing import assert_within_ulps
from tests.constants import BF16, F16, F32
from tests.optim.support import Run, mixed_params
from tests.support import assert_same_tree, normal


def test_masters_follow_float32_training_and_weights_are_their_rounding(form):
    adamw, params = optax.adamw(1e-2), mixed_params()
    run = Run(form, params, adamw, loss_scale="dynamic")
    wide = jax.tree.map(lambda p: p.astype(F32), params)
    state = adamw.init(wide)
    for value in (0.5, -2.0, 0.01, 3.0):
        updates, state = adamw.update(jax.tree.map(lambda p, value=value: p * 0 + value, wide), state, wide)
        wide = optax.apply_updates(wide, updates)
        run.step(value)
    assert run.state.master["full"] is None
    np.testing.assert_allclose(run.params["full"], wide["full"], rtol=1e-6)
    for name in ("half", "small"):
        np.testing.assert_allclose(run.state.master[name], wide[name], rtol=1e-6)
        np.testing.assert_array_equal(
            f64(run.params[name]), rounded(run.state.master[name], params[name].dtype)
        )


def test_200_overflows_leave_a_scale_that_works(form):
    run = Run(form, jnp.ones(1, F16), optax.sgd(0.25), loss_scale=DynamicLossScale(65536))
    assert not run.step(np.inf).state.stuck
    run.step(*[np.inf] * 199)
    assert (run.state.loss_scale.loss_scale, run.state.skipped, run.state.stuck) == (1, 200, True)
    assert (run.step(1.0).params.item(), run.state.stuck) == (0.75, False)


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"rounding": "stochastic"}], ids=str)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_skipped_step_changes_only_the_scale_and_a_counter(form, bad, options):
    run = Run(form, mixed_params(), optax.adamw(0.1), loss_scale=DynamicLossScale(8), **options).step(
        1.0, 2.0, 3.0
    )
    params, state = run.params, run.state
    run.step(bad)
    assert (run.state.loss_scale.loss_scale, run.state.skipped) == (4, 1)
    assert_same_tree(
        (run.params, run.state._replace(loss_scale=state.loss_scale, skipped=state.skipped)), (params, state)
    )


def test_accumulation_takes_the_mean_of_finite_gradients_across_a_change_of_scale(form):
    run = Run(form, jnp.zeros(1), optax.sgd(1.0), loss_scale="dynamic", every=3)
    assert run.step(3.0, np.inf, 6.0).params.item() == 0
    assert run.step(9.0).params.item() == -6
    assert run.step(3.0, 3.0, 3.0).params.item() == -9


def test_clipping_sees_the_unscaled_gradient(form):
    run = Run(
        form, jnp.zeros(1), optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)), loss_scale=2**15
    )
    assert run.step(0.5).params.item() == -0.5


def test_overflow_on_one_device_skips_the_step_on_all():
    optimizer = mixed_precision(optax.sgd(1.0), loss_scale=DynamicLossScale(8), axis_name="data")

    def step(gradient):
        updates, state = optimizer.update(gradient, optimizer.init(gradient), gradient)
        return updates, state.loss_scale.loss_scale[None]

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    updates, scales = jax.shard_map(step, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(
        jnp.array([1, np.inf, 1, 1])
    )
    assert (updates.tolist(), scales.tolist()) == ([0] * 4, [4] * 4)


def test_a_large_step_lands_on_the_rounded_master(form):
    assert Run(form, jnp.ones(1, BF16), optax.sgd(0.999)).step(1.0).params.item() == rounded(0.001, BF16)


@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_steps_too_small_for_bfloat16_add_up(form, rounding):
    run = Run(form, jnp.ones(4096, BF16), optax.adam(1e-4), rounding=rounding).step(*[1.0] * 100)
    assert f64(run.params).mean() == pytest.approx(0.99, abs=2**-9 if rounding == "master" else 4e-4)
    assert len(jax.tree.leaves(run.state.master)) == (rounding == "master")


def test_stochastic_rounding_differs_between_parameters_and_seeds(form):
    def weights(seed):
        return (
            Run(form, [jnp.ones(256, BF16)] * 2, optax.sgd(0.002), rounding="stochastic", seed=seed)
            .step(1.0)
            .params
        )

    first, second = weights(0), weights(1)
    assert (first[0] != first[1]).any()
    assert (first[0] != second[0]).any()


def test_integer_parameters_extra_arguments_and_donation():
    def update(gradients, state, params, *, rate):
        return jax.tree.map(lambda g: -rate * g, gradients), state

    optimizer = mixed_precision(
        optax.GradientTransformationExtraArgs(lambda _: (), update), loss_scale="dynamic", every=2
    )

    def step(params, state):
        gradients = jax.grad(lambda p: state.loss_scale.scale(p["w"].sum()), allow_int=True)(params)
        updates, state = optimizer.update(gradients, state, params, rate=0.5)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones(1, BF16), "ids": jnp.array([2**30 + 1])}
    step = jax.jit(step, donate_argnums=(0, 1))
    params, _ = step(*step(params, optimizer.init(params)))
    assert (params["w"].item(), params["ids"].item()) == (0.5, 2**30 + 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, ValueError, "every must be a whole number above 0; got 0"),
        ({"rounding": "nearest"}, ValueError, "'master', 'stochastic'; got 'nearest'"),
        ({"loss_scale": "auto"}, TypeError, "got 'auto'"),
        ({"optimizer": optax.sgd}, TypeError, "must be an Optax transformation"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        mixed_precision(**({"optimizer": optax.sgd(1.0)} | options))


def test_params_are_needed_only_for_half_weights():
    optimizer = mixed_precision(optax.sgd(1.0))
    assert optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))[0].item() == -1
    with pytest.raises(ValueError, match="needs params"):
        optimizer.update(jnp.ones(1, BF16), optimizer.init(jnp.ones(1, BF16)))


def test_updates_are_float32():
    optimizer, params = mixed_precision(optax.adam(0.1)), mixed_params()
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert {update.dtype for update in jax.tree.leaves(updates)} == {F32}


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_updates_land_on_the_rounded_master_at_every_size(form, dtype):
    """Subnormals and ties of float16 included."""
    start = (normal(0, (4096,), F32) * 2.0 ** (np.arange(4096) % 40 - 27)).astype(dtype)
    run = Run(form, start, optax.chain(optax.add_decayed_weights(1), optax.sgd(0.25))).step(0.0, 0.0, 0.0)
    np.testing.assert_allclose(run.state.master, f64(start) * 0.75**3, rtol=1e-6)
    np.testing.assert_array_equal(f64(run.params), rounded(run.state.master, dtype))


DECAY = optax.chain(optax.add_decayed_weights(1), optax.sgd(0.05))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_equinoxs_apply_updates_trains_although_it_widens_the_weights(dtype, rounding):
    def with_equinox(optimizer, gradients, state, params):
        updates, state = optimizer.update(gradients, state, params)
        return eqx.apply_updates(params, updates), state

    run = Run(with_equinox, jnp.ones(2, dtype), DECAY, rounding=rounding).step(*[0.0] * 60)
    np.testing.assert_allclose(run.params, 0.95**60, rtol=1e-5 if rounding == "master" else 2**-7)


@pytest.mark.parametrize(("first", "then"), [(BF16, F32), (BF16, F16), (F16, BF16), (F32, BF16)])
def test_a_master_follows_a_parameter_that_is_cast(form, first, then):
    run = Run(form, jnp.ones(2, first), DECAY).step(*[0.0] * (0 if first == F32 else 30))
    run.params = run.params.astype(then)
    run.step(*[0.0] * (60 if first == F32 else 30))
    np.testing.assert_allclose(run.state.master, 0.95**60, rtol=1e-5)
    np.testing.assert_allclose(f64(run.params), rounded(run.state.master, then), rtol=1e-6)


def test_a_master_follows_a_parameter_that_the_user_changes(form):
    run = Run(form, jnp.ones(2, BF16), optax.sgd(2.0**-12)).step(1.0)
    run.params = run.params.at[0].set(-3)
    assert run.step(1.0).state.master.tolist() == [-3 - 2.0**-12, 1 - 2.0**-11]


@pytest.mark.parametrize("start", [[1.0], [1.0, 0.3, -7.7]], ids=len)
@pytest.mark.parametrize(("dtype", "factor"), [(F16, 0.998), (F16, 0.999), (F16, 1.003), (BF16, 0.996)])
@pytest.mark.parametrize("gradient", [0.0, 2.0**-20])
def test_a_small_edit_is_kept(form, start, dtype, factor, gradient):
    """Weight decay by hand, of an ulp or a few."""
    run = Run(form, jnp.array(start, dtype), optax.sgd(1.0))
    wanted = np.array(start).astype(dtype)
    for _ in range(40):
        wanted, run.params = ((f64(each) * factor).astype(dtype) for each in (wanted, run.params))
        run.params = jnp.asarray(run.params)
        run.step(gradient)
    np.testing.assert_array_equal(f64(run.params), f64(wanted))


@pytest.mark.parametrize(("first", "then"), [(BF16, F16), (F16, BF16)])
def test_an_edit_that_looks_like_a_cast_is_told_from_one_by_the_other_parameters(form, first, then):
    start = {"a": normal(0, (3,), F32), "b": normal(1, (2000,), F32)}
    run = Run(form, jax.tree.map(lambda x: x.astype(first), start), optax.sgd(0.01)).step(0.7)
    master, run.params = run.state.master, jax.tree.map(lambda x: x.astype(then), run.params)
    assert_same_tree(run.step(0.0).state.master, master)
    edited = run.params["a"] = master["a"].astype(first).astype(then)
    assert_same_tree(run.step(0.0).params["a"], edited)


def bits(array):
    return np.asarray(array).tobytes()


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_infinities_that_the_optimizer_leaves_alone_stay(form, dtype, rounding):
    start = jnp.array([0, -np.inf, np.inf, 2], dtype)
    run = Run(form, start, optax.set_to_zero(), rounding=rounding)
    assert bits(run.step(1.0, np.inf, 1.0).params) == bits(start)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_skipped_step_keeps_every_bit(form, dtype):
    start = jnp.array([-0.0, 0, -np.inf], dtype)
    assert bits(Run(form, start, optax.adamw(1.0)).step(np.nan).params) == bits(start)


@pytest.mark.parametrize("period", [1, 2])
def test_a_dynamic_scale_is_stuck_only_after_an_overflow_at_its_floor(form, period):
    run = Run(form, jnp.ones(1), optax.sgd(1.0), loss_scale=DynamicLossScale(2.0, period=period))
    assert [bool(run.step(value).state.stuck) for value in (np.inf, np.inf, np.inf)] == [False, True, True]
    assert not run.step(*[1.0] * period).state.stuck
    assert run.state.loss_scale.loss_scale == 2  # It grew on time.


def test_a_floor_of_zero_is_reached_too(form):
    run = Run(form, jnp.ones(1), optax.sgd(1.0), loss_scale=DynamicLossScale(2.0**-124, min_loss_scale=0))
    assert [bool(run.step(np.inf).state.stuck) for _ in range(3)] == [False, False, True]
    assert run.state.loss_scale.loss_scale == 2.0**-126


@pytest.mark.parametrize("loss_scale", [None, 8])
def test_a_fixed_scale_is_stuck_while_every_step_has_overflowed(form, loss_scale):
    run = Run(form, jnp.ones(1), optax.sgd(1.0), loss_scale=loss_scale)
    assert not run.state.stuck
    assert [bool(run.step(value).state.stuck) for value in (np.nan, np.inf, 1.0)] == [True, True, False]


@pytest.mark.parametrize("loss_scale", [None, 8])
@pytest.mark.parametrize("good", [1, 70])
def test_a_fixed_scale_is_stuck_after_twenty_overflows_in_a_row(form, loss_scale, good):
    run = Run(form, jnp.ones(1), optax.sgd(1.0), loss_scale=loss_scale).step(*[1.0] * good)
    for length in (19, 60, 3, 21):
        stuck = [bool(run.step(np.nan).state.stuck) for _ in range(length)]
        assert stuck == [count >= 19 for count in range(length)]
        assert not run.step(1.0).state.stuck
    assert (run.state.skipped, run.state.steps) == (103, good + 4)


def test_a_dynamic_scale_held_at_one_shows_a_run_that_fails_later(form):
    run = Run(form, jnp.ones(1), optax.sgd(1.0), loss_scale=DynamicLossScale(1, max_loss_scale=1, period=1))
    assert [bool(run.step(value).state.stuck) for value in (1.0, np.nan, 1.0)] == [False, True, False]
    assert run.params.item() == -1


def lora_params():
    return {"base": {"w": jnp.array([-0.0, -np.inf, 1], BF16)}, "lora": [jnp.ones(2, BF16), jnp.ones(1)]}


@pytest.mark.parametrize(
    "frozen",
    [
        " Base",
        ["^base/w$"],
        lambda path: "lora" not in path,
        {"base": {"w": True}, "lora": [False, False]},
        {"base": True, "lora": False},
    ],
)
@pytest.mark.parametrize("every", [1, 2])
def test_frozen_parameters_have_no_state_and_their_gradients_are_ignored(form, frozen, every):
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    optimizer, params = mixed_precision(inner, frozen=frozen, every=every), lora_params()
    state, gradients = optimizer.init(params), jax.tree.map(lambda p: 2 * p, params)
    for _ in range(2):
        params, state = jax.jit(functools.partial(form, optimizer))(gradients, state, params)
    alone = Run(form, lora_params()["lora"], inner, every=every).step(2.0, 2.0)
    assert bits(params["base"]["w"]) == bits(lora_params()["base"]["w"])
    # XLA may fuse a multiply and an add in one program and not in the other.
    assert_within_ulps(*map(jax.tree.leaves, ((params["lora"], state), (alone.params, alone.state))), 2)


def test_equinoxs_apply_updates_leaves_frozen_parameters_in_their_dtype():
    optimizer, params = mixed_precision(optax.sgd(1.0), frozen="base"), lora_params()
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert bits(eqx.apply_updates(params, updates)["base"]["w"]) == bits(params["base"]["w"])


@pytest.mark.parametrize(
    ("frozen", "message"),
    [
        ("bsae", "frozen='bsae' matches no float array; the paths start with ['base/w', 'lora/0'"),
        (lambda path: "LoRA" not in path, "frozen leaves nothing to train; the paths start with ['base/w'"),
        (3, "frozen takes regular expressions or a function; got 3"),
        ({"base": True}, "frozen has no entry for 'lora/0'"),
    ],
)
def test_a_bad_choice_of_frozen_parameters(frozen, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        mixed_precision(optax.sgd(1.0), frozen=frozen).init(lora_params())


def test_outside_jit_an_optimizer_may_branch_on_values(form):
    def update(gradients, state, params):
        return (-gradients if gradients.sum() > 0 else gradients), state

    optimizer, w = mixed_precision(optax.GradientTransformation(lambda _: (), update)), jnp.ones(1, BF16)
    assert form(optimizer, w, optimizer.init(w), w)[0].item() == 0
