"""`explain` counts every softmax, norm and matmul, fused or not, however the program is transformed."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxops
from tests.constants import F32
from tests.fusion.support import differentiated, fusing
from tests.support import normal

X, W = normal(0, (4, 6, 6), F32), normal(1, (6, 6), F32)


def attended(x, on_scores):
    heads = jnp.stack([x, 2 * x], 1)
    return (jax.nn.softmax(on_scores(heads @ heads.mT)) @ heads).sum(1)


def normalised(x, axis):
    return x * lax.rsqrt((x**2).mean(axis, keepdims=True) + 1e-6)


def token_losses(logits):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(jnp.arange(6), 6)).sum(-1, keepdims=True)


def layer(x, w):
    """One of each that fuses, and one that doesn't."""
    x = attended(attended(x, lambda s: s / 2), jnp.sin)
    x = normalised(normalised(x, -1), -2)
    return x * jax.nn.softmax(x).max(-1, keepdims=True) + token_losses(x @ w) + token_losses(abs(x @ w.T))


def summary(n):
    return (
        f"attention {n} of {2 * n}, losses {n} of {2 * n}, norms {n} of {2 * n}, "
        f"matmuls {4 * n} of {6 * n}, other softmaxes 0 of {n}"
    )


def scanned(fn):
    return lambda x, w: lax.scan(lambda h, _: (fn(h, w), None), x, length=3)[0]


def sharded(fn):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))


def twice(fn):
    return lambda x, w: fn(fn(x, w), w)


# Each with how often it runs the layer.
WRAPPERS = {
    "nothing": (lambda fn: fn, 1),
    "twice": (twice, 2),
    "one jit, twice": (lambda fn: twice(jax.jit(fn)), 2),
    "scan": (scanned, 3),
    "checkpoint": (jax.checkpoint, 1),
    "scan of checkpoint": (lambda fn: scanned(jax.checkpoint(fn)), 3),
    "vmap": (lambda fn: lambda x, w: jax.vmap(fn, (0, None))(jnp.stack([x, -x]), w)[0], 1),
    "cond": (lambda fn: lambda x, w: lax.cond(x.sum() > 0, fn, lambda x, w: x, x, w), 1),
    "shard_map": (sharded, 1),
}


@pytest.mark.parametrize("around", [lambda fn: fn, differentiated], ids=["forward", "grad"])
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_counts_as_often_as_it_runs(wrapper, is_inside, around):
    wrap, count = WRAPPERS[wrapper]
    report = jaxops.explain(around(fusing(wrap(layer)) if is_inside else wrap(fusing(layer))))(X, W)
    assert report.summary == summary(count) == str(report).splitlines()[0]
    ops = {"dot_product_attention", "linear_cross_entropy", "rms_norm", "softmax", "linear"}
    assert {miss.op for miss in report.near_misses} == ops
    assert all(miss.source.startswith(__file__) for miss in report.near_misses)


def with_rule(fn):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda *xs: (fn(*xs), xs), lambda xs, dout: jax.vjp(fn, *xs)[1](dout))
    return ruled


@pytest.mark.parametrize("around", [lambda fn: fn, differentiated], ids=["forward", "grad"])
@pytest.mark.parametrize(
    ("shut", "why"),
    [(with_rule, "a derivative rule of its own"), (jaxops.full_precision(), "inside full_precision()")],
    ids=["a custom rule", "full_precision"],
)
def test_what_fusion_may_not_enter_is_counted_too(shut, why, around):
    fn = fusing(lambda x, w: shut(layer)(x @ w, w))
    report = jaxops.explain(around(fn))(X, W)
    assert (
        report.summary
        == "attention 0 of 2, losses 0 of 2, norms 0 of 2, matmuls 1 of 7, other softmaxes 0 of 1"
    )
    assert all(why in miss.why for miss in report.near_misses)


def test_grad_inside_is_told_to_go_outside():
    report = jaxops.explain(fusing(jax.grad(lambda x: attended(normalised(x, -1), lambda s: s).sum())))(X)
    assert report.summary.startswith("attention 0 of 1, losses 0 of 0, norms 0 of 1")
    assert {miss.why for miss in report.near_misses} == {
        "grad is inside autocast: put it outside, as in jax.grad(autocast(loss, ...))"
    }


def test_without_fusion_there_is_none():
    assert jaxops.explain(jaxops.autocast(layer, "c=bf16"))(X, W).coverage == ()
