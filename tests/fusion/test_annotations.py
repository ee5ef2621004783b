"""Sharding constraints and `checkpoint_name` inside a pattern: it fuses, and they still have their effect."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jaxops
from jaxops.ir.walk import walk
from tests.constants import F32
from tests.fusion.support import assert_same_in_float32, differentiated, fusing, listed
from tests.support import normal, saved_for_backward

save_only_these_names = jax.checkpoint_policies.save_only_these_names
MESH = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
MLP_INPUTS = [normal(seed, shape, F32, 0.5) for seed, shape in enumerate([(2, 3, 4), (4, 6), (4, 6), (6, 5)])]
HEADS = [normal(seed, (2, 7, 4, 5), F32) for seed in range(3)]


def pinned(x, *spec):
    return lax.with_sharding_constraint(x, jax.NamedSharding(MESH, P(*spec)))


def mlp(x, w, u, d):
    gate, up = checkpoint_name(x @ w, "gate"), checkpoint_name(x @ u, "up")
    return checkpoint_name(checkpoint_name(jax.nn.silu(gate) * up, "hidden") @ d, "out") ** 2


def stacked_mlp(x, w, u, d):
    both = checkpoint_name(jnp.einsum("btd,dnf->btnf", x, jnp.stack([w, u], 1)), "gate")
    return (jax.nn.silu(both[:, :, 0]) * both[:, :, 1]) @ d


def attention(q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", checkpoint_name(jnp.sin(q), "query"), k)
    weights = checkpoint_name(jax.nn.softmax(pinned(scores, "data", "model")), "weights")
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def saved_shapes(fn, inputs):
    given = [x.shape for x in inputs]
    return sorted(each.shape for each in saved_for_backward(fn, *inputs) if each.shape not in given)


@pytest.mark.parametrize("is_inside", [True, False], ids=["checkpoint inside", "checkpoint outside"])
@pytest.mark.parametrize("names", [(), ("gate",), ("up",), ("gate", "up"), ("out",)], ids=" ".join)
def test_a_policy_saves_what_it_names_and_no_more(names, is_inside):
    def remat(fn):
        return jax.checkpoint(fn, policy=save_only_these_names(*names))

    ours = fusing(remat(mlp)) if is_inside else remat(fusing(mlp))
    assert listed(ours, *MLP_INPUTS) == ["gated_mlp silu"]
    assert saved_shapes(ours, MLP_INPUTS) == saved_shapes(remat(mlp), MLP_INPUTS)
    assert_same_in_float32(remat(mlp), *MLP_INPUTS)


def test_a_named_stacked_product_is_saved_as_its_halves():
    fn = jax.checkpoint(stacked_mlp, policy=save_only_these_names("gate"))
    assert listed(fusing(fn), *MLP_INPUTS) == ["gated_mlp silu"]
    assert saved_shapes(fusing(fn), MLP_INPUTS) == [(2, 3, 6)] * 2


@pytest.mark.parametrize(
    ("fn", "inputs", "name", "op", "shape"),
    [
        (mlp, MLP_INPUTS, "hidden", "gated_mlp", (2, 3, 6)),
        (attention, HEADS, "weights", "dot_product_attention", (2, 4, 7, 7)),
    ],
    ids=["hidden", "weights"],
)
def test_a_saved_value_that_the_op_would_never_store_stops_it(fn, inputs, name, op, shape):
    ours = fusing(jax.checkpoint(fn, policy=save_only_these_names(name)))
    reasons = [miss.why for miss in jaxops.explain(ours)(*inputs).near_misses if miss.op == op]
    assert reasons == [f"the checkpoint's policy saves {name!r}, which the op would never store"]
    assert shape in saved_shapes(ours, inputs)


def test_a_name_on_an_operand_stays_there():
    ours = fusing(jax.checkpoint(attention, policy=save_only_these_names("query")))
    assert listed(ours, *HEADS) == ["dot_product_attention"]
    assert len(saved_for_backward(ours, *HEADS)) == len(HEADS) + 1


def constraints(fn, inputs):
    found = (each.eqn for each in walk(jax.make_jaxpr(fn)(*inputs)))
    return {
        (eqn.outvars[0].aval.shape, tuple(each if isinstance(each, str) else None for each in spec))
        for eqn in found
        if eqn.primitive.name == "sharding_constraint" and (spec := eqn.params["sharding"].spec)
    }


def test_a_constraint_on_the_scores_goes_on_the_heads():
    assert constraints(fusing(attention), HEADS) == {
        ((2, 7, 4, 5), ("data", None, "model", None)),
        ((2, 4, 5, 7), ("data", "model", None, None)),  # The result, as the second matmul lays it out.
    }
    assert_same_in_float32(attention, *HEADS)


def test_a_constraint_on_the_hidden_layer_keeps_the_mlp_parallel():
    def fn(x, w, u, d):
        return pinned(jax.nn.silu(x @ w) * (x @ u), "data", None, "model") @ d

    assert listed(fusing(fn), *MLP_INPUTS) == ["gated_mlp silu"]
    assert constraints(fusing(fn), MLP_INPUTS) == {
        ((2, 3, 4), ("data", None, None)),
        ((4, 6), (None, "model")),
        ((6, 5), ("model", None)),
        ((2, 3, 5), ("data", None, None)),
    }
    assert_same_in_float32(fn, *MLP_INPUTS, transform=differentiated)


@pytest.mark.parametrize("spec", [P("data", None, "model"), P("data")], ids=["as it is", "gathered"])
def test_on_an_explicit_mesh_a_reshard_that_moves_nothing_is_looked_through(spec):
    def fn(x, w, u, d):
        y = x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)
        y = jnp.einsum("...k,k->...k", y, jnp.arange(4.0), out_sharding=P("data"))
        gate, up = (jax.reshard(jax.reshard(y, P("data")) @ each, spec) for each in (w, u))
        return jnp.matmul(jax.nn.silu(gate) * up, jax.reshard(d, P(*spec[2:])), out_sharding=P("data"))

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)):
        inputs = jax.device_put(MLP_INPUTS, [P("data"), P(None, "model"), P(None, "model"), P("model")])
        report = jaxops.explain(fusing(fn))(*inputs)
        assert report.summary.endswith("norms 1 of 1, matmuls 3 of 3")
        assert ("gated_mlp" in [each.op for each in report.fused]) == ("model" in spec)
        assert_same_in_float32(fn, *inputs)
