"""`dot_product_attention` against float64, and against JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.ops.attention.support import KEY, Case, booleans, dropping, on_matrix_units, packed
from tests.support import assert_normwise, assert_same_tree, normal, rounding, with_gradients

CAUSAL = {"is_causal": True}
AHEAD = np.arange(601) - np.arange(530)[:, None]
# Most have several blocks each way, of which the last is partial.
CASES = {
    "one score": Case(
        1,
        1,
        batch=1,
        heads=(1, 1),
        sizes=(1, 1),
        bias=np.zeros((1, 1, 1, 1), F32),
        options={"mask": np.zeros((), bool)},
    ),
    "bfloat16": Case(530, 530, CAUSAL, heads=(4, 2), sizes=(64, 64), dtype=BF16),
    "float16, fewer queries": Case(77, 1301, {"scale": -0.2}, heads=(3, 3), sizes=(24, 40), dtype=F16),
    "fewer keys": Case(1301, 77, CAUSAL, batch=1),
    "one query": Case(1, 900, {"mask": booleans((2, 1, 1, 900), 0.5)}, heads=(4, 2)),
    "large heads": Case(20, 40, CAUSAL, batch=1, sizes=(600, 300), dtype=BF16),
    "a window, with empty rows": Case(801, 333, {"local_window_size": (100, 7)}),
    "a shared bias, and a cap": Case(530, 601, {"soft_cap": 1.5}, heads=(4, 2), bias=(1, 4, 530, 601)),
    "a bias for each example": Case(530, 601, CAUSAL, heads=(4, 2), bias=(2, 1, 530, 601), dtype=BF16),
    "a bias for each key": Case(530, 601, bias=(1, 2, 1, 601)),
    "a bias that hides": Case(
        530, 601, bias=np.where(np.abs(AHEAD) < 50, 0, -np.inf).astype(F32)[None, None]
    ),
    "a mask": Case(530, 601, {"mask": booleans((2, 2, 530, 601), 0.01) & (AHEAD < 0)}),
    "a mask of queries": Case(530, 601, {"mask": booleans((2, 1, 530, 1), 0.99), **CAUSAL}),
    "lengths": Case(
        530,
        601,
        {"query_seq_lengths": np.array([530, 100, 0]), "key_value_seq_lengths": np.array([0, 300, 5])},
        batch=3,
    ),
    "packed, with dropout": Case(600, 600, {"segment_ids": packed(2, 600, 4), **CAUSAL, **dropping(0.3)}),
    "ids of their own": Case(530, 601, {"segment_ids": (packed(2, 530, 4), packed(2, 601, 3))}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(implementation, name):
    CASES[name].check(implementation)


@pytest.mark.parametrize("name", ["bfloat16", "float16, fewer queries"])
def test_the_accelerators_formulas(name):
    with on_matrix_units():
        CASES[name].assert_right(rounding(CASES[name].step("xla"))(*CASES[name].inputs))


@pytest.mark.parametrize("argument", range(4))
def test_one_gradient_at_a_time(implementation, argument):
    case = Case(40, 300, CAUSAL, bias=(1, 2, 40, 300))
    *operands, dout = case.inputs
    gradient = jax.jit(jax.grad(lambda *xs: (case.function(implementation)(*xs) * dout).sum(), argument))(
        *operands
    )
    exact = list(case.exact.values())[1 + argument]
    assert_normwise(gradient, exact.sum(0, keepdims=True) if argument == 3 else exact)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": 3, "scale": 0.7},
        {"mask": booleans((33, 21), 0.1), "bias": np.linspace(-1, 1, 4, dtype=F32)[:, None, None]},
        {"query_seq_lengths": np.int32([20]), "key_value_seq_lengths": np.int32([7])},
        # Float32 can't hold the logsumexp of such a row, and the scores vanish beside the bias.
        {"bias": np.where(booleans((33, 21), 0.05), 0, -1e30).astype(F32)},
    ],
    ids=lambda options: " ".join(options),
)
def test_it_drops_in_for_jaxs(implementation, options):
    inputs = [x[0] for x in Case(33, 21, heads=(4, 2)).inputs]

    def step(fn, *inputs):
        attend = functools.partial(fn, return_residual=True, **options)
        return attend(*inputs[:3])[1], *with_gradients(lambda *factors: attend(*factors)[0], *inputs)

    ours = functools.partial(jaxops.dot_product_attention, implementation=implementation)
    results, wanted = (
        jax.jit(step, static_argnums=0)(fn, *inputs) for fn in (ours, jax.nn.dot_product_attention)
    )
    for got, exact in zip(results, wanted, strict=True):
        assert jax.typeof(got) == jax.typeof(exact)
        np.testing.assert_allclose(got, exact, rtol=2e-5, atol=1e-5)


def test_a_query_that_sees_nothing_gets_the_mean(implementation):
    case = Case(3, 700, {"mask": np.zeros((), bool)}, heads=(1, 1), dtype=F16)
    out, dquery, dkey, dvalue = jax.jit(case.step(implementation))(*case.inputs)
    assert_normwise(out, f64(case.inputs[2]).mean(1, keepdims=True).repeat(3, 1))
    assert_normwise(dvalue, f64(case.inputs[3]).sum(1, keepdims=True).repeat(700, 1) / 700)
    assert not dquery.any() and not dkey.any()


def test_float16_scores_do_not_overflow(implementation):
    q = jnp.full((1, 300, 2, 64), 40, F16)
    np.testing.assert_array_equal(jaxops.dot_product_attention(q, q, q, implementation=implementation), q)


def test_nan_shows_only_where_it_is_seen(implementation):
    query, key, value, _ = Case(40, 40).inputs
    attend = functools.partial(jaxops.dot_product_attention, is_causal=True, implementation=implementation)
    out = attend(query.at[0, 3, 1, 0].set(np.nan), key.at[1, 30].set(np.nan), value)
    wanted = np.zeros(out.shape, bool)
    wanted[0, 3, 1] = wanted[1, 30:] = True
    np.testing.assert_array_equal(np.isnan(out), wanted)


def test_float32_operands_get_gradients_that_were_never_rounded(implementation):
    case = Case(40, 50, {"policy": "c=bf16"}, dtype=BF16)
    *factors, dout = case.inputs
    nudged = [x.astype(F32) * (1 + 2.0**-10) for x in factors]
    out, *gradients = rounding(case.step(implementation))(*nudged, dout)
    assert_normwise(out, case.exact["out"])
    for got, name in zip(gradients, ("dquery", "dkey", "dvalue"), strict=True):
        assert_normwise(got, case.exact[name], BF16)
        assert out.dtype == BF16 and got.dtype == F32 and (got != got.astype(BF16)).mean() > 0.9


def test_a_traced_scale():
    query, key, value, dout = Case(20, 30).inputs

    def loss(fn, scale):
        return (fn(query, key, value, scale=scale) * dout).sum()

    ours, theirs = (
        jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)(fn, 0.3)
        for fn in (jaxops.dot_product_attention, jax.nn.dot_product_attention)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0, 20, 2, 8), (2, 0, 2, 8)])
def test_no_queries(implementation, shape):
    query, key = jnp.ones(shape), jnp.ones((shape[0], 20, 2, 8))
    attend = functools.partial(jaxops.dot_product_attention, is_causal=True, implementation=implementation)
    out, _, dkey, dvalue = with_gradients(attend, query, key, key, query)
    assert out.shape == shape and dkey.shape == key.shape and not dkey.any() and not dvalue.any()


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "mask": np.ones((4, 0), bool), "bias": np.ones((2, 1, 0), F32)}],
    ids=len,
)
def test_no_keys(options):
    query, key = normal(0, (1, 4, 2, 8), BF16), jnp.ones((1, 0, 2, 8), BF16)
    ours, theirs = (
        with_gradients(functools.partial(attend, **options), query, key, key, query)
        for attend in (jaxops.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_same_tree(ours, theirs)
    _, lse = jaxops.dot_product_attention(query, key, key, return_residual=True, **options, **dropping(0.5))
    assert lse.shape == (1, 4, 2) and jnp.isneginf(lse).all()


def test_dropout_has_the_same_mask_under_checkpoint(implementation):
    case = Case(40, 200, dropping(0.5))
    case.assert_right(
        jax.jit(functools.partial(with_gradients, jax.checkpoint(case.function(implementation))))(
            *case.inputs
        )
    )
    assert not jaxops.dot_product_attention(
        *case.inputs[:3], implementation=implementation, **dropping(1)
    ).any()


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, None, None, 0), (0, 0, 0, None)], ids=str)
def test_vmap_with_a_bias_and_a_mask(implementation, axes):
    shapes = (2, 17, 2, 8), (2, 19, 2, 8), (2, 19, 2, 8), (1, 2, 17, 19)
    inputs = [
        normal(i, (3, *shape) if axis == 0 else shape, F32)
        for i, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]
    options = {"mask": booleans((2, 1, 1, 19), 0.8), "key_value_seq_lengths": np.int32([19, 9])}
    ours, theirs = (
        jax.jit(functools.partial(with_gradients, jax.vmap(functools.partial(fn, **options), axes)))(
            *inputs, normal(5, (3, *shapes[0]), F32)
        )
        for fn in (
            functools.partial(jaxops.dot_product_attention, implementation=implementation),
            jax.nn.dot_product_attention,
        )
    )
    for got, exact in zip(ours, theirs, strict=True):
        assert_normwise(got, f64(exact))


def test_autocast_runs_it_in_the_compute_dtype():
    case = Case(20, 30, dtype=BF16)
    wide = [x.astype(F32) for x in case.inputs[:3]]
    for precision, dtype in ((None, "bfloat16"), ("highest", "float32")):
        fn = jaxops.autocast(
            lambda *xs, p=precision: (
                jaxops.dot_product_attention(*xs, precision=p) + xs[0][0, 0] @ xs[0][0, 0].T[:, :1]
            ),
            "c=bf16",
        )
        assert getattr(jaxops.explain(fn)(*wide).kernels[0], dtype) == 1
    assert_normwise(jaxops.autocast(jaxops.dot_product_attention, "c=bf16")(*wide), case.exact["out"], BF16)


X = np.ones((2, 5, 4, 8), F32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"key": X[..., :7]}, ValueError, "got query (2, 5, 4, 8), key (2, 5, 4, 7) and value"),
        ({"value": X[:, :3]}, ValueError, "and value (2, 3, 4, 8)"),
        ({"key": X[:1], "value": X[:1]}, ValueError, "key (1, 5, 4, 8)"),
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, ValueError, "a multiple of the number of key heads"),
        ({"key": X[:, :, :0], "value": X[:, :, :0]}, ValueError, "at least one head"),
        ({"query": X.astype(int)}, TypeError, "query must be"),
        ({"mask": np.ones((5, 5))}, TypeError, "an additive mask goes in bias; got float32"),
        ({"mask": np.ones((2, 5, 5), bool)}, ValueError, "which is (2, 4, 5, 5); got (2, 5, 5)"),
        ({"bias": np.ones((5, 5), bool)}, TypeError, "got bool"),
        ({"scale": np.nan}, ValueError, "scale must be finite; got nan"),
        ({"scale": "0.5"}, TypeError, "got '0.5'"),
        ({"is_causal": "false"}, TypeError, "got 'false'"),
        ({"query_seq_lengths": np.ones(2)}, TypeError, "query_seq_lengths must be integers; got float32"),
        ({"key_value_seq_lengths": np.ones(3, int)}, ValueError, "must have shape (2,); got (3,)"),
        ({"local_window_size": (1, 2.5)}, TypeError, "got (1, 2.5)"),
        ({"segment_ids": np.ones((2, 4), int)}, ValueError, "must have shape (2, 5); got (2, 4)"),
        ({"query": X[:, :3], "segment_ids": np.ones((2, 3), int)}, ValueError, "for 3 queries and 5 keys"),
        ({"soft_cap": -1}, ValueError, "got -1"),
        ({"dropout_rate": 1.5, "dropout_key": KEY}, ValueError, "from 0 to 1; got 1.5"),
        ({"dropout_rate": 0.5}, ValueError, "needs a dropout_key"),
        ({"dropout_rate": 0.5, "dropout_key": 3}, TypeError, "got 3"),
        ({"implementation": "cudnn"}, ValueError, "it runs on cuda, and this program is for cpu"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error) as raised:
        jaxops.dot_product_attention(**{"query": X, "key": X, "value": X} | arguments)
    assert message in str(raised.value)
