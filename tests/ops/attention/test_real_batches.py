"""Padding, packing and biases through cuDNN's stand-in, splash attention and XLA's strips."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from jaxops.base import compat
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.ops.attention.cudnn_stand_in import in_place_of_cudnn
from tests.ops.attention.support import Case, booleans, dropping, on_matrix_units, packed
from tests.support import assert_normwise, normal, rounding, with_gradients

SIZE = 128
CAUSAL, WINDOW = {"is_causal": True}, {"is_causal": True, "local_window_size": 20}
PLACES = np.arange(SIZE)
# Padded on the left, in the middle and on the right, and wholly.
IS_TOKEN = np.stack([PLACES >= 50, (PLACES % 5 > 0) & (PLACES < 100), PLACES < 0])
OF_KEYS, OF_QUERIES = IS_TOKEN[:, None, None], IS_TOKEN[:, None, :, None]
LENGTHS = {"query_seq_lengths": np.array([SIZE, 70, 0]), "key_value_seq_lengths": np.array([0, 31, 999])}
LOWEST = float(np.finfo(np.float32).min)


def case(options, **fields):
    return dataclasses.replace(Case(SIZE, SIZE, options, 3, (4, 2), (16, 16), BF16), **fields)


def hiding(fill, shape=(1, 4, SIZE, SIZE)):
    return jnp.where(OF_KEYS, normal(9, shape, F32), fill)


MASKED = {
    "padded keys": case({"mask": OF_KEYS}),
    "padded keys, causal": case({"mask": OF_KEYS, **CAUSAL}),
    "padded queries": case({"mask": OF_QUERIES, **CAUSAL}),
    "both padded, a window": case({"mask": OF_KEYS & OF_QUERIES, **WINDOW}),
    "lengths": case(LENGTHS),
    "lengths, causal": case(LENGTHS | CAUSAL),
    "lengths, a window": case(LENGTHS | WINDOW),
    "packed": case({"segment_ids": packed(3, SIZE, 4), **CAUSAL}),
    "packed and padded": case({"segment_ids": (packed(3, SIZE, 5), packed(3, SIZE, 3)), "mask": OF_KEYS}),
    "a mask for each head": case({"mask": booleans((4, SIZE, SIZE), 0.02)}),
    "a window on both sides": case({"local_window_size": (9, 30)}),
    "a window past the last key": case(WINDOW, queries=2 * SIZE),
    "a soft cap": case({"soft_cap": 2.0}),
    "a soft cap, padded": case({"soft_cap": 2.0, "mask": OF_KEYS, **WINDOW}),
    "large heads": case({"mask": OF_KEYS, **CAUSAL}, heads=(1, 1), sizes=(128, 128)),
}
ONLY_FOR_CUDNN = {
    "padded, float16": case({"mask": OF_KEYS, **CAUSAL}, dtype=F16),
    "odd lengths": case({"mask": booleans((3, 1, 37, 51), 0.1), **CAUSAL}, queries=37, keys=51),
    "odd lengths, no mask": case({}, queries=37, keys=51),
    "odd lengths, a window": case(WINDOW, queries=51, keys=51),
    "odd lengths, causal, fewer keys": case(CAUSAL, queries=60, keys=51),
    "odd lengths, a soft cap": case({"soft_cap": 2.0}, queries=37, keys=51),
    "odd lengths, lengths": case(LENGTHS, queries=37, keys=51),
    "a bias": case({}, bias=(1, 4, SIZE, SIZE)),
    "a bias that hides keys, causal": case(CAUSAL, bias=jnp.where(OF_KEYS, 0, -1e30)),
    "a 16-bit bias, causal": case(CAUSAL, bias=normal(9, (3, 4, SIZE, SIZE), BF16)),
    "a bias of the keys": case(LENGTHS, bias=(3, 1, 1, SIZE)),
    "a bias far from 0": case(CAUSAL, bias=jnp.asarray(np.float32(1000 + PLACES * 0.1)[None, None, None])),
    "a bias and padding": case({"mask": OF_KEYS, **CAUSAL}, bias=(1, 1, SIZE, SIZE)),
    "a bias that hides keys": case({}, bias=hiding(LOWEST)),
}


def skip_without_score_mod(case):
    if "soft_cap" in case.options and not compat.cudnn_has_score_mod():
        pytest.skip("this JAX has no score_mod")


@pytest.mark.parametrize("name", MASKED | ONLY_FOR_CUDNN)
def test_cudnn(name):
    case = (MASKED | ONLY_FOR_CUDNN)[name]
    skip_without_score_mod(case)
    with in_place_of_cudnn():
        case.assert_right(rounding(case.step("cudnn"))(*case.inputs))


@pytest.mark.accelerator
@pytest.mark.parametrize("name", MASKED)
def test_splash_attention(name):
    with jaxops.config(interpret=jax.default_backend() == "cpu"):
        MASKED[name].check("pallas_tpu")


STRIPS = {
    "causal": case(CAUSAL, queries=600, keys=600, batch=1),
    "a window": case({"local_window_size": (100, 7)}, queries=1100, keys=1100, batch=1, heads=(1, 1)),
    "more keys": case(CAUSAL | dropping(0.2), queries=530, keys=700, batch=1),
    "padded": case({"mask": np.arange(600) >= 300, **CAUSAL}, queries=600, keys=600, bias=(1, 4, 1, 600)),
    "a bias": case(CAUSAL, queries=530, keys=530, batch=1, bias=(1, 1, 530, 530)),
    "lengths": MASKED["lengths, causal"],
}


@pytest.mark.parametrize("name", STRIPS)
def test_strips(name):
    with on_matrix_units():
        STRIPS[name].assert_right(rounding(STRIPS[name].step("xla"))(*STRIPS[name].inputs))


def textbook(weigh):
    def attend(query, key, value):
        key, value = (jnp.repeat(each, 2, 2) for each in (key, value))
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(jnp.einsum("bqhd,bkhd->bhqk", query, key) / 4), value)

    return attend


KEPT = booleans((3, 4, SIZE, SIZE), 0.8)


def is_seen():
    return jnp.asarray(OF_KEYS) & jnp.tri(SIZE, dtype=bool)


def is_prefix():
    return jnp.arange(SIZE) < jnp.array([-3, 40, 999])[:, None, None, None]


SPELLINGS = {
    "replaced": lambda z: jax.nn.softmax(jnp.where(is_seen(), z, -1e30)),
    "added": lambda z: jax.nn.softmax(z + jnp.where(is_seen(), 0, LOWEST)),
    "added to the keys": lambda z: jax.nn.softmax(z + jnp.where(OF_KEYS, 0, LOWEST)),
    "lengths": lambda z: jax.nn.softmax(jnp.where(is_prefix() & OF_QUERIES, z, -1e30)),
    "lengths, added": lambda z: jax.nn.softmax(z + jnp.where(is_prefix(), 0, LOWEST)),
    "zeroed": lambda z: jax.nn.softmax(z, where=is_seen()),
    "padded queries are zeroed": lambda z: jnp.where(OF_QUERIES, jax.nn.softmax(z), 0),
    "a moderate number is added": lambda z: jax.nn.softmax(z + jnp.where(is_seen(), 0, -1e4)),
    "added twice": lambda z: jax.nn.softmax(
        z + jnp.where(np.tri(SIZE), 0, -1e30) + jnp.where(OF_KEYS, 0, -1e30)
    ),
    "added twice, with slopes": lambda z: SPELLINGS["added twice"](
        z + np.float32([1, 2, 3, 4])[:, None, None] * PLACES / 99
    ),
    "dropout": lambda z: jnp.where(KEPT, jax.nn.softmax(jnp.where(is_seen(), z, -1e30)) / 0.8, 0),
    "dropout, zeroed": lambda z: jnp.where(KEPT, jax.nn.softmax(z, where=is_seen()) / 0.8, 0),
    "halved": lambda z: jax.nn.softmax(z) / 2,
}


def assert_as_the_program(name, implementation):
    """No further from the program in float32 than the ops' bound, or than autocast without fusion."""
    attend, inputs = textbook(SPELLINGS[name]), [x.astype(F32) for x in case({}).inputs]
    exact, unfused = (
        rounding(functools.partial(with_gradients, fn))(*inputs)
        for fn in (attend, jaxops.autocast(attend, "c=bf16"))
    )
    with jaxops.config(implementation, interpret=True):
        step = functools.partial(with_gradients, jaxops.autocast(attend, "c=bf16", fuse=True))
        assert {row.implementation for row in jaxops.explain(step)(*inputs).kernels} == {implementation}
        fused = rounding(step)(*inputs)
    for ours, theirs, wanted in zip(fused, unfused, exact, strict=True):
        error, bar = (np.linalg.norm(f64(x) - f64(wanted)) / np.linalg.norm(wanted) for x in (ours, theirs))
        assert error <= max(5e-3, 1.1 * bar)


