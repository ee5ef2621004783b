"""`fuse=True` on attention. A function's oracle is the same function in plain JAX."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.extend.core import jaxprs_in_params

import jaxops
from jaxops.dispatch.op_call import op_p
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.fusion import attentions
from tests.fusion.attentions import (
    BANDS,
    FUSED,
    NEAR_MISSES,
    REPEATS,
    VECTORS,
    B,
    H,
    N,
    S,
    T,
    attending,
    causal,
    masking,
)
from tests.fusion.support import assert_same_in_float32, differentiated, fusing
from tests.support import assert_normwise, normal, rounding

OP = "dot_product_attention"


def inputs(dtype=F32, queries=T, keys=S):
    shapes = (B, queries, N, H), (B, keys, N, H), (B, keys, N, H), (B, N, queries, keys)
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def calls(fn, *arguments):
    """Each call of the op, with its operands' types."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive is op_p and (call := eqn.params["call"]).op.name == OP:
                yield call.op, dict(zip(call.names, (var.aval for var in eqn.invars), strict=True))
            else:
                yield from (found for inner in jaxprs_in_params(eqn.params) for found in walk(inner))

    return list(walk(jax.make_jaxpr(fn)(*arguments)))


@pytest.mark.parametrize("name", FUSED)
def test_spellings(name):
    assert len(calls(fusing(FUSED[name], policy="c=f32"), *inputs())) == 1
    assert len(calls(fusing(FUSED[name]), *inputs())) == 1
    with jaxops.config(implementation="ffi"):
        assert_same_in_float32(FUSED[name], *inputs())


@pytest.mark.parametrize("name", BANDS)
def test_a_band_is_never_stored(name):
    ((op, operands),) = calls(fusing(BANDS[name][0]), *inputs())
    assert (op.scores.band, set(operands)) == (BANDS[name][1], {"query", "key", "value"})


@pytest.mark.parametrize("name", VECTORS)
def test_padding_and_segments_reach_the_op_as_vectors(name):
    ((_, operands),) = calls(fusing(VECTORS[name]), *inputs())
    assert not [aval for aval in operands.values() if {T, S} <= set(aval.shape)]


@pytest.mark.parametrize("name", REPEATS)
def test_keys_are_not_repeated(name):
    ((_, operands),) = calls(fusing(REPEATS[name][0]), *inputs())
    assert operands["key"].size == operands["value"].size == B * S * H * REPEATS[name][1]


def test_masks_and_biases_are_not_broadcast():
    def fn(q, k, v, b):
        return jax.nn.dot_product_attention(q, k, v, b[:1, :, :1], b[:, :1, :1] > 0, is_causal=True)

    ((op, operands),) = calls(fusing(fn), *inputs())
    assert (op.scores.band, operands["bias"].shape, operands["mask"].shape) == (
        (None, 0),
        (1, N, 1, S),
        (B, 1, 1, S),
    )


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    fn, why = NEAR_MISSES[name]
    report = jaxops.explain(fusing(fn, policy="c=f32"))(*inputs())
    reasons = [miss.why for miss in report.near_misses if miss.op == OP]
    assert OP not in {fusion.op for fusion in report.fused}
    assert len(reasons) == bool(why) and all(why in reason for reason in reasons), reasons


