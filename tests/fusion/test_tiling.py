"""Regions that run a block of rows at a time. A region's oracle is the same function in plain JAX."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxops
from bench.zoo import post_training
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, differentiated, fusing, listed
from tests.support import assert_normwise, assert_tracks_float32, compiled_text, normal, saved_for_backward

small = pytest.mark.usefixtures("small_tiles")
X, W = normal(0, (4, 22, 8), F32), normal(1, (8, 96), F32, 0.5)
LABELS = np.random.default_rng(0).integers(0, 96, (4, 22))


def entropy(z):
    return -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1)


def mean_entropy(x, w):
    return entropy(x @ w).mean()


def with_backward(backward):
    """The identity, with this rule."""
    function = jax.custom_vjp(lambda z: z)
    function.defvjp(lambda z: (z, None), lambda _, g: (backward(g),))
    return function


def picked_by_counting(x, w):
    z = jnp.tanh(x.reshape(-1, 8) @ w)
    return (jax.nn.log_softmax(z)[jnp.arange(88), LABELS.ravel()] + entropy(z)).sum()


def shifted(x, w):
    z = (x @ w)[:, :-1].reshape(-1, 96)
    return (entropy(z) * LABELS[:, 1:].ravel() / 96).mean()


def logged(x, w):
    z = x @ w
    return mean_entropy(x, w), z.max(), z.min((0, 1)), jnp.abs(z).mean(1), z.std(-1)


def tied(x, w):
    """Rows in different blocks have different numbers of the largest element."""
    z = x @ w
    return (z - lax.stop_gradient(z) + lax.stop_gradient(jnp.clip(z, -4, 4))).max()


def shifted_and_logged(x, w):
    """One sequence, whose last token has no label."""
    z = x.reshape(1, 88, 8) @ w
    picked = jnp.take_along_axis(jax.nn.log_softmax(z[:, :-1]), LABELS.reshape(1, 88, 1)[:, 1:], -1)
    return picked.mean() + entropy(z[:, 1:]).mean(), z.max(), entropy(z)


@jax.custom_vjp
def rounded_in_training(z):
    return z


rounded_in_training.defvjp(lambda z: (jnp.round(z), None), lambda _, g: (g,))


def filled(x, w):
    return jnp.take(jax.nn.softmax(x @ w).mean((0, 1)), jnp.array([0, 1, 999]), fill_value=1.0).sum()


TILED = {
    "shifted and logged": shifted_and_logged,
    "a rule with its own forward": lambda x, w: entropy(rounded_in_training(x @ w)),
    "a complex sum": lambda x, w: jnp.abs(jnp.exp((x @ w).astype(jnp.complex64) * 1j).mean()),
    "a fill after a sum": filled,
    "a sum that wraps": lambda x, w: (
        entropy(z := x @ w).mean() + (z > 0).sum(dtype=jnp.int8).astype(F32) / 64
    ),
    "a sum": mean_entropy,
    "each row": lambda x, w: entropy(x @ w),
    "no linear end": lambda x, w: jax.nn.log_sigmoid(jnp.diff(entropy(x @ w).sum(1))),
    "a total and its terms": lambda x, w: ((each := entropy(x @ w)).mean(), each),
    "picked by counting": picked_by_counting,
    "shifted": shifted,
    "ties": tied,
    "a maximum for each class": lambda x, w: jnp.tanh(x @ w).max((0, 1)),
    "positions": lambda x, w: entropy(x @ w * jnp.cos(jnp.arange(88.0 * 96).reshape(4, 22, 96))).mean(),
    "noise": lambda x, w: entropy(x @ w + jax.random.gumbel(jax.random.key(0), (4, 22, 96))).mean(),
    "a clipped gradient": lambda x, w: entropy(
        with_backward(lambda g: jnp.clip(g, -1e-3, 1e-3))(x @ w)
    ).mean(),
    "a rule that counts rows": lambda x, w: entropy(with_backward(lambda g: g / g.shape[1])(x @ w)).mean(),
    "after a checkpoint": lambda x, w: entropy(jnp.clip(jax.checkpoint(jnp.matmul)(jnp.tanh(x), w), -2, 2)),
    "in a checkpoint": jax.checkpoint(mean_entropy, policy=jax.checkpoint_policies.dots_saveable),
    "in a scan": lambda x, w: lax.scan(lambda total, x: (total + mean_entropy(x, w), ()), 0.0, x[None])[0],
    "in a vmap": lambda x, w: jax.vmap(mean_entropy, (0, None))(x, w),
}


@small
@pytest.mark.parametrize("fn", TILED.values(), ids=TILED)
def test_a_region_is_tiled_and_means_the_same(fn):
    assert listed(fusing(fn), X, W) == ["tiled"]
    assert_same_in_float32(fn, X, W)


@small
def test_statistics_keep_their_values_and_gradients():
    assert listed(fusing(logged), X, W) == ["tiled"] * 2
    assert_same_in_float32(logged, X, W)


@small
@pytest.mark.parametrize("name", post_training.REGIONS)
def test_post_training_is_as_accurate_as_without_fusion(name):
    loss, params, tokens = post_training.region(name, batch=2, length=37, width=8, classes=200)
    assert "tiled" in listed(fusing(loss), params, tokens)
    assert not jaxops.explain(fusing(loss))(params, tokens).near_misses
    exact, same, unfused, tiled = (
        jax.jit(jax.grad(each))(params, tokens)
        for each in (loss, fusing(loss, policy="c=f32"), fusing(loss, fuse=False), fusing(loss))
    )
    for leaves in zip(*map(jax.tree.leaves, (exact, same, unfused, tiled)), strict=True):
        assert_normwise(leaves[1], f64(leaves[0]))
        errors = [np.linalg.norm(f64(each) - f64(leaves[0])) for each in leaves[2:]]
        assert errors[1] <= 1.25 * errors[0]  # Two draws of the same roundings differ by this much.


@small
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_accelerators_blocks_mean_the_same():
    assert_same_in_float32(logged, X, W)
    for name in ("grpo", "sinks"):
        loss, *inputs = post_training.region(name, batch=2, length=37, width=8, classes=200)
        assert_tracks_float32(*(jax.jit(jax.value_and_grad(each))(*inputs) for each in (fusing(loss), loss)))


def printing(x, w):
    jax.debug.print("{}", z := x @ w)
    return entropy(z).sum()


def in_full_precision(x, w):
    z = x @ w
    with jaxops.full_precision():
        return entropy(z)


LEFT = {
    "needs a reduction over all the rows": lambda x, w: entropy(jax.nn.softmax(x @ w, (0, 1))),
    "sqrt needs a reduction over all the rows": lambda x, w: entropy(
        with_backward(lambda g: g / jnp.linalg.norm(g))(x @ w)
    ),
    "side effects": printing,
    "its large value is returned": lambda x, w: (entropy(z := x @ w), z),
    "scan can't run on a block": lambda x, w: lax.map(entropy, jnp.tanh(x @ w) ** 2),
    "inside full_precision": in_full_precision,
}


@small
@pytest.mark.parametrize(("why", "fn"), LEFT.items(), ids=LEFT)
def test_a_region_is_left_with_the_reason(why, fn):
    report = jaxops.explain(fusing(fn))(X, jnp.tile(W, 2))
    (miss,) = (each for each in report.near_misses if each.op == "tiled")
    assert re.search(why, miss.why) and "test_tiling.py:" in miss.source
    assert "tiled" not in [fusion.op for fusion in report.fused]


@small
def test_full_keeps_every_region_whole():
    assert listed(fusing(mean_entropy, full=["tiled"]), X, W) == ["linear"]


@small
def test_the_ops_come_first():
    def plain_loss(x, w):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), LABELS[..., None], -1).sum()

    assert listed(fusing(plain_loss), X, W) == ["linear_cross_entropy"]
    wide = jnp.tile(W, 4)
    assert "tiled" not in listed(fusing(lambda x, w: jax.nn.gelu(x @ w) @ w.T), X, wide)


@small
def test_an_ordinary_mlp_is_not_recomputed_for_a_statistic():
    def mlp(x, w):
        hidden = jnp.sin(x @ w)
        return hidden @ w.T, jnp.abs(hidden).max()

    report = jaxops.explain(fusing(mlp))(X, W)
    assert "tiled" not in [each.op for each in (*report.fused, *report.near_misses)]


def shapes(rows, classes=2**15, width=64):
    return jax.ShapeDtypeStruct((rows, width), F32), jax.ShapeDtypeStruct((width, classes), F32)


def test_tiling_starts_at_two_to_the_24_elements():
    assert listed(fusing(mean_entropy), *shapes(511)) == ["linear"]
    report = jaxops.explain(jax.grad(fusing(mean_entropy)))(*shapes(512))
    (fusion,) = report.fused
    assert (fusion.op, fusion.calls, fusion.saved_bytes) == ("tiled", 1, 4 * (512 - 32) * 2**15)
    assert fusion.source.endswith(f"test_tiling.py:{mean_entropy.__code__.co_firstlineno + 1}")
    assert re.search(r"tiled +calls +MiB saved\ntest_tiling.py:\d+ +1 +60\n", repr(report))
    assert report.summary.startswith("attention 0 of 0, losses 1 of 1, norms 0 of 0, matmuls 1 of 1")
    assert {"linear_forward", "linear_backward"} < {row.op for row in report.kernels}


def temporary_bytes(fn, *arguments):
    return jax.jit(jax.value_and_grad(fn)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.long
@pytest.mark.parametrize("name", post_training.REGIONS)
def test_memory_is_a_third_and_grows_only_with_the_inputs(name):
    def measured(length, wrapped):
        loss, *inputs = post_training.region(name, 1, length, 512, 32000, as_shapes=True)
        return temporary_bytes(wrapped(loss), *inputs)

    short = measured(2048, fusing)
    assert 3 * short <= measured(2048, post_training.in_bfloat16)
    # Attention's inputs, results and their gradients are eight arrays of this width.
    assert measured(20480, fusing) <= short + 8 * 4 * 512 * 20480


@small
def test_a_summed_loss_takes_three_products_and_any_other_four():
    def products(fn):
        rows = jaxops.explain(jax.value_and_grad(fusing(fn), (0, 1)))(X, W).kernels
        return {row.op: row.calls for row in rows if row.op.startswith("linear")}

    assert products(lambda x, w: (entropy(x @ w) * LABELS).sum() / LABELS.sum()) == {
        "linear_forward": 1,
        "linear_backward": 1,
    }
    assert products(lambda x, w: jnp.tanh(mean_entropy(x, w) + entropy(x @ w).std()))["linear_forward"] > 1


@small
def test_the_backward_saves_nothing_large_and_a_scan_no_gradients():
    scanned = fusing(lambda x, w: lax.map(lambda x: mean_entropy(x, w), x).sum())
    assert max(each.size for each in saved_for_backward(scanned, X, W)) == W.size


@small
def test_blocks_of_a_16_bit_weights_gradient_are_summed_in_float32():
    x, w = jnp.ones((2048, 2), BF16), jnp.zeros((2, 64), BF16)
    # The first block's part is 256 times each other's, so a sum in bfloat16 would lose those.
    weights = np.where(np.arange(2048) < 256, 1, 2**-9)[:, None].astype(np.float32)
    gradient = jax.grad(
        fusing(lambda w: (jnp.sin(jnp.tanh((x @ w).astype(F32)) ** 1) * weights).sum(), low=["matmul"])
    )(w)
    np.testing.assert_array_equal(gradient, jnp.full_like(w, weights.sum()))


@small
def test_float16_gets_its_loss_scale_before_it_rounds():
    def scaled(loss):
        return jax.jit(jax.grad(lambda x, w: 2.0**24 * loss(x, w), (0, 1)))(X, W)

    def tiny(x, w):
        return mean_entropy(x, w) * 2.0**-20

    for got, exact in zip(scaled(fusing(tiny, policy="c=f16")), scaled(tiny), strict=True):
        assert_normwise(got, f64(exact), BF16)


@small
def test_a_sum_over_0_is_infinite_though_some_blocks_add_nothing():
    loss = fusing(lambda x, w, count: (entropy(x @ w) * (jnp.arange(22) < 3)).sum() / count)
    assert jax.jit(loss)(X, W, 0.0) == np.inf


@small
def test_a_row_that_a_slice_drops_spoils_no_gradient():
    def fn(x, w):
        z = x.reshape(88, 8) @ w + jnp.where(jnp.arange(88) == 87, -jnp.inf, 0)[:, None]
        return entropy(z[:-1]), (z > 0).sum(-1).astype(F32)

    assert listed(fusing(fn), X, W) == ["tiled"]
    assert_same_in_float32(fn, X, W)


def test_experts_are_no_attention():
    x, w = jax.ShapeDtypeStruct((4, 2048, 512), F32), jax.ShapeDtypeStruct((4, 512, 4096), F32)
    report = jaxops.explain(fusing(lambda x, w: jnp.sin(x @ w) @ w.mT))(x, w)
    assert "tiled" not in [each.op for each in (*report.fused, *report.near_misses)]


@small
def test_a_nan_is_never_hidden():
    results = jax.jit(fusing(logged))(X.at[2, 13].set(np.nan), W)
    assert [bool(np.isnan(each).any()) for each in results] == [True] * 5


@small
@pytest.mark.parametrize("name", ["a sum", "each row", "a rule that counts rows"])
def test_second_derivatives(name):
    def second(fn):
        first = jax.grad(lambda x, w: jnp.sin(fn(x, w)).sum(), 1)
        return jax.jit(jax.grad(lambda x, w: jnp.square(first(x, w)).sum()))

    assert_same_in_float32(TILED[name], X, W, transform=second)


@small
def test_forward_mode():
    def fn(x, w):
        return entropy(jax.nn.relu(x @ w))

    with jaxops.config(forward_mode=True):
        assert_same_in_float32(fn, X, W, transform=lambda fn: lambda *inputs: jax.jvp(fn, inputs, inputs))


@small
@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_vmap_around_the_gradient(axes):
    inputs = [
        each if axis is None else jnp.stack([each, -each]) for each, axis in zip((X, W), axes, strict=True)
    ]
    assert_same_in_float32(logged, *inputs, transform=lambda fn: jax.vmap(differentiated(fn), axes))


def weighted_after_a_clip(x, w, weights):
    return (jnp.tanh(with_backward(lambda g: jnp.clip(g, -0.2, 0.2))(x @ w)) * weights).sum(-1)


@small
def test_a_rule_that_examples_or_devices_share_sees_the_sum_of_their_cotangents():
    def in_vmap(fn):
        return jax.vmap(fn, (None, None, 0))

    def in_shard_map(fn):
        mesh = mesh_of(AxisType.Auto)
        return jax.shard_map(
            lambda x, w, own: fn(x, w, own[0])[None],
            mesh=mesh,
            in_specs=(P(), P(), P("data")),
            out_specs=P("data"),
        )

    inputs = X, W, normal(2, (2, 96), F32)
    for step in (lambda fn: differentiated(in_vmap(fn)), lambda fn: differentiated(in_shard_map(fn))):
        assert_same_in_float32(weighted_after_a_clip, *inputs, transform=step)
    assert listed(in_vmap(fusing(weighted_after_a_clip)), *inputs) == ["tiled"]


@small
def test_equal_layers_are_traced_once_and_unequal_ones_stay_apart():
    def fn(x, w):
        return [
            entropy(jax.nn.softplus(x @ (w + shift)) * scale) for shift, scale in [(0, 2), (1, 2), (2, 3)]
        ]

    calls = [eqn for eqn in jax.make_jaxpr(fusing(fn))(X, W).eqns if eqn.params.get("name") == "jaxops_tiled"]
    assert len(calls) == 3 and len({eqn.params["jaxpr"] for eqn in calls}) == 2
    assert_same_in_float32(fn, X, W)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)


def collectives_in_loops(text):
    bodies = [
        re.search(rf"^%?{re.escape(name)} \(.*?^}}", text, re.M | re.S)[0]
        for name in re.findall(r"body=%?([\w.-]+)", text)
    ]
    assert bodies
    return [
        each for body in bodies for each in re.findall(r"all-\w+|collective-permute|reduce-scatter", body)
    ]


SPECS = {
    "data": (P(("data", "model")), P()),
    "sequence": (P("data", "model"), P()),
    "classes": (P("data"), P(None, "model")),
}


@small
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("layout", SPECS)
@pytest.mark.parametrize(
    "fn",
    [mean_entropy, logged, tied, TILED["a clipped gradient"], TILED["positions"]],
    ids=["sum", "logged", "ties", "rule", "positions"],
)
def test_meshes(kind, layout, fn):
    mesh, step = mesh_of(kind), differentiated(fusing(fn, policy="c=f32"))
    expected = differentiated(fn)(X, W)
    with jax.set_mesh(mesh):
        inputs = [
            jax.device_put(x, NamedSharding(mesh, spec))
            for x, spec in zip((X, W), SPECS[layout], strict=True)
        ]
        assert set(listed(fusing(fn), *inputs)) == {"tiled"}
        program = step.lower(*inputs).compile()
        for got, exact in zip(jax.tree.leaves(program(*inputs)), jax.tree.leaves(expected), strict=True):
            assert_normwise(np.asarray(got), f64(exact))
    assert not collectives_in_loops(text := program.as_text())
    assert layout == "classes" or not re.search("all-gather|all-to-all|collective-permute", text)


@small
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_slices_of_the_rows_on_a_mesh(kind):
    def fn(x, w):
        z = x @ w
        return entropy(z[:, 1:].reshape(-1, 96)), entropy(z)

    mesh, expected = mesh_of(kind), differentiated(fn)(X, W)
    with jax.set_mesh(mesh):
        inputs = jax.device_put((X, W), (P("data"), P(None, "model")))
        assert listed(fusing(fn), *inputs) == ["tiled"]
        results = differentiated(fusing(fn, policy="c=f32"))(*inputs)
    for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_normwise(np.asarray(got), f64(exact))


@small
def test_inside_shard_map_the_gradient_is_summed_once():
    def sharded(fn):
        mapped = jax.shard_map(
            lambda x, w: lax.pmean(fn(x, w), "data"),
            mesh=mesh_of(AxisType.Auto),
            in_specs=(P("data"), P()),
            out_specs=P(),
        )
        return jax.jit(jax.value_and_grad(mapped, (0, 1)))

    assert_same_in_float32(TILED["a rule that counts rows"], X, W, transform=sharded)
    assert not collectives_in_loops(compiled_text(sharded(fusing(mean_entropy)), X, W))


@small
def test_two_regions_that_differ_in_a_rules_constant_are_two_programs_on_an_auto_mesh():
    def fn(x, w):
        rules = (
            with_backward(functools.partial(jnp.multiply, np.linspace(0, end, 96, dtype=np.float32)))
            for end in (1, 2)
        )
        return [entropy(rule(x @ w)).mean() for rule in rules]

    x = jax.device_put(X, NamedSharding(mesh_of(AxisType.Auto), P("data")))
    for got, exact in zip(
        *(jax.tree.leaves(differentiated(f)(x, W)) for f in (fusing(fn, policy="c=f32"), fn)), strict=True
    ):
        assert_normwise(np.asarray(got), f64(exact))
