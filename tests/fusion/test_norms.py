"""`fuse=True` finds norms as people spell them, and leaves alone what only looks like one."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.fusion.support import assert_same_in_float32, differentiated, fused, fusing, inputs_of, listed
from tests.support import assert_normwise, example, normal, rounding, saved_for_backward

EPS = 1e-2
RMS, LAYER, BIASED = ["rms_norm"], ["layer_norm"], ["layer_norm bias"]


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def rstd(x):
    return lax.rsqrt(mean(x * x) + EPS)


def centred(x):
    return x - mean(x)


def variance(x, **options):
    return x.var(-1, keepdims=True, **options)


def linen(layer, x, scale, bias=None):
    return layer.apply({"params": {"scale": scale} | ({} if bias is None else {"bias": bias})}, x)


def equinox(layer, weight):
    return eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer(weight.shape), (weight, weight[::-1]))


SPELLINGS = {
    "bare": (lambda x: x * rstd(x), RMS),
    "one row": (lambda v: v / jnp.sqrt(jnp.mean(v**2) + EPS), RMS),
    "no epsilon": (lambda x, v: v * x / mean(jnp.square(x)) ** 0.5, RMS),
    "sum over n": (lambda x, v: x * (v * (1 / jnp.sqrt(EPS + (x**2.0).sum(-1)[..., None] / 4))), RMS),
    "a power, an offset": (
        lambda x, v: x * ((x * x).sum(2, keepdims=True) * 0.25 + EPS) ** -0.5 * (1 + v),
        RMS,
    ),
    "of a product": (lambda x, y: (z := x * y) * rstd(z), RMS),
    "a residual": (lambda x, y, v: ((z := x + y) * rstd(z) * v, z), RMS),
    "twice": (lambda x, v: (z := x * rstd(x) * v) * rstd(z), RMS * 2),
    "jitted": (lambda x, v: jax.jit(lambda x: x * rstd(x))(x) * v, RMS),
    "then scaled by rows": (lambda x, m: x * rstd(x) * m, RMS),
    "then gated": (lambda x, y: x * rstd(x) * y, RMS),
    "then transposed": (lambda x, m: (x * rstd(x)).transpose(0, 2, 1) * m[:, 0], RMS),
    "after a broadcast sum": (lambda x, m: (z := x + m) * rstd(z), RMS),
    "two on one sum": (lambda x, y, v: ((z := x + y) * rstd(z) * v, z * rstd(z)), RMS * 2),
    "var": (lambda x, v: v * (x - mean(x)) / jnp.sqrt(variance(x) + EPS) + v[::-1], BIASED),
    "squares": (lambda x: (c := centred(x)) * rstd(c), LAYER),
    "centred thrice": (lambda x: centred(x) * lax.rsqrt(mean(centred(x) * centred(x)) + EPS), LAYER),
    "fast variance": (lambda x, v: centred(x) / jnp.sqrt(mean(x**2) - mean(x) ** 2 + EPS) + v, BIASED),
    "standardize": (lambda x: jax.nn.standardize(x), LAYER),
    "two axes": (lambda x, m: jax.nn.standardize(x, (1, 2)) * m, LAYER),
    "the mean in the bias": (
        lambda x, v: x * (r := lax.rsqrt(variance(x) + EPS) * v) + (v[::-1] - mean(x) * r),
        BIASED,
    ),
    "each term scaled": (lambda x: x * (r := (variance(x) + EPS) ** -0.5) - r * mean(x), LAYER),
    "the scale first": (lambda x, v: (v * x - v * mean(x)) / jnp.sqrt(variance(x) + EPS), LAYER),
    "broadcast early": (
        lambda x: (
            (c := x - jnp.broadcast_to(mean(x), x.shape))
            * lax.rsqrt(jnp.broadcast_to(mean(c * c), x.shape) + EPS)
        ),
        LAYER,
    ),
    "a scale by einsum": (lambda x, v: jnp.einsum("...k,k->...k", x * rstd(x), v), RMS),
    "squares by einsum": (
        lambda x: x * lax.rsqrt(jnp.einsum("...k,...k->...", x, x)[..., None] / 4 + EPS),
        RMS,
    ),
    "the root of a reciprocal": (lambda x: x * jnp.sqrt(1 / (mean(x * x) + EPS)), RMS),
    "squared magnitudes": (lambda x: x * lax.rsqrt(mean(jnp.abs(x) ** 2) + EPS), RMS),
    "epsilon inside the mean": (lambda x: x * lax.rsqrt(mean(x * x + EPS)), RMS),
    "divided by the scale": (lambda x, v: x * rstd(x) / (2 + v * v), RMS),
    "a sum": (lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPS), RMS),
    "a length": (lambda x: 2 * x / jnp.linalg.norm(x, axis=-1, keepdims=True), RMS),
    "unbiased": (lambda x: centred(x) * lax.rsqrt(variance(x, ddof=1) + EPS), LAYER),
    "a learned epsilon": (lambda x, e: x * lax.rsqrt(mean(x * x) + e[0] ** 2), RMS),
    "an epsilon of one element": (lambda x, e: centred(x) / jnp.sqrt(variance(x) + jnp.exp(e[:1])), LAYER),
    "an epsilon that fills an array": (lambda x: x * lax.rsqrt(mean(x * x) + np.full((3, 1), EPS, F32)), RMS),
    "a negative epsilon": (lambda x: x * lax.rsqrt(mean(x * x) + -1e-4), RMS),
    "a scale for each row": (lambda x, y: x * (rstd(x) * y[..., :1]), RMS),
    "Linen RMSNorm": (lambda x, v: linen(nn.RMSNorm(), x, v), RMS),
    "Linen LayerNorm": (lambda x, v: linen(nn.LayerNorm(), x, v, v[::-1]), BIASED),
    "Linen, slow": (lambda x, v: linen(nn.LayerNorm(use_fast_variance=False, use_bias=False), x, v), LAYER),
    "Equinox RMSNorm": (lambda x, v: jax.vmap(jax.vmap(equinox(eqx.nn.RMSNorm, v)))(x), ["rms_norm bias"]),
    "Equinox, two axes": (lambda x, m: jax.vmap(equinox(eqx.nn.LayerNorm, m))(x), BIASED),
    "Equinox, after a product": (
        lambda x, wt, b: jax.vmap(jax.vmap(lambda row: equinox(eqx.nn.LayerNorm, b)(wt @ row)))(x),
        [*BIASED, "linear"],
    ),
    "an ensemble of scales": (lambda m, square: jax.vmap(lambda v: m * rstd(m) * v)(square), RMS),
}


@pytest.mark.filterwarnings("ignore:autocast runs none")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    fn, expected = SPELLINGS[name]
    report = jaxops.explain(fusing(fn))(*inputs_of(fn))
    assert fused(fn) == expected and not report.near_misses
    assert not {"rsqrt", "sqrt", "reduce_sum", "dot_general"} & {row.op for row in report.rows}
    assert_same_in_float32(fn)


@pytest.mark.parametrize("name", ["var", "standardize", "Linen RMSNorm", "Equinox, two axes", "a residual"])
def test_spellings_in_16_bits(name):
    fn, expected = SPELLINGS[name]
    assert fused(fn, BF16) == expected


def protected(x):
    with jaxops.full_precision():
        return x * rstd(x)


NEAR_MISSES = {
    "the first axis": (
        lambda square: square * lax.rsqrt((square**2).mean(0, keepdims=True) + EPS),
        "axes [0] of [4, 4], not the last",
    ),
    "no keepdims": (lambda square: square * lax.rsqrt((square**2).mean(0) + EPS), "not the last"),
    "another axis's sum": (
        lambda square: square * lax.rsqrt((square**2).mean(-1) + EPS),
        "not that of the array",
    ),
    "two kinds of axes": (
        lambda square: (square - mean(square, 0)) * lax.rsqrt(variance(square) + EPS),
        "not over the axes",
    ),
    "another array": (lambda x, y: y * rstd(x), "not that of the array"),
    "two arrays": (lambda x, y: x * lax.rsqrt(mean(x * (x + y * 0.01)) + EPS), "add changes"),
    "fourth powers": (lambda x: x * lax.rsqrt(mean(x**4) + EPS), "not of squares"),
    "uncentred squares": (lambda x: centred(x) * rstd(x), "not that of the array"),
    "epsilon outside": (lambda x: centred(x) / (x.std(-1, keepdims=True) + EPS), "after the square root"),
    "an epsilon for each row": (
        lambda x, y: x * lax.rsqrt(mean(x * x) + y[..., :1] ** 2),
        "add changes",
    ),
    "a floor": (lambda x: x * lax.rsqrt(jnp.maximum(mean(x * x), 0.4)), "max changes"),
    "no gradient": (lambda x: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + EPS), "stop_gradient changes"),
    "the root is returned": (lambda x: (x * (r := rstd(x)), r), "rsqrt is also returned"),
    "a rounding": (lambda x: x * rstd(x).astype(F16).astype(F32), "rounds to float16"),
    "full precision": (protected, "is inside"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    fn, why = NEAR_MISSES[name]
    report = jaxops.explain(fusing(fn))(*inputs_of(fn))
    assert not report.fused and [miss.why for miss in report.near_misses if why in miss.why], (
        report.near_misses
    )
    assert all("test_norms.py" in miss.source for miss in report.near_misses)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x / (jnp.sqrt(0.9 * y * y + 0.1 * x * x) + EPS),
        lambda x: x * jnp.sqrt(mean(x * x) + EPS),
        lambda x: rstd(x) / x,
        lambda x: x / rstd(x),
    ],
    ids=["Adam", "times the root", "over x", "over the reciprocal"],
)
def test_other_roots_are_no_norms(fn):
    report = jaxops.explain(fusing(fn))(*inputs_of(fn))
    assert not report.fused and not report.near_misses


def test_a_norm_listed_in_full_is_left_alone():
    assert fused(SPELLINGS["bare"][0], full=["rms_norm"]) == []


def llama_norm(x, scale):
    return example("llama").rms_norm(example("llama").Config(), scale, x)


def test_a_cast_back_before_the_scale_is_kept_by_a_float32_policy():
    x, scale = normal(0, (8, 16), BF16), normal(1, (16,), F32)
    kept, skipped = (rounding(fusing(llama_norm, policy=policy))(x, scale) for policy in ("c=f32", "c=bf16"))
    assert listed(fusing(llama_norm, policy="c=f32"), x, scale) == RMS
    assert_normwise(kept, f64(rounding(llama_norm)(x, scale)))
    assert_normwise(skipped, f64(llama_norm(x.astype(F32), scale)))


def test_an_offset_is_added_in_float32_as_it_is_without_fusion():
    def gemma(x, scale):
        return (x * rstd(x.astype(F32))) * (1 + scale)

    x, scale = normal(0, (8, 16), BF16), normal(1, (16,), BF16, 0.01)
    assert_normwise(rounding(fusing(gemma))(x, scale), f64(gemma(x.astype(F32), scale.astype(F32))))
    assert_normwise(rounding(fusing(gemma, policy="c=f32"))(x, scale), f64(rounding(gemma)(x, scale)))


def test_a_residual_sum_is_saved_in_place_of_its_terms():
    fn = SPELLINGS["a residual"][0]
    saved = saved_for_backward(fusing(fn), *inputs_of(fn))
    assert sorted(each.shape for each in saved) == [(2, 3), (2, 3, 4), (4,)]
    assert "add" not in {row.op for row in jaxops.explain(fusing(fn))(*inputs_of(fn)).rows}


@pytest.mark.parametrize("options", [{}, {"level": "O2"}, {"level": "OD"}, {"promote": False}], ids=str)
def test_fusion_is_no_less_accurate(options):
    def block(x, w, scale):
        h = x + x @ w
        h = jax.nn.standardize(h) * scale
        return h @ w + h @ w.T + h @ w[::-1]

    inputs = normal(0, (64, 32), F32), normal(1, (32, 32), F32, 0.2), normal(2, (32,), F32)
    cotangent = normal(3, (64, 32), F32)

    def results(fn):
        return map(f64, rounding(lambda *inputs: (fn(*inputs), *jax.vjp(fn, *inputs)[1](cotangent)))(*inputs))

    assert "layer_norm" in listed(fusing(block, **options), *inputs)
    apart = fusing(block, full=["layer_norm"], **options)
    for exact, ours, theirs in zip(*map(results, (block, fusing(block, **options), apart)), strict=True):
        assert np.linalg.norm(ours - exact) <= 1.01 * np.linalg.norm(theirs - exact)


def test_the_result_is_float32_unless_only_products_read_it():
    def dtypes(fn):
        rows = jaxops.explain(fusing(fn))(*inputs_of(fn)).rows
        return [(row.bfloat16, row.float32) for row in rows if "rms_norm" in row.op]

    assert dtypes(lambda x, w: (x * rstd(x)) @ w) == [(1, 0)]
    assert dtypes(lambda x, w: ((h := x * rstd(x)) @ w, h)) == [(0, 1)]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_norm_of_llama_is_fused_and_no_layer_saves_more(dtype):
    llama = example("llama")
    config = llama.Config(50, 32, 48, 2, 4, 2, 8)
    params = jax.eval_shape(
        lambda: jax.tree.map(lambda p: p.astype(dtype), llama.init(config, jax.random.key(0)))
    )

    def loss(params):
        return llama.loss(config, params, jnp.zeros((2, 9), int))

    def saved(fn):
        return sum(each.size * each.dtype.itemsize for each in saved_for_backward(fn, params))

    report = jaxops.explain(fusing(loss))(params)
    assert [(each.op, each.calls) for each in report.fused if "norm" in each.op] == [("rms_norm", 5)]
    assert not [miss for miss in report.near_misses if "norm" in miss.op]
    embedded = 2 * 8 * 32 * dtype.itemsize  # The first norm's input, which a chain would look up again.
    assert saved(fusing(loss)) <= saved(fusing(loss, full=["rms_norm"])) + embedded


@pytest.mark.parametrize(("spec", "expected"), [(P("data"), BIASED), (P(None, None, "data"), [])], ids=str)
def test_on_a_mesh_only_whole_rows_are_fused(spec, expected):
    fn = SPELLINGS["var"][0]
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x, v = inputs_of(fn)
        x = jax.device_put(x, spec)
        assert listed(fusing(fn), x, v) == expected
        assert_same_in_float32(fn, x, v)


def test_in_shard_map():
    fn = jax.shard_map(SPELLINGS["var"][0], in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x, v = inputs_of(SPELLINGS["var"][0])
        x = jax.device_put(x, P("data"))
        assert listed(fusing(fn), x, v) == BIASED
        assert_same_in_float32(fn, x, v, transform=differentiated)
