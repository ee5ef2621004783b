"""Steps are skipped rightly, and in place, under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

from jaxops import DynamicLossScale
from jaxops.optim import apply_gradients, mixed_precision
from jaxops.testing import assert_within_ulps
from tests.constants import BF16, F16, F32
from tests.optim.support import Run, mixed_params
from tests.support import assert_same_tree, normal

LARGE = 2**20 + 3  # Such gradients are summed first, on a CPU.
MOMENTUM = optax.sgd(0.25, momentum=0.5)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("scale", [1, 0.25])
def test_the_check_of_large_gradients_is_exact(dtype, scale):
    optimizer = mixed_precision(optax.set_to_zero(), loss_scale=scale)
    zeros = [jnp.zeros(LARGE, dtype), jnp.zeros(3, F16)]
    step = jax.jit(lambda gradients: apply_gradients(optimizer, gradients, optimizer.init(zeros), zeros))

    def skips(first, last, small=0):
        large = zeros[0].at[0].set(first).at[-1].set(last)
        return bool(step([large, zeros[1] + small])[1].skipped)

    assert not skips(1, 2)
    assert all([skips(0, np.nan), skips(np.inf, -np.inf), skips(-np.inf, 0), skips(0, 0, np.inf)])
    # Finite, though their sum isn't. Once unscaled by less than 1, they aren't either.
    assert skips(3e38, 3e38) == skips(3e38, -3e38) == (scale < 1)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_donated_step_copies_no_state(form, dtype):
    optimizer = mixed_precision(optax.adamw(1e-3), loss_scale="dynamic")
    params = [jax.ShapeDtypeStruct((512, 512), dtype)] * 12
    step = jax.jit(
        lambda params, state, gradients: form(optimizer, gradients, state, params), donate_argnums=(0, 1)
    )
    memory = step.lower(params, jax.eval_shape(optimizer.init, params), params).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 4 * 4 * 512**2


def shared_state(gradients, state, params):
    """One array in two places, an array that passes through, a constant, and one whose dtype changes."""
    total = state[0] + gradients
    return -total, (total, total, state[2], jnp.float32(7), state[4] + 0.5)


OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 5))),
    "lion": optax.lion(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "noisy": optax.noisy_sgd(0.1, key=0),
    "hyperparameters": optax.inject_hyperparams(optax.adam)(0.1),
    "multisteps": optax.MultiSteps(optax.adam(0.1), 2),
    "jitted": optax.GradientTransformation(MOMENTUM.init, jax.jit(MOMENTUM.update)),
    "shared": optax.GradientTransformation(lambda p: (p, 2 * p, 3 * p, jnp.float32(0), 1), shared_state),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_any_optimizer_runs_as_if_it_never_saw_the_skipped_gradients(optimizer):
    w = normal(0, (3, 4), F32)
    run = Run(apply_gradients, w, optimizer).step(np.nan, 1.0, np.inf, 2.0, -3.0, np.inf, 0.5)
    state, update = optimizer.init(w), jax.jit(optimizer.update)
    for value in (1.0, 2.0, -3.0, 0.5):
        updates, state = update(jnp.full_like(w, value), state, w)
        w += updates
    np.testing.assert_allclose(run.params, w, rtol=1e-5, atol=1e-6)
    assert_within_ulps(run.state.inner, state, 64)


def test_under_vmap_each_model_skips_on_its_own(form):
    def alone(*values):
        run = Run(form, mixed_params(), MOMENTUM, loss_scale=DynamicLossScale(1, min_loss_scale=0.5))
        return run.step(*values)

    def stacked(*runs):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *((run.params, run.state) for run in runs))

    params, state = stacked(alone(1.0), alone(2.0))
    gradients = jax.tree.map(lambda p: jnp.ones_like(p).at[1].set(np.inf), params)
    got = jax.jit(jax.vmap(functools.partial(form, alone().optimizer)))(gradients, state, params)
    assert_same_tree(got, stacked(alone(1.0, 1.0), alone(2.0, np.inf)))


def summed_over_devices(gradients, state, params):
    return gradients / lax.psum(jnp.abs(gradients).sum(), "data"), state


@pytest.mark.long
@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("check_vma", [True, False])
def test_sharded_weights_in_a_shard_map_skip_together(form, size, check_vma):
    inner = optax.chain(optax.GradientTransformation(lambda _: (), summed_over_devices), optax.adam(0.25))
    optimizer = mixed_precision(inner, loss_scale=DynamicLossScale(8), axis_name="data")
    w = jnp.ones((4, size), BF16)
    carry = w, optimizer.init(w)
    specs = jax.tree.map(lambda leaf: P("data") if leaf.ndim else P(), carry)
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    mapped = functools.partial(jax.shard_map, mesh=mesh, out_specs=specs, check_vma=check_vma)
    step = jax.jit(mapped(functools.partial(form, optimizer), in_specs=(P("data"), *specs[::-1])))
    params, state = step(w.at[2, 1].set(np.inf), *carry[::-1])
    assert (state.skipped, state.loss_scale.loss_scale, params.min()) == (1, 4, 1)
    params, state = step(w, state, params)
    np.testing.assert_allclose(state.master, 1 - 0.25 / (1 + 4e-8 * size), rtol=1e-4)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_sharded_weights_on_a_mesh_stay_where_they_are(form, kind):
    optimizer = mixed_precision(MOMENTUM, frozen="idle")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        params = jax.device_put({name: jnp.ones((4, LARGE), BF16) for name in ("idle", "w")}, P("data"))
        state = optimizer.init(params)
        step = jax.jit(functools.partial(form, optimizer)).lower(params, state, params).compile()
        new, _ = step(params, state, params)
        assert "all-gather" not in step.as_text()
        assert new["w"].sharding.is_equivalent_to(params["w"].sharding, 2)
        assert (new["idle"].max(), new["w"].max()) == (1, 0.75)


def test_a_step_can_be_scanned_and_differentiated(form):
    def last(rate):
        optimizer = mixed_precision(optax.sgd(rate, momentum=0.5))

        def step(carry, gradient):
            return form(optimizer, gradient, *carry[::-1]), None

        return lax.scan(step, (jnp.ones(()), optimizer.init(jnp.ones(()))), jnp.array([1.0, 2]))[0][0]

    assert jax.value_and_grad(last)(0.25) == (1 - 0.25 * 3.5, -3.5)
