"""`add`, `subtract`, `multiply` and `divide`."""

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
from jaxops.ops.arithmetic import oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, DTYPES, F16, F32
from tests.support import (
    assert_rounded_once,
    assert_summed_once,
    custom_calls,
    jitted_with_gradients,
    normal,
    with_gradients,
)

OPS = ("add", "subtract", "multiply", "divide")


def run(op, *inputs, **options):
    return jitted_with_gradients(getattr(jaxops, op), **options)(*inputs)


def operands(x_shape, y_shape, dtypes):
    y = f64(normal(1, y_shape, F32))
    y = jnp.asarray(np.asarray(y + np.copysign(0.5, y)).astype(dtypes[1]))  # A safe divisor.
    return normal(0, x_shape, dtypes[0]), y, normal(2, np.broadcast_shapes(x_shape, y_shape), dtypes[2])


def check(op, inputs, results):
    x, y, dout = inputs
    for got, terms, like in zip(results, oracle.arithmetic(op, *inputs), (dout, x, y), strict=True):
        assert (got.dtype, got.shape) == (like.dtype, like.shape)
        (assert_rounded_once if got.shape == terms.shape else assert_summed_once)(got, terms)


@pytest.mark.long
@pytest.mark.parametrize("op", OPS)
def test_every_order_of_three_dtypes(implementation, op):
    cases = [
        operands((5, 333), shape, dtypes)
        for dtypes in itertools.product(DTYPES, repeat=3)
        for shape in [(5, 333), (333,)]
    ]
    if implementation.startswith("pallas"):  # Each case takes an interpreter seconds, so the ops share them.
        cases = cases[OPS.index(op) :: 5]
    for inputs, results in zip(cases, _run_all(op, implementation, cases), strict=True):
        check(op, inputs, results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_all(op, implementation, cases):
    """One compilation for them all."""
    return [run(op, *inputs, out_dtype=inputs[2].dtype, implementation=implementation) for inputs in cases]


@given(
    op=st.sampled_from(OPS),
    axes=st.lists(
        st.tuples(st.sampled_from([0, 1, 2, 5, 33]), st.sampled_from(["x", "y", "xy"])), max_size=4
    ),
    dropped=st.integers(0, 4),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 3),
)
def test_any_broadcast(implementation, op, axes, dropped, dtypes):
    x_shape, y_shape = (tuple(size if name in owners else 1 for size, owners in axes) for name in "xy")
    inputs = operands(x_shape, y_shape[dropped:], dtypes)
    check(op, inputs, run(op, *inputs, out_dtype=dtypes[2], implementation=implementation))


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((3000, 70), (70,)),
        ((70, 20000), (70, 1)),
        ((300001,), ()),
        ((700, 1), (1, 5000)),
        ((40, 1, 300), (1, 50, 300)),
        ((9, 40, 1000), (40, 1)),
        ((5001, 3), (3,)),
        ((30001, 3), (30001, 1)),
        ((700, 1), (1, 33)),
        ((301, 64), (64,)),
        ((103, 1), (1, 130)),
        ((7, 400, 5), (7, 1, 5)),
        ((300, 1, 7), (1, 200, 1)),
    ],
    ids=str,
)
@pytest.mark.many_tiles
def test_sums_over_many_blocks(implementation, x_shape, y_shape):
    inputs = operands(x_shape, y_shape, (BF16, F32, F16))
    check("divide", inputs, run("divide", *inputs, out_dtype=F16, implementation=implementation))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("index", [0, 1])
def test_either_gradient_alone(implementation, op, index):
    x, y, dout = operands((37, 1), (41,), (BF16, F16, F32))
    fn = functools.partial(getattr(jaxops, op), implementation=implementation)
    gradient = jax.grad(lambda x, y: (fn(x, y) * dout).sum(), index)(x, y)
    assert_summed_once(gradient, oracle.arithmetic(op, x, y, dout)[1 + index])


def test_a_bias_gradient_is_summed_in_float32(implementation):
    dout = jnp.array([256, *[1] * 30, 2], BF16)[:, None]
    assert run("add", dout, jnp.zeros(1, BF16), dout, implementation=implementation)[2].item() == 288


def test_the_terms_of_a_sum_are_not_rounded(implementation):
    x, dout = jnp.array([1 + 2**-7, 1 + 2**-6], BF16), jnp.array([1 + 2**-7, -1], BF16)
    assert run("multiply", x, jnp.ones((), BF16), dout, implementation=implementation)[2].item() == 2**-14


@pytest.mark.optimised
@pytest.mark.many_tiles
def test_a_long_sum_keeps_small_terms(implementation):
    # Added one by one in float32, each term after the first would be lost.
    dout = jnp.full((2**17, 32), 2**-25).at[0].set(1)
    dy = run("add", dout, jnp.zeros(32), dout, implementation=implementation)[2]
    np.testing.assert_allclose(dy, 1 + 2**-8, rtol=3e-5)


