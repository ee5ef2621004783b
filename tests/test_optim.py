"""`jaxops.optim.mixed_precision`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax import P

import jaxops
from jaxops import DynamicLossScale
from jaxops.optim import mixed_precision
from jaxops.specs.float64 import f64, rounded
from tests.constants import BF16, F16, F32
from tests.support import ROOT, assert_same_tree, normal


class Run:
    """Feeds true gradients, scaled as a scaled loss would scale them."""

    def __init__(self, params, optimizer, **options):
        self.optimizer = mixed_precision(optimizer, **options)
        self.params, self.state = params, self.optimizer.init(params)

        def step(params, state, gradients):
            updates, state = self.optimizer.update(state.loss_scale.scale(gradients), state, params)
            assert all(update.dtype == F32 for update in jax.tree.leaves(updates))
            return optax.apply_updates(params, updates), state

        self._step = jax.jit(step)

    def step(self, *values):
        for value in values:
            gradients = jax.tree.map(lambda p, value=value: jnp.full(p.shape, value, F32), self.params)
            self.params, self.state = self._step(self.params, self.state, gradients)
        return self


def mixed_params():
    return {"half": normal(0, (5,), BF16), "small": normal(1, (3,), F16), "full": normal(2, (2, 2), F32)}


def test_masters_follow_float32_training_and_weights_are_their_rounding():
    adamw, params = optax.adamw(1e-2), mixed_params()
    run = Run(params, adamw, loss_scale="dynamic")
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


def test_200_overflows_leave_a_scale_that_works():
    run = Run(jnp.ones(1, F16), optax.sgd(0.25), loss_scale=DynamicLossScale(65536))
    assert not run.step(np.inf).state.stuck
    run.step(*[np.inf] * 199)
    assert (run.state.loss_scale.loss_scale, run.state.skipped, run.state.stuck) == (1, 200, True)
    assert (run.step(1.0).params.item(), run.state.stuck) == (0.75, False)


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"rounding": "stochastic"}], ids=str)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_skipped_step_changes_only_the_scale_and_a_counter(bad, options):
    run = Run(mixed_params(), optax.adamw(0.1), loss_scale=DynamicLossScale(8), **options).step(1.0, 2.0, 3.0)
    params, state = run.params, run.state
    run.step(bad)
    assert (run.state.loss_scale.loss_scale, run.state.skipped) == (4, 1)
    assert_same_tree(
        (run.params, run.state._replace(loss_scale=state.loss_scale, skipped=state.skipped)), (params, state)
    )


def test_accumulation_takes_the_mean_of_finite_gradients_across_a_change_of_scale():
    run = Run(jnp.zeros(1), optax.sgd(1.0), loss_scale="dynamic", every=3)
    assert run.step(3.0, np.inf, 6.0).params.item() == 0
    assert run.step(9.0).params.item() == -6
    assert run.step(3.0, 3.0, 3.0).params.item() == -9


def test_clipping_sees_the_unscaled_gradient():
    run = Run(jnp.zeros(1), optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)), loss_scale=2**15)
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


def test_a_large_step_lands_on_the_rounded_master():
    assert Run(jnp.ones(1, BF16), optax.sgd(0.999)).step(1.0).params.item() == rounded(0.001, BF16)


@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_steps_too_small_for_bfloat16_add_up(rounding):
    run = Run(jnp.ones(4096, BF16), optax.adam(1e-4), rounding=rounding).step(*[1.0] * 100)
    assert f64(run.params).mean() == pytest.approx(0.99, abs=2**-9 if rounding == "master" else 4e-4)
    assert len(jax.tree.leaves(run.state.master)) == (rounding == "master")


def test_stochastic_rounding_differs_between_parameters_and_seeds():
    def weights(seed):
        return (
            Run([jnp.ones(256, BF16)] * 2, optax.sgd(0.002), rounding="stochastic", seed=seed)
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


def stored_run():
    params = {"half": jnp.array([1, -2], BF16), "full": jnp.array([3.0])}
    return Run(params, optax.sgd(0.25, momentum=0.5), loss_scale=DynamicLossScale(64, period=9), every=2)


def test_a_stored_state_of_format_1_loads_whole():
    """Saved by flax.serialization after the gradients 1, inf, 3 and 4. Never write this file again."""
    run = stored_run()
    stored = (ROOT / "tests/data/optimizer_state_1.msgpack").read_bytes()
    run.params, run.state = serialization.from_bytes((run.params, run.state), stored)
    assert [leaf.item() for leaf in run.state.loss_scale] == [32, 2, 9, 2, 1, 2.0**127]
    assert (run.state.skipped, run.state.steps, run.state.master["half"].tolist()) == (1, 3, [0.5, -2.5])
    # The mean of 4 and 8, plus half of the last step's 2, times the learning rate.
    assert run.step(8.0).params["full"].item() == 2.5 - 0.25 * 7
    assert_same_tree(run.state, stored_run().step(1.0, np.inf, 3.0, 4.0, 8.0).state)


def test_orbax_round_trip(tmp_path):
    state = stored_run().step(1.0, np.inf, 3.0, 4.0).state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_same_tree(checkpointer.restore(tmp_path / "state", stored_run().state), state)
    assert_same_tree(jaxops.cast_to_half(state), state)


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
