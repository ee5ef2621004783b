"""Stored optimizer states, and `unless_skipped`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxops
from jaxops import DynamicLossScale
from jaxops.optim import apply_gradients, unless_skipped
from tests.constants import BF16
from tests.optim.support import Run
from tests.support import ROOT, assert_same_tree

DATA = ROOT / "tests/data"


def stored_run(form=apply_gradients):
    params = {"half": jnp.array([1, -2], BF16), "full": jnp.array([3.0])}
    scale = DynamicLossScale(64, period=9)
    return Run(form, params, optax.sgd(0.25, momentum=0.5), loss_scale=scale, every=2)


def from_orbax(like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(DATA / "optimizer_state_1.orbax", like)


LOADERS = {
    "flax": lambda like: serialization.from_bytes(like, (DATA / "optimizer_state_1.msgpack").read_bytes()),
    "pickle": lambda _: pickle.loads((DATA / "optimizer_state_1.pkl").read_bytes()),
    "orbax": from_orbax,
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_a_stored_state_of_format_1_loads_whole(form, load):
    """Saved by the first release after the gradients 1, inf, 3 and 4. Never write these files again."""
    run = stored_run(form)
    run.params, run.state = load((run.params, run.state))
    assert [leaf.item() for leaf in run.state.loss_scale] == [32, 2, 9, 2, 1, 2.0**127]
    assert (run.state.skipped, run.state.steps, run.state.master["half"].tolist()) == (1, 3, [0.5, -2.5])
    assert not run.state.stuck
    # The mean of 4 and 8, plus half of the last step's 2, times the learning rate.
    assert run.step(8.0).params["full"].item() == 2.5 - 0.25 * 7
    assert_same_tree(run.state, stored_run(form).step(1.0, np.inf, 3.0, 4.0, 8.0).state)


def test_a_stuck_state_survives_being_stored(tmp_path):
    state, blank = stored_run().step(1.0, 3.0, 4.0, *[np.inf] * 7).state, stored_run().state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", blank)
    by_flax = serialization.from_bytes(blank, serialization.to_bytes(state))
    for loaded in (by_orbax, by_flax, pickle.loads(pickle.dumps(state)), jaxops.cast_to_half(state)):
        assert_same_tree(loaded, state)
        assert loaded.stuck


@pytest.mark.parametrize("good", [1, 30])
def test_a_streak_of_skipped_steps_survives_being_stored(tmp_path, good):
    run = Run(jaxops.optim.apply_gradients, jnp.ones(1), optax.sgd(1.0))
    blank, state = run.state, run.step(*[1.0] * good, *[np.nan] * 50).state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", jax.eval_shape(lambda: blank))
    for loaded in (by_orbax, pickle.loads(pickle.dumps(state))):
        assert_same_tree(loaded, state)
        assert loaded.stuck and loaded.skipped == 50
    # Flax stores the counts alone, which show a streak only if there are few good steps.
    run.state = serialization.from_bytes(blank, serialization.to_bytes(state))
    assert (run.state.skipped, run.state.steps, run.state.stuck) == (50, good, good == 1)
    assert run.step(*[np.nan] * 20).state.stuck and not run.step(1.0).state.stuck


@pytest.mark.parametrize(("gradient", "kept"), [(1.0, "new"), (np.inf, "old")])
def test_only_an_overflow_brings_the_old_model_state_back(gradient, kept):
    """With every=2 the first call moves no parameter either, but it isn't skipped."""
    run, trees = stored_run(), {"new": {"mean": jnp.ones(2)}, "old": {"mean": jnp.zeros(2)}}
    before, after = run.state, run.step(gradient).state
    assert_same_tree(unless_skipped(**trees, before=before, after=after), trees[kept])
    assert_same_tree(unless_skipped(**trees, before={"a": before}, after=[after, 1]), trees[kept])


def test_unless_skipped_needs_two_states_of_ours():
    state = stored_run().state
    with pytest.raises(TypeError, match="after must be or hold a state of mixed_precision; got tuple"):
        unless_skipped(1, 2, before=state, after=state.inner)
    with pytest.raises(ValueError, match="the same object"):
        unless_skipped(1, 2, before=state, after=state)