@pytest.mark.parametrize("implementation", ["xla", "ffi"])
@pytest.mark.parametrize(
    "after", [lambda p, b: p, attentions.dropped, lambda p, b: p * 2 * (b > -1)], ids=["", "where", "times"]
)
def test_a_row_of_minus_infinity_is_nan(implementation, after):
    fn = attending(lambda s, b: jnp.where(attentions.padding(b), s, -jnp.inf), after=after)
    with jaxops.config(implementation=implementation):
        got = jax.jit(fusing(fn, policy="c=f32"))(*inputs())
    assert np.isnan(got[:, 2]).all()
    np.testing.assert_allclose(got, jax.jit(fn)(*inputs()), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("implementation", ["xla", "ffi"])
@pytest.mark.parametrize(
    "name",
    [
        *("a weak fill", "padding", "two penalties", "cleared rows", "dropout", "a bias after the mask"),
        *("segments, added", "segments without padding", "real keys, added", "real keys, added, then a band"),
    ],
)
def test_skipped_blocks_keep_the_meaning(implementation, name):
    with jaxops.config(implementation=implementation):
        assert_same_in_float32(FUSED[name], *inputs(queries=300, keys=600))


def test_float16_scores_do_not_overflow():
    q = jnp.full((1, 1024, 4, 64), 40.0)
    out = rounding(fusing(lambda q: jax.nn.dot_product_attention(q, q, q), policy="c=f16"))(q)
    np.testing.assert_array_equal(out, q)


@pytest.mark.long
@pytest.mark.parametrize("name", ["jax.nn", "linen", "keys: repeat", "grouped, with a cap"])
@pytest.mark.parametrize(("policy", "dtype"), [("c=bf16", F32), ("c=f16", F32), ("c=bf16", BF16)], ids=str)
def test_in_16_bits_it_is_no_less_accurate(name, policy, dtype):
    arguments = [(2 * x).astype(dtype) for x in inputs()]
    exact = jax.tree.leaves(differentiated(FUSED[name])(*(x.astype(F32) for x in arguments)))

    def error(fuse):
        results = rounding(differentiated(fusing(FUSED[name], policy=policy, fuse=fuse), lambda f: f))(
            *arguments
        )
        return np.linalg.norm(
            [np.linalg.norm(f64(a) - b) for a, b in zip(jax.tree.leaves(results), exact, strict=True)]
        )

    assert calls(fusing(FUSED[name], policy=policy), *arguments) and error(True) <= error(False)


@pytest.mark.parametrize(
    ("product", "dtype"),
    [
        (jnp.einsum, BF16),
        (functools.partial(jnp.einsum, precision="highest"), F32),
        (lambda axes, q, k: jnp.einsum(axes, q, k.astype(F16).astype(F32) * 1), BF16),
        (lambda axes, q, k: jnp.einsum(axes, q, (2 * k).astype(F16).astype(F32)), F32),
    ],
)
def test_a_request_for_precision_is_kept(product, dtype):
    def fn(q, k, v, b):
        return attentions.mix(jax.nn.softmax(product("bqhd,bkhd->bhqk", q, k)), v)

    ((op, _),) = calls(fusing(fn), *inputs())
    assert op.scores.layer.compute_dtype == dtype


@pytest.mark.parametrize(
    "product",
    [
        lambda q, k: attentions.scores(q.astype(F32) * H**-0.5, k.astype(F32)),
        lambda q, k: attentions.scores(q.astype(F32) / jnp.sqrt(H).astype(F32), k.astype(F32)),
        lambda q, k: H**-0.25 * attentions.scores(q.astype(F32), H**-0.25 * k.astype(F32)),
    ],
)
def test_queries_and_keys_that_are_only_widened_stay_in_16_bits(product):
    def fn(q, k, v, b):
        return attentions.mix(jax.nn.softmax(product(q, k)).astype(v.dtype), v)

    ((op, operands),) = calls(fusing(fn), *inputs(BF16))
    assert {op.scores.layer.compute_dtype, *(aval.dtype for aval in operands.values())} == {BF16}
    assert op.scores.scale == pytest.approx(H**-0.5)
    assert_normwise(
        rounding(fusing(fn))(*inputs(BF16)), f64(fn(*(x.astype(F32) for x in inputs(BF16)))), BF16
    )


def test_what_the_user_keeps_apart_is_left():
    fn = masking(causal)
    assert not calls(fusing(fn, full=[OP]), *inputs())
    assert not calls(fusing(attending(softmax=jaxops.full_precision()(jax.nn.softmax))), *inputs())
    rounded = attending(lambda s, b: s.astype(BF16).astype(F32))
    assert calls(fusing(rounded), *inputs()) and not calls(fusing(rounded, policy="c=f32"), *inputs())


@pytest.mark.parametrize("options", [{"level": "O2"}, {"level": "OD"}, {"promote": False}], ids=str)
def test_other_levels(options):
    fused = fusing(FUSED["tri"], **options)
    assert calls(fused, *inputs())
    assert_normwise(
        jax.jit(fused)(*inputs()), f64(FUSED["tri"](*(x.astype(BF16).astype(F32) for x in inputs()))), BF16
    )


@pytest.mark.long
def test_layers_of_linen_and_equinox():
    x = normal(0, (B, T, 12), F32)
    linen = nn.MultiHeadDotProductAttention(3, dropout_rate=0.2, deterministic=False)
    equinox = eqx.nn.MultiheadAttention(3, 12, vo_size=5, dropout_p=0.2, key=attentions.KEY)
    arrays, static = eqx.partition(equinox, eqx.is_array)

    def by_linen(params, x):
        return linen.apply(params, x, mask=nn.make_causal_mask(x[..., 0]), rngs={"dropout": attentions.KEY})

    def by_equinox(arrays, x):
        layer = eqx.combine(arrays, static)
        return jax.vmap(lambda x: layer(x, x, x, jnp.tri(T, dtype=bool), key=attentions.KEY))(x)

    # A key's bias has no gradient but rounding, so it is left out.
    linen = linen.clone(use_bias=False)
    for fn, params in ((by_linen, linen.init(attentions.KEY, x)), (by_equinox, arrays)):
        ((op, operands),) = calls(fusing(fn), params, x)
        assert (op.scores.band, set(operands)) == ((None, 0), {"query", "key", "value", "keep"})
        assert {operands[name].dtype for name in ("query", "key", "value")} == {BF16}
        assert_same_in_float32(fn, params, x)


def scanned(fn):
    return lambda q, *rest: lax.scan(lambda q, _: (fn(q, *rest), None), q, length=2)[0]


def used_twice(fn):
    """So that the call is too long to be laid open."""
    long = jax.jit(lambda q, *rest: fn(functools.reduce(lambda q, _: jnp.sin(q), range(70), q), *rest))
    return lambda q, *rest: long(long(q, *rest), *rest)


WRAPS = {
    "jit": jax.jit,
    "a long jit": used_twice,
    "checkpoint": jax.checkpoint,
    "scan": scanned,
    "all three": lambda fn: jax.jit(scanned(jax.checkpoint(fn, prevent_cse=False))),
}
STORED = jnp.tri(T, S, dtype=bool)
MADE_OUTSIDE = {
    "tri": lambda b: causal(b),
    "NumPy": lambda b: np.tri(T, S, dtype=bool),
    "an array": lambda b: STORED,
    "padded": lambda b: causal(b) & attentions.real_keys(b),
    "segments": lambda b: causal(b) & jnp.equal(*attentions.ids(b)),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("mask", MADE_OUTSIDE)
@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_is_read_wherever_it_was_made(wrap, mask, is_added):
    def fn(q, k, v, b):
        keep = MADE_OUTSIDE[mask](b)
        layer = attending(lambda s, mask: s + mask if is_added else jnp.where(mask, s, -1e30))
        return WRAPS[wrap](layer)(q, k, v, jnp.where(keep, 0, -1e30) if is_added else keep)

    found = calls(fusing(fn), *inputs())
    assert {op.scores.band for op, _ in found} == {(None, 0)}
    assert not [aval for _, operands in found for aval in operands.values() if {T, S} <= set(aval.shape)]
    assert_same_in_float32(fn, *inputs())


def test_one_jitted_layer_with_two_masks():
    layer = jax.jit(scanned(attending(lambda s, keep: jnp.where(keep, s, -1e9))))

    def fn(q, k, v, b):
        return layer(layer(q, k, v, causal(b)), k, v, causal(b, 1)) + layer(q, k, v, b[0, 0] > 0)

    assert [op.scores.band for op, _ in calls(fusing(fn), *inputs())] == [(None, 0), (None, 1), (None, None)]
    assert_same_in_float32(fn, *inputs())


@pytest.mark.long
@pytest.mark.parametrize("name", ["tri", "padding", "jax.nn"])
@pytest.mark.parametrize("engine", ["explicit", "shard_map"])
def test_on_a_mesh(name, engine):
    fn, specs = FUSED[name], (P("data"),) * 4
    if name != "jax.nn":
        specs = (*[P("data", None, "model")] * 3, P("data"))
    fn = jax.shard_map(fn, in_specs=specs, out_specs=specs[0]) if engine == "shard_map" else fn
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        arguments = list(map(jax.device_put, inputs(), specs))
        assert calls(fusing(fn), *arguments)
        assert_same_in_float32(fn, *arguments)


def test_a_long_band_is_found_without_building_it():
    q = jax.ShapeDtypeStruct((1, 2**19, 2, 8), F32)
    ((op, operands),) = calls(
        fusing(lambda q: masking(lambda s: causal(s) & ~causal(s, -4096))(q, q, q, None)), q
    )
    assert (op.scores.band, len(operands)) == ((-4095, 0), 3)