@pytest.mark.parametrize("name", list(SPELLINGS)[:10])
def test_fusion_into_cudnn(name):
    with in_place_of_cudnn():
        assert_as_the_program(name, "cudnn")


@pytest.mark.accelerator
@pytest.mark.parametrize("name", list(SPELLINGS)[:7])
def test_fusion_into_splash_attention(name):
    assert_as_the_program(name, "pallas_tpu")


@pytest.mark.parametrize("kept_scores", [0, 2**32])
@pytest.mark.parametrize("name", ["added", "dropout", "dropout, zeroed", "halved"])
def test_fusion_into_strips(monkeypatch, name, kept_scores):
    monkeypatch.setattr("jaxops.ops.attention.strips._KEPT_IN_ALL", kept_scores)
    with on_matrix_units(fewest_rows=64):
        assert_as_the_program(name, "xla")


def test_cudnn_is_not_given_a_factor_that_it_would_drop():
    with in_place_of_cudnn(), pytest.raises(ValueError, match=r"no factor on the weights; got 0\.5"):
        assert_as_the_program("halved", "cudnn")


def test_a_row_of_minus_infinity_is_nan_around_cudnn():
    query, key, value, _ = case({}).inputs
    with in_place_of_cudnn():
        out = jaxops.dot_product_attention(query, key, value, hiding(-np.inf), implementation="cudnn")
    assert np.isnan(f64(out[2])).all() and np.isfinite(f64(out[:2])).all()


