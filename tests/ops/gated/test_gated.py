"""`gated`, `swiglu`, `geglu` and `glu`."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.ops.activations.oracle import root_slack
from jaxops.ops.gated import oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import ACTIVATIONS, BF16, DTYPES, F16, F32, HALVES
from tests.support import (
    all_values,
    assert_rounded_once,
    assert_summed_once,
    compiled_text,
    custom_calls,
    flushed,
    jitted_with_gradients,
    normal,
    with_gradients,
)


def run(op, *inputs, **options):
    return jitted_with_gradients(op, **options)(*inputs)


def check_gated(results, gate, up, dout, activation):
    slacks = 0, root_slack(activation, gate) * np.abs(f64(up) * f64(dout)), 0
    for got, exact, slack in zip(
        results, oracle.gated(flushed(gate), up, dout, activation), slacks, strict=True
    ):
        assert_rounded_once(got, exact, slack)


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_half_value(implementation, activation, dtype):
    gate = all_values(dtype)
    ones = jnp.ones(gate.shape, dtype)
    # Factors below 1 would hide a flush, and those above would magnify one, so the gate stays in range.
    tame = np.where(np.abs(f64(gate)) < 8, gate, ones)
    for inputs in [(gate, ones, ones), (tame, normal(0, gate.shape, dtype), normal(1, gate.shape, dtype))]:
        check_gated(
            run(jaxops.gated, *inputs, activation=activation, implementation=implementation),
            *inputs,
            activation,
        )

    out, dx = run(
        jaxops.glu,
        jnp.stack([ones, gate]),
        ones[None],
        axis=0,
        activation=activation,
        implementation=implementation,
    )
    check_gated((out[0], dx[1], dx[0]), gate, ones, ones, activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float32(implementation, activation):
    gate = np.concatenate([np.linspace(-60, 90, 9001), np.linspace(-9, 2, 30000)]).astype(F32)
    inputs = gate, normal(0, gate.shape, F32), normal(1, gate.shape, F32)
    check_gated(
        run(jaxops.gated, *inputs, activation=activation, implementation=implementation), *inputs, activation
    )


@pytest.mark.parametrize(
    ("activation", "dtype", "gate", "value", "slope"),
    [
        ("silu", F32, [-np.inf, np.inf], [0, np.inf], [0, 1]),
        ("gelu", BF16, [-np.inf, np.inf], [0, np.inf], [0, 1]),
        ("gelu_tanh", F16, [300, -300], [300, 0], [1, 0]),
        ("gelu", F32, [-6], [-5.92e-9], [-3.547e-8]),
        ("gelu_tanh", F32, [-6], [-8.44e-11], [-7.71e-10]),
        ("sigmoid", BF16, [8], [1], [3.35e-4]),
    ],
)
def test_values_that_others_get_wrong(implementation, activation, dtype, gate, value, slope):
    ones = jnp.ones(len(gate), dtype)
    out, dgate, _ = run(
        jaxops.gated, jnp.array(gate, dtype), ones, ones, activation=activation, implementation=implementation
    )
    np.testing.assert_allclose(f64([out, dgate]), [value, slope], rtol=4e-3 if dtype == BF16 else 1e-3)


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, repeat=2)), ids=str)
def test_mixed_dtypes(implementation, dtypes):
    gate, up = normal(0, (3, 701), dtypes[0]), normal(1, (3, 701), dtypes[1])
    dout = normal(2, (3, 701), (gate * up).dtype)
    results = run(jaxops.geglu, gate, up, dout, implementation=implementation)
    assert [result.dtype for result in results] == [dout.dtype, *dtypes]
    check_gated(results, gate, up, dout, "gelu")


def test_a_broadcast_gradient_is_summed_in_float32(implementation):
    gate, up, dout = normal(0, (500, 1), BF16), normal(1, (300,), BF16), normal(2, (500, 300), BF16)
    results = run(jaxops.swiglu, gate, up, dout, implementation=implementation)
    for got, terms in zip(results, oracle.gated(gate, up, dout, "silu"), strict=True):
        assert got.dtype == BF16
        assert_summed_once(got, terms)
    assert jaxops.swiglu(gate, 2).dtype == BF16


@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 17, 50]), min_size=1, max_size=3),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(ACTIVATIONS),
    data=st.data(),
)
def test_glu_along_any_axis(implementation, shape, dtype, activation, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    up, gate, dout = (normal(seed, shape, dtype) for seed in range(3))
    x = np.concatenate([up, gate], axis)
    out, dx = run(jaxops.glu, x, dout, axis=axis, activation=activation, implementation=implementation)
    assert out.dtype == dx.dtype == dtype
    check_gated((out, *np.split(np.asarray(dx), 2, axis)[::-1]), gate, up, dout, activation)


def test_glu_is_that_of_jax_and_agrees_between_implementations(implementation):
    x, dout = normal(0, (4, 6), F16), normal(1, (4, 3), F16)
    ours, theirs = (run(jaxops.glu, x, dout, implementation=name) for name in (implementation, "xla"))
    np.testing.assert_allclose(f64(ours[1]), f64(theirs[1]), rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(f64(ours[0]), jax.nn.glu(x.astype(F32)), rtol=1e-3)


@pytest.mark.parametrize("index", [0, 1])
def test_either_gradient_alone(implementation, index):
    gate, up = normal(0, (999,), BF16), normal(1, (999,), BF16)
    gradient = jax.grad(lambda *inputs: jaxops.swiglu(*inputs, implementation=implementation).sum(), index)(
        gate, up
    )
    assert_rounded_once(gradient, oracle.gated(gate, up, 1, "silu")[1 + index])


def test_each_direction_is_one_pass_and_only_inputs_are_saved():
    x = normal(0, (64, 256), BF16)
    for op, inputs, name in [(jaxops.swiglu, (x, x + 1, x), "gated"), (jaxops.glu, (x, x[:, :128]), "glu")]:
        step = functools.partial(with_gradients, op)
        assert sorted(custom_calls(step, *inputs)) == [f"{name}_backward", f"{name}_forward"]
        assert not re.search(r" (fusion|concatenate|slice)\(", compiled_text(step, *inputs))
        saved = jax.tree.leaves(jax.vjp(op, *inputs[:-1])[1])
        assert [leaf.dtype for leaf in saved] == [BF16] * len(inputs[:-1])


def test_small_arrays_stay_with_xla():
    (row,) = jaxops.explain(jaxops.swiglu)(jnp.ones(8), jnp.ones(8)).kernels
    assert (row.implementation, "a call costs more" in row.why) == ("xla", True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxops.glu(jnp.ones((2, 5))), ValueError, "axis -1 must be even; got 5, in shape (2, 5)"),
        (lambda: jaxops.glu(jnp.ones((2, 4)), 2), ValueError, "axis=2 is out of range for shape (2, 4)"),
        (lambda: jaxops.glu(1.0), ValueError, "out of range for shape ()"),
        (lambda: jaxops.glu(jnp.ones(2), None), TypeError, "axis must be an integer"),
        (lambda: jaxops.glu(jnp.ones(2, int)), TypeError, "got int32"),
        (lambda: jaxops.gated(jnp.ones(2), jnp.ones(3)), ValueError, "gate (2,) and up (3,)"),
        (lambda: jaxops.gated(1.0, 1.0, activation=None), ValueError, "'gelu_tanh'; got None"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((30001, 2), -1, BF16), ((3000, 6), -1, F32), ((500, 2, 5), 1, BF16), ((101, 132), -1, F32)],
    ids=str,
)
def test_the_default_runs_narrow_halves_in_the_kernel(shape, axis, dtype):
    x = normal(0, shape, dtype)
    up, gate = jnp.split(x, 2, axis)
    dout = normal(1, up.shape, dtype)
    step = jitted_with_gradients(jaxops.glu, axis=axis)
    assert custom_calls(step, x, dout) == ["glu_forward", "glu_backward"]
    out, dx = step(x, dout)
    dup, dgate = jnp.split(dx, 2, axis)
    check_gated((out, dgate, dup), gate, up, dout, "sigmoid")
