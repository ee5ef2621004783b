"""Random programs of layers, near misses and moves of axes mean the same when fused.

Each pattern adds its steps.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import gelu, relu, sigmoid, silu

import jaxops
from jaxops.fusion.patterns import PATTERNS
from jaxops.ops.specs.float64 import f64
from tests.constants import F32
from tests.fusion.losses import NEAR_MISSES, SUMMED, UNSUMMED
from tests.fusion.norm_steps import NORM_STEPS
from tests.fusion.support import assert_same_in_float32, differentiated, fusing
from tests.fusion.test_lookalikes import TANGENTS, with_rule
from tests.support import normal, rounding

SIDE = 4  # Of every axis, so that a wrong one still fits, and gives wrong values.
SEEDS = range(60)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def activation(rng):
    exact = functools.partial(gelu, approximate=False)
    ours = relu, silu, gelu, exact, sigmoid, lambda z: relu(z) ** 2, lambda z: sigmoid(z) * z
    near = (
        lambda z: jnp.maximum(z, 0),
        lambda z: z * sigmoid(1.702 * z),
        lambda z: z * lax.stop_gradient(sigmoid(z)),
        with_rule(relu, TANGENTS["straight through"], True),
        jnp.tanh,
    )
    return pick(rng, *ours, *near)


def move(rng):
    order = tuple(rng.permutation(3))
    return pick(
        rng,
        lambda h: h.transpose(order),
        lambda h: h.reshape(-1, SIDE).reshape(h.shape),
        lambda h: h.reshape(SIDE, -1).T.reshape(h.shape),
        lambda h: lax.reshape(h, h.shape, order),
        lambda h: h[::-1],
    )


def product(rng):
    w, cube = rng.integers(3), rng.integers(2)
    spec = pick(rng, "btk,kn->btn", "btk,nk->btn", "bkt,kn->btn", "kbt,nk->nbt", "btk,kn->tnb")
    wide = pick(rng, "bkj,kjn->bn", "bkj,njk->nb", "btk,bkn->btn")
    return pick(
        rng,
        lambda h, p: h @ p["w"][w],
        lambda h, p: h @ p["w"][w].T,
        lambda h, p: jnp.einsum(spec, h, p["w"][w]),
        lambda h, p: jax.vmap(jax.vmap(lambda row: p["w"][w] @ row))(h),
        lambda h, p: jnp.einsum("bk,khd->bhd", h[0], p["cube"][cube]),
        lambda h, p: jnp.broadcast_to(jnp.einsum(wide, h, p["cube"][cube]) / 2, h.shape),
    )


def bias(rng):
    axis, axes = int(rng.integers(3)), sorted(map(int, rng.choice(3, 2, replace=False)))
    return pick(
        rng,
        lambda z, p: z + p["b"],
        lambda z, p: p["b"] + z,
        lambda z, p: z - p["b"],
        lambda z, p: z + lax.broadcast_in_dim(p["b"], z.shape, (axis,)),
        lambda z, p: z + lax.broadcast_in_dim(p["w"][0], z.shape, axes),
        lambda z, p: z + lax.broadcast_in_dim(p["w"][0], z.shape, axes[::-1]),
    )


def sometimes(rng, chance, step):
    return step if rng.random() < chance else lambda h, *_: h


def dense(rng):
    multiply, before, add = product(rng), sometimes(rng, 0.3, move(rng)), sometimes(rng, 0.5, bias(rng))
    return lambda h, p: add(before(multiply(h, p)), p)


def layer(rng):
    first, between, activate = dense(rng), sometimes(rng, 0.2, move(rng)), activation(rng)
    shares = rng.random() < 0.2
    return lambda h, p: activate(z := between(first(h, p))) + (z if shares else 0)


def gating(rng):
    activate, other = activation(rng), move(rng)
    return lambda h, p: other(h) * activate(h)


def mlp(rng):
    plain = [lambda h, p, i=i: h @ p["w"][i] for i in range(3)]
    gate, up, down = (dense(rng) if rng.random() < 0.3 else each for each in plain)
    activate, between = activation(rng), sometimes(rng, 0.2, move(rng))
    # Stacked products of products would be too ill-conditioned to compare in float32.
    return lambda h, p: jnp.arcsinh(down(between(activate(gate(h, p)) * up(h, p)), p))


def cross_entropy(rng):
    spellings = (
        "optax",
        "optax, smoothed",
        "log_softmax",
        "by hand",
        "one sum",
        "soft cap",
        "z-loss",
        "shifted",
    )
    near = "penalised logits", "softmax over tokens", "two labels", "a stopped label"
    loss = pick(rng, *map(SUMMED.get, spellings), UNSUMMED["focal"], *(NEAR_MISSES[name][0] for name in near))
    logits, between = dense(rng), sometimes(rng, 0.3, move(rng))
    labels = rng.integers(SIDE, size=(SIDE, SIDE), dtype=np.int32)
    # A softmax ignores a shift, so without the means a gradient could be 0, and only its rounding compared.
    # Unlike a cosine, arcsinh doesn't magnify the rounding of a large loss.
    return lambda h, p: (
        h * jnp.arcsinh(loss(between(logits(h, p)), labels) / 16 + sum(map(jnp.mean, jax.tree.leaves(p))))
    )


def attention(rng):
    def step_of(*right, wrong):
        return pick(rng, *(wrong if rng.random() < 0.12 else right))

    def ahead(s):
        return jnp.arange(SIDE) - jnp.arange(SIDE)[:, None]

    first = step_of("btd,bsd->bts", "tbd,sbd->bts", "bdt,sdb->bts", "btd,bsd->tbs", wrong=["btd,bsd->bst"])
    second = step_of("bts,bsd->btd", "bts,dsb->dbt", wrong=["bts,btd->bsd", "bts,tsd->btd"])
    befores = [
        step_of(
            lambda s, p: s / 2,
            lambda s, p: s + p["w"][0],
            lambda s, p: s - p["b"],
            lambda s, p: jnp.where(ahead(s) <= 0, s, -1e9),
            lambda s, p: jnp.where(ahead(s).T > 1, -2.0, s),
            lambda s, p: jnp.where((ahead(s) >= 0)[:, None], s, -1e9),
            lambda s, p: jnp.where(p["w"][1] > 0, s, -1e9),
            lambda s, p: 3 * jnp.tanh(s),
            lambda s, p: s,
            wrong=[lambda s, p: s * p["b"], lambda s, p: s[::-1]],
        )
        for _ in range(2)
    ]
    after = step_of(
        lambda w, p: w, lambda w, p: jnp.where(p["cube"][0] > 0, w * 2, 0), wrong=[lambda w, p: w * w]
    )
    axis, values = step_of(-1, wrong=[0, 1]), dense(rng)

    def step(h, p):
        scores = jnp.einsum(first, jnp.sin(h), jnp.cos(h + p["cube"][1]))
        weights = jax.nn.softmax(functools.reduce(lambda s, before: before(s, p), befores, scores), axis)
        return h + jnp.einsum(second, after(weights, p), values(h, p))

    return step


def experts(rng):
    sizes, cube, between = rng.integers(0, 7, SIDE, np.int32), rng.integers(2), move(rng)
    return lambda h, p: (
        h + lax.ragged_dot(between(h).reshape(-1, SIDE), p["cube"][cube], sizes).reshape(h.shape)
    )


def convolution(rng):
    numbers = pick(rng, "NWC", "NCW", "WNC"), pick(rng, "WIO", "OIW"), pick(rng, "NWC", "NCW", "CWN")
    between, add, activate = sometimes(rng, 0.3, move(rng)), sometimes(rng, 0.7, bias(rng)), activation(rng)
    return lambda h, p: (
        h
        + activate(
            add(
                between(
                    lax.conv_general_dilated(h, p["cube"][0] / 2, (1,), "SAME", dimension_numbers=numbers)
                ),
                p,
            )
        )
    )


def pool(rng):
    window = tuple(rng.permutation([1, 2, 3]).tolist())
    return lambda h, p: lax.reduce_window(h + p["cube"][1], -np.inf, lax.max, window, (1, 1, 1), "SAME")


STEPS = {
    "conv_general_dilated": convolution,
    "max_pool": pool,
    "ragged_dot": experts,
    "dot_product_attention": attention,
    "linear": layer,
    "linear_cross_entropy": cross_entropy,
    "gated": gating,
    "gated_mlp": mlp,
    **NORM_STEPS,
}


def program(seed):
    rng = np.random.default_rng(seed)
    calls = lambda step: step, lambda step: step, jax.jit, jax.checkpoint
    steps = [pick(rng, *calls)(pick(rng, *STEPS.values())(rng)) for _ in range(3)]
    return lambda x, p: functools.reduce(lambda h, step: step(h, p), steps, x)


def inputs():
    weights = [normal(seed, (SIDE,) * 2, F32, 0.5) for seed in range(3)]
    cubes = [normal(seed, (SIDE,) * 3, F32, 0.5) for seed in (3, 4)]
    return normal(5, (SIDE,) * 3, F32), {"w": weights, "cube": cubes, "b": normal(6, (SIDE,), F32, 0.5)}


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients_are_kept(seed):
    assert_same_in_float32(program(seed), *inputs())


def test_the_programs_fuse_and_nearly_fuse_every_pattern():
    reports = [jaxops.explain(fusing(program(seed), policy="c=f32"))(*inputs()) for seed in SEEDS]
    fused = {fusion.op for report in reports for fusion in report.fused}
    missed = {miss.op for report in reports for miss in report.near_misses}
    assert fused - {"batch_norm", "group_norm"} == set(STEPS) == {
        pattern.op for pattern in PATTERNS
    } and missed >= {"linear", "gated_mlp"}


@pytest.mark.long
def test_in_16_bits_fusion_is_no_less_accurate():
    errors = {False: [], True: []}
    for seed in SEEDS[:30]:
        fn = program(seed)
        exact = np.concatenate([f64(leaf).ravel() for leaf in jax.tree.leaves(differentiated(fn)(*inputs()))])
        for fuse, each in errors.items():
            results = rounding(differentiated(fusing(fn, fuse=fuse), jit=lambda step: step))(*inputs())
            got = np.concatenate([f64(leaf).ravel() for leaf in jax.tree.leaves(results)])
            each.append(np.linalg.norm(got - exact) / np.linalg.norm(exact))
    # Roundings fall differently, so either may win on one program.
    unfused, fused = np.array([errors[False], errors[True]])
    has_products = unfused > 1e-5  # A program of norms alone stays in float32.
    assert np.median(unfused) < 0.02 and np.log(fused[has_products] / unfused[has_products]).mean() <= 0
    assert (fused[~has_products] < 1e-5).all()
