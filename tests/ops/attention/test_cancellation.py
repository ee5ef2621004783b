"""Inputs on which the usual backward of attention cancels. The gradients must meet their bounds even so."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.constants import BF16, F16, F32
from tests.ops.attention.cudnn_stand_in import in_place_of_cudnn
from tests.ops.attention.support import Case, booleans, dropping, on_matrix_units, packed
from tests.support import rounding

CAUSAL, SIZES = {"is_causal": True}, (16, 16)


def sink(lead, at=0, value=0.25):
    """The keys `at` these places score about `lead` more than the others."""

    def change(query, key, values):
        query[..., 0], key[..., 0] = 4, 0
        key[:, at, :, 0] = lead
        values[:, at] *= value

    return change


def offset(index, size):
    def change(*factors):
        factors[0][...] /= 2
        factors[index][...] += size * np.random.default_rng(7).normal(size=factors[index].shape[-2:])

    return change


def all_of(*changes):
    return lambda *factors: [change(*factors) for change in changes]


def junk_from(first):
    def change(query, key, value):
        key[:, first:], value[:, first:] = 300, 100 * value[:, first:]

    return change


def junk_before(end):
    def change(query, key, value):
        key[:, :end] = 300

    return change


def sharp(query, key, value):
    query *= 30


def large_scores(query, key, value):
    """Near 2**18, and exact in float32."""
    query[...], key[...] = np.round(2 * query), np.round(2 * key)
    query[..., 0], key[..., 0] = 2**20, 1


def faint_tail(query, key, value):
    query /= 10
    value += 1
    sink(17, [0, 1], 1)(query, key, value)


def case(change, options=None, dtype=BF16, queries=530, keys=601, **fields):
    return Case(queries, keys, options or {}, batch=1, sizes=SIZES, dtype=dtype, change=change, **fields)


LENGTH = {"key_value_seq_lengths": np.array([400])}
CASES = {
    "a sink": case(sink(14), CAUSAL),
    "a sink, float16": case(sink(12), dtype=F16),
    "a sink, float32": case(sink(16), dtype=F32),
    "a sink that has all but 1e-10": case(sink(30, 300, 0)),
    "a sink with a large value": case(sink(14, 600, 8)),
    "a sink, few scores": case(sink(14, 3), queries=20, keys=40),
    "a sink, few scores, float32": case(sink(16, 3), dtype=F32, queries=20, keys=40),
    "a sink, a bias and a cap": case(sink(16, 70), {"soft_cap": 30}, bias=(1, 2, 530, 601)),
    "a sink, dropout": case(sink(14), dropping(0.2)),
    "a sink, masked at times": case(sink(14), {"mask": booleans((530, 601), 0.999)}),
    "sharp": case(sharp),
    "keys share an offset": case(offset(1, 30), CAUSAL),
    "keys share an offset, float16": case(offset(1, 30), dtype=F16),
    "keys share an offset, few scores": case(offset(1, 30), queries=60, keys=90),
    "keys share an offset, a cap": case(offset(1, 30), {"soft_cap": 2000}),
    "keys share an offset, packed": case(offset(1, 30), {"segment_ids": packed(1, 601, 4)}, queries=601),
    "values share an offset": case(offset(2, 50), CAUSAL),
    "values share an offset, float16": case(offset(2, 10), dtype=F16),
    "both share offsets, junk": case(all_of(offset(1, 30), offset(2, 30), junk_from(400)), LENGTH),
    "sharp, junk": case(all_of(sharp, junk_from(400)), LENGTH),
    "large scores": case(large_scores, dtype=F32),
    "small weights after large ones": case(faint_tail, dtype=F32, queries=4, keys=65536),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bounds_hold(implementation, name):
    CASES[name].check(implementation)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.dtype != F32])
def test_the_bounds_hold_with_matrix_units(name):
    with on_matrix_units():
        CASES[name].assert_right(rounding(CASES[name].step("xla"))(*CASES[name].inputs))


@pytest.mark.parametrize("junk", [1e4, np.nan])
def test_a_masked_key_changes_no_gradient(implementation, junk):
    clean = case(
        all_of(offset(1, 30), sink(9, 1100)), {"mask": np.arange(2048) >= 1024}, queries=256, keys=2048
    )
    query, key, value, dout = clean.inputs
    step = jax.jit(clean.step(implementation))
    spoiled = step(query, key.at[:, :512].set(junk), value.at[:, :512].set(junk), dout)
    for got, wanted in zip(spoiled, step(*clean.inputs), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_an_infinite_score_is_not_hidden(implementation):
    query, key, value, _ = Case(20, 30).inputs
    bias = jnp.zeros((20, 30)).at[3, 7].set(np.inf)
    out = jaxops.dot_product_attention(query, key, value, bias, implementation=implementation)
    assert (np.isnan(out).all((0, 2, 3)) == (np.arange(20) == 3)).all()


def square(change, options=None, **fields):
    return dataclasses.replace(case(change, options, queries=256, keys=256), heads=(4, 2), **fields)


AROUND_A_LIBRARY = {
    "a sink": square(sink(11), CAUSAL),
    "a sink with a large value": square(sink(11, value=2)),
    "keys share an offset": square(offset(1, 30), CAUSAL),
    "keys share an offset, a window": square(offset(1, 30), CAUSAL | {"local_window_size": 40}),
    "values share an offset": square(offset(2, 30)),
    "large scores": square(large_scores),
    "a sink after padding": square(
        all_of(sink(11, 70), junk_before(70)), CAUSAL | {"mask": np.arange(256) >= 70}
    ),
    "keys share an offset, junk": square(
        all_of(offset(1, 30), junk_from(200)), {"mask": np.arange(256) < 200}
    ),
}


@pytest.fixture
def flash_for_cudnn():
    with in_place_of_cudnn():
        yield


@pytest.mark.usefixtures("flash_for_cudnn")
@pytest.mark.parametrize("name", AROUND_A_LIBRARY)
def test_the_bounds_hold_around_cudnn(name):
    case = AROUND_A_LIBRARY[name]
    case.assert_right(rounding(case.step("cudnn"))(*case.inputs))


@pytest.mark.usefixtures("flash_for_cudnn")
def test_around_cudnn_no_output_depends_on_a_later_key():
    case = square(all_of(offset(1, 30), offset(2, 30), sink(5)), CAUSAL)
    query, key, value, _ = case.inputs
    attend = jax.jit(case.function("cudnn"))
    changed = attend(query, key.at[:, 200:].multiply(-3), value.at[:, 200:].set(1e4))
    np.testing.assert_array_equal(changed[:, :200], attend(query, key, value)[:, :200])


@pytest.mark.accelerator
@pytest.mark.parametrize("name", AROUND_A_LIBRARY)
def test_the_bounds_hold_around_splash_attention(name):
    with jaxops.config(interpret=jax.default_backend() == "cpu"):
        AROUND_A_LIBRARY[name].check("pallas_tpu")
