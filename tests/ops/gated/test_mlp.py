"""What is particular to gated_mlp. test_transformations.py crosses it with the transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from jaxops.ops.gated import oracle
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import ACTIVATIONS, BF16, F16, F32
from tests.support import assert_normwise, jitted_with_gradients, normal, with_gradients


def mlp_inputs(rows=(5, 7), k=24, h=40, n=17, dtype=F32, w_dtype=None, out_dtype=None):
    """x, w_gate, w_up, w_down and dout"""
    shapes = [(k, h), (k, h), (h, n)]
    weights = [
        normal(i + 1, shape, w_dtype or dtype, max(shape[0], 1) ** -0.5) for i, shape in enumerate(shapes)
    ]
    return normal(0, (*rows, k), dtype), *weights, normal(4, (*rows, n), out_dtype or dtype)


def kernel_calls(fn, *arguments):
    return {row.op: row.calls for row in jaxops.explain(fn)(*arguments).kernels}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    inputs = mlp_inputs()
    results = jitted_with_gradients(jaxops.gated_mlp, activation=activation, implementation="ffi")(*inputs)
    for got, exact in zip(results, oracle.gated_mlp(*inputs, activation), strict=True):
        assert_normwise(got, exact)


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_only_the_hidden_arrays_are_rounded(half, implementation):
    inputs = mlp_inputs(out_dtype=half)
    step = jitted_with_gradients(jaxops.gated_mlp, policy=f"c={half}", implementation=implementation)
    (out, *gradients), (exact_out, *exact) = step(*inputs), oracle.gated_mlp(*inputs, "silu", half)
    assert out.dtype == half and np.mean(f64(out) == rounded(exact_out, half)) > 0.97
    for got, wanted in zip(gradients, exact, strict=True):
        # The median ignores the few hidden values that float32 rounds the other way.
        assert got.dtype == F32 and np.median(np.abs(f64(got) / wanted - 1)) < 1e-6
        assert_normwise(got, wanted, half)


def test_the_two_terms_of_dx_are_added_before_rounding(implementation):
    # Both projections are 1, so dx is 257 from the gate plus -256 from the other.
    x = jnp.array([[1, 0]], BF16)
    w_gate, w_up = jnp.array([[1, 1], [256, 1]], BF16), jnp.array([[1, 1], [-256, 0]], BF16)
    step = jitted_with_gradients(jaxops.gated_mlp, activation="relu", implementation=implementation)
    dx = step(x, w_gate, w_up, jnp.ones((2, 1), BF16), jnp.ones((1, 1), BF16))[1]
    assert dx.dtype == BF16 and f64(dx).tolist() == [[4, 1]]


@pytest.mark.parametrize("shape", [((), 3, 5, 2), ((0,), 3, 5, 2), ((2,), 0, 5, 2), ((2,), 3, 0, 2)], ids=str)
def test_vectors_and_empty_axes(shape):
    inputs = mlp_inputs(*shape)
    results = jitted_with_gradients(jaxops.gated_mlp, implementation="ffi")(*inputs)
    for got, exact in zip(results, oracle.gated_mlp(*inputs, "silu"), strict=True):
        assert_normwise(got, exact)


def test_transposed_weights():
    x, *weights, dout = inputs = mlp_inputs()
    step = jitted_with_gradients(jaxops.gated_mlp, transpose_w=True, implementation="ffi")
    out, dx, *gradients = step(x, *(w.T for w in weights), dout)
    for got, exact in zip(
        [out, dx, *(g.T for g in gradients)], oracle.gated_mlp(*inputs, "silu"), strict=True
    ):
        assert_normwise(got, exact)


@pytest.mark.parametrize("index", range(4), ids=["x", "w_gate", "w_up", "w_down"])
def test_one_gradient_costs_only_its_own_products(index):
    *operands, dout = inputs = mlp_inputs()

    def gradient(operand):
        def fn(operand):
            return jaxops.gated_mlp(*operands[:index], operand, *operands[index + 1 :], implementation="ffi")

        return with_gradients(fn, operand, dout)[1]

    assert kernel_calls(gradient, operands[index])["linear_backward"] == [3, 2, 2, 1][index]
    assert_normwise(jax.jit(gradient)(operands[index]), oracle.gated_mlp(*inputs, "silu")[index + 1])


def test_it_saves_x_and_the_two_projections_in_the_compute_dtype():
    def saved(*operands):
        return jax.tree.leaves(jax.vjp(functools.partial(jaxops.gated_mlp, policy="c=bf16"), *operands)[1])

    activations = [a for a in jax.eval_shape(saved, *mlp_inputs()[:4]) if a.ndim == 3]
    assert sorted((a.shape[-1], a.dtype) for a in activations) == [(24, BF16), (40, BF16), (40, BF16)]


def test_xla_keeps_two_hidden_arrays_for_each_layer():
    rows, width, hidden = 256, 32, 1024

    def loss(layers, x):
        for weights in layers:
            x = jaxops.gated_mlp(x, *weights, implementation="ffi")
        return jnp.square(x).sum()

    def temporary_bytes(depth):
        x, *weights, _ = mlp_inputs((rows,), width, hidden, width)
        compiled = jax.jit(jax.grad(loss)).lower([weights] * depth, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert (temporary_bytes(5) - temporary_bytes(2)) / (3 * rows * hidden * 4) < 2.25


def test_our_checkpoint_policy_saves_the_projections():
    def products(policy):
        step = functools.partial(with_gradients, jax.checkpoint(jaxops.gated_mlp, policy=policy))
        return kernel_calls(step, *mlp_inputs())["linear_forward"]

    assert (products(None), products(jaxops.checkpoint_policies.linear_saveable)) == (5, 3)


@pytest.mark.parametrize(("full", "dtype"), [((), "bfloat16"), (["linear"], "float32")])
def test_it_follows_autocast(full, dtype):
    step = functools.partial(with_gradients, jaxops.autocast(jaxops.gated_mlp, "c=bf16", full=full))
    assert {getattr(row, dtype) == row.calls for row in jaxops.explain(step)(*mlp_inputs()).kernels} == {True}


@pytest.mark.long
@pytest.mark.parametrize(
    "specs",
    [
        (P("data", None, "model"), P("model"), P()),
        (P("data"), P(), P(None, "model")),
        (P(None, None, "data"), P("data", "model"), P("model", "data")),
    ],
    ids=["K", "N", "K and H"],
)
def test_sharded_features_are_summed_before_rounding_and_never_gathered(specs):
    *operands, dout = mlp_inputs((4, 3), 24, 40, 16, BF16)

    def step(*operands):
        out, pullback = jax.vjp(functools.partial(jaxops.gated_mlp, implementation="ffi"), *operands)
        return out, *pullback(jnp.zeros_like(out) + np.asarray(dout))

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        sharded = jax.device_put(operands, [specs[0], specs[1], specs[1], specs[2]])
        compiled = jax.jit(step).lower(*sharded).compile()
        results = compiled(*sharded)
    assert not re.search(r"\[\d+,\d+,\d+\]\S* all-gather", compiled.as_text())
    for got, exact in zip(results, oracle.gated_mlp(*operands, dout, "silu", BF16), strict=True):
        assert np.mean(f64(got) == rounded(exact, BF16)) > 0.97


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 4), F32)}, ValueError, r"got x \(2, 4\), w_gate \(3, 5\)"),
        ({"x": 1.0}, ValueError, r"got x \(\)"),
        ({"w_up": np.ones((3, 6), F32)}, ValueError, r"w_up \(3, 6\)"),
        ({"w_down": np.ones(5, F32)}, ValueError, r"w_down \(5,\)"),
        ({"transpose_w": True}, ValueError, r"\[H, K\]"),
        ({"w_gate": np.ones((3, 5), np.int32)}, TypeError, "w_gate must be .* got int32"),
        ({"activation": None}, ValueError, "activation must be one of .* got None"),
        ({"precision": "best"}, ValueError, "got 'best'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(zip(("x", "w_gate", "w_up", "w_down"), mlp_inputs((2,), 3, 5, 2), strict=False))
    with pytest.raises(error, match=message):
        jaxops.gated_mlp(**arguments | changes)