@pytest.mark.parametrize("junk", [1e4, np.nan])
def test_a_padded_key_changes_nothing_around_cudnn(junk):
    padded = case({"mask": OF_KEYS[:2], **CAUSAL}, batch=2)
    query, key, value, dout = padded.inputs
    with in_place_of_cudnn():
        step = rounding(padded.step("cudnn"))
        spoiled = step(query, jnp.where(IS_TOKEN[:2, :, None, None], key, junk), value, dout)
        jax.tree.map(np.testing.assert_array_equal, spoiled, step(*padded.inputs))


def test_float32_results_and_statistics_from_cudnn():
    padded = case({"mask": OF_KEYS, "policy": "c=bf16", **CAUSAL})
    *wide, dout = (x.astype(F32) for x in padded.inputs)
    with in_place_of_cudnn():
        _, *gradients = rounding(padded.step("cudnn"))(*wide, dout.astype(BF16))
        _, lse = padded.function("cudnn")(*wide, return_residual=True)
    for got, name in zip(gradients, ("dquery", "dkey", "dvalue"), strict=True):
        assert got.dtype == F32
        assert_normwise(got, padded.exact[name], BF16)
    np.testing.assert_allclose(f64(lse), padded.exact["lse"], rtol=2**-7, atol=1e-3)


def test_more_batch_axes_around_cudnn():
    flat = case({"mask": OF_KEYS[0], **CAUSAL}, batch=4, bias=(1, 4, SIZE, SIZE))
    query, key, value, bias, dout = (x.reshape(2, 2, *x.shape[1:]) if len(x) > 1 else x for x in flat.inputs)
    with in_place_of_cudnn():
        results = rounding(flat.step("cudnn"))(query, key, value, bias, dout)
    flat.assert_right([x.reshape(-1, *x.shape[-3:]) for x in results])


@pytest.mark.parametrize(
    "spec", [P("data", None, "model"), P(None, "data", "model"), P(None, None, ("data", "model"))], ids=str
)
@pytest.mark.parametrize("name", ["padded keys, causal", "lengths, a window", "a bias"])
def test_cudnn_on_an_auto_mesh(name, spec):
    whole = (MASKED | ONLY_FOR_CUDNN)[name]
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)

    def step(query, *others):
        return whole.step("cudnn")(jax.lax.with_sharding_constraint(query, spec), *others)

    with in_place_of_cudnn(), jax.set_mesh(mesh):
        whole.assert_right(rounding(step)(*map(np.asarray, whole.inputs)))