def test_lanes_past_the_end_stay_out_of_a_sum(implementation):
    ones = jnp.ones(10)
    assert run("divide", jnp.ones(()), ones, ones, implementation=implementation)[1].item() == 10
    assert run("divide", ones, jnp.zeros(()), ones, implementation=implementation)[2].item() == -np.inf


def test_division_by_a_large_number_keeps_its_gradient(implementation):
    big = jnp.full(3, 2.0**80)
    assert run("divide", big, big, big, implementation=implementation)[2].tolist() == [-1] * 3
    with jaxops.config(forward_mode=True):
        assert jax.jvp(lambda y: jaxops.divide(big, y), (big,), (big,))[1].tolist() == [-1] * 3


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("scalar", [65536.0, 65536])
def test_a_python_scalar_keeps_float32_precision_and_does_not_widen(scalar, x64):
    x = jnp.array(0.01, F16)
    with jax.enable_x64(x64):
        for result in (jaxops.multiply(x, scalar), jax.jit(jaxops.multiply)(scalar, x)):
            assert (result.dtype, result.item()) == (F16, 655.5)


def test_gradient_of_a_python_scalar_is_float32(implementation):
    x = jnp.array([256, 1], BF16)
    gradient = jax.grad(lambda s: jaxops.multiply(x, s, implementation=implementation).sum())(1.0)
    assert (gradient.dtype, gradient.item()) == (F32, 257)


def test_empty_operands(implementation):
    results = run(
        "add", jnp.ones((0, 1)), jnp.ones((0, 1), BF16), jnp.ones((0, 1)), implementation=implementation
    )
    assert [(result.dtype, result.shape) for result in results] == [
        (F32, (0, 1)),
        (F32, (0, 1)),
        (BF16, (0, 1)),
    ]
    assert (
        run("multiply", jnp.ones((0, 3)), jnp.ones(3), jnp.ones((0, 3)), implementation=implementation)[
            2
        ].tolist()
        == [0] * 3
    )


def test_both_gradients_take_one_pass_and_nothing_is_widened_in_memory():
    inputs = operands((512, 512), (512,), (BF16, F32, BF16))
    step = functools.partial(with_gradients, functools.partial(jaxops.multiply, out_dtype=BF16))
    assert custom_calls(step, *inputs) == ["arithmetic_backward"]
    assert jax.jit(step).lower(*inputs).compile().memory_analysis().temp_size_in_bytes < 4096
    assert [(row.implementation, row.why) for row in jaxops.explain(step)(*inputs).kernels] == [
        ("xla", ""),
        ("ffi", ""),
    ]


@pytest.mark.parametrize(
    ("op", "cols", "dtype", "why"),
    [
        ("add", 1024, F32, "no conversions to save"),
        ("add", 1024, BF16, ""),
        ("add", 3, F32, ""),
        ("multiply", 40, F32, "rows of under 512"),
        ("multiply", 512, F32, ""),
        ("divide", 40, F32, ""),
    ],
)
def test_float32_goes_to_xla_where_the_kernel_saves_nothing(op, cols, dtype, why):
    inputs = operands((3000, cols), (cols,), (F32, F32, dtype))
    step = functools.partial(with_gradients, functools.partial(getattr(jaxops, op), out_dtype=dtype))
    (row,) = (row for row in jaxops.explain(step)(*inputs).kernels if row.op == f"{op}_backward")
    assert (row.implementation, why in row.why) == ("xla" if why else "ffi", True)


@pytest.mark.parametrize(("rows", "chosen"), [(63, "xla"), (64, "ffi")])
def test_small_arrays_go_to_xla(rows, chosen):
    inputs = operands((rows, 128), (128,), (BF16, BF16, BF16))
    step = functools.partial(with_gradients, jaxops.add)
    (row,) = (row for row in jaxops.explain(step)(*inputs).kernels if row.op == "add_backward")
    assert (row.implementation, "under 8192 elements" in row.why) == (chosen, chosen == "xla")


def test_a_short_row_keeps_the_next_rows_infinity_out_of_its_sum(implementation):
    dout = jnp.ones((7, 3), BF16).at[1::2, 0].set(np.inf)
    dy = run("add", dout, jnp.zeros((7, 1), BF16), dout, implementation=implementation)[2]
    assert dy.ravel().tolist() == [3, np.inf] * 3 + [3]


def test_a_plain_add_calls_no_kernel_and_saves_nothing():
    x = jnp.ones((512, 512), BF16)
    add = functools.partial(jaxops.add, implementation="ffi")
    assert custom_calls(functools.partial(with_gradients, add), x, x, x) == []
    assert jax.tree.leaves(jax.vjp(add, x, x)[1]) == []


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.ones((2, 3, 4, 5)), np.ones((3, 3, 5, 5)), ValueError, "got x (2, 3, 4, 5) and y (3, 3, 5, 5)"),
        (np.ones(2), np.arange(2), TypeError, "y must be float16, bfloat16, float32 or float64; got int64"),
        ("1", 1.0, TypeError, "x must be an array; got str"),
    ],
)
def test_bad_arguments(x, y, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jaxops.add(x, y)
