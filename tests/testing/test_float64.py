"""check_against_float64, on functions whose errors are known by hand."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing import check_against_float64
from tests.constants import BF16, F32
from tests.support import normal

X = jnp.array([1, 3], BF16)


def fails(message, *arguments, error=AssertionError, **options):
    with pytest.raises(error, match=re.escape(message)):
        check_against_float64(*arguments, **options)


def doubling(forward=2, backward=lambda dout: 2 * dout):
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (forward * x, None), lambda _, dout: (backward(dout),))
    return double


def test_it_names_the_worst_output():
    def absorb(x, big):
        return x + big - big

    # 3 + 256 rounds to 260, and 4 is 64 steps above 3. 1 + 256 rounds to 256, and 1 is 0x3F80 steps above 0.
    big = jnp.full(2, 256, BF16)
    fails("output at [0] is 0.0, expected 1.0: 16256 ulps of bfloat16 (2 of 2 beyond 1)", absorb, X, big)
    worst = check_against_float64(absorb, X[1:], big[1:], ulps=64)
    assert (worst.name, worst.index, worst.value, worst.expected, worst.ulps) == ("output", (0,), 4, 3, 64)
    assert check_against_float64(absorb, X, big, ulps=0, atol=1).ulps == 0
    assert not jax.config.jax_enable_x64


def test_it_names_the_argument_of_the_worst_gradient():
    wrong = doubling(backward=lambda dout: dout * jnp.array([2, 2.5], dout.dtype))

    def fn(first, params):
        return first + wrong(params["w"][0])

    message = "gradient of params['w'][0] at [1] is 2.5, expected 2.0: 32 ulps"
    fails(message, fn, X, {"w": [X]}, cotangent=1)
    fails("gradient of args[1]['w'][0] at [1]", lambda *arguments: fn(*arguments), X, {"w": [X]})
    assert check_against_float64(fn, X, {"w": [X]}, cotangent=1, ulps=0, gradient_ulps=32).ulps == 32


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        lambda fn: functools.partial(jax.lax.map, fn),
        lambda fn: lambda x: jax.lax.cond(x[0] > 0, fn, jnp.negative, x),
    ],
)
@pytest.mark.long
def test_a_wrong_rule_is_not_its_own_oracle(wrap):
    assert check_against_float64(wrap(doubling()), X).ulps == 0
    fails("gradient of", wrap(doubling(backward=lambda dout: 3 * dout)), X)


@pytest.mark.parametrize(
    "body", [lambda x, y: (x, y), lambda x, y: (x * np.array([1, 2]), x * np.array([1, 2]))]
)
@pytest.mark.long
def test_rules_whose_bodies_have_constants_or_pass_values_through(body):
    fn = jax.custom_vjp(body)
    fn.defvjp(lambda x, y: jax.vjp(body, x, y), lambda pullback, dout: pullback(dout))
    assert check_against_float64(fn, X, X).ulps <= 1


def test_other_faults_of_a_rule():
    fails("output under jax.grad at [0] is 4.0, expected 2.0", doubling(forward=4), X)
    fails("gradient of x at", doubling(backward=lambda dout: 2 * dout[::-1]), X)
    with pytest.raises(
        (AssertionError, ValueError, TypeError), match="float32"
    ):  # Newer JAX may notice first.
        check_against_float64(doubling(backward=lambda dout: 2 * dout.astype(F32)), X)


def test_a_reference_keeps_its_rules():
    clipped = doubling(backward=lambda dout: jnp.clip(dout, -1, 1))
    assert check_against_float64(clipped, X, reference=clipped).ulps == 0
    fails("output has shape (2,), expected ()", clipped, X, reference=jnp.sum)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: jnp.square(x.astype(F32)).astype(x.dtype), "float32"),
        (jax.jit(lambda x: jax.lax.map(lambda row: jnp.square(row.astype(BF16)), x)), "bfloat16"),
        (lambda x: jaxops.multiply(x, x, out_dtype=BF16), "bfloat16"),
    ],
)
def test_a_hard_coded_dtype_needs_a_reference(fn, dtype):
    fails(f"rounds to {dtype}. Pass as `reference`", fn, X, error=ValueError)
    fails("reference can't be run in float64", jnp.square, X, reference=fn, error=ValueError)
    assert check_against_float64(fn, X, reference=jnp.square, cotangent=1).ulps == 0


@pytest.mark.long
def test_narrow_constants_integers_and_static_leaves_pass_through():
    def fn(table, rows, options):
        scaled = (table[rows] * (X * 0.5))[: options["count"]] * options["scale"]
        return {"scaled": scaled, "best": scaled.argmax(), "unrelated": X}

    options = {"count": 2, "scale": 2.0, "name": "text", "key": jax.random.key(0)}
    assert check_against_float64(fn, X, jnp.array([1, 0]), options, ulps=0).ulps == 0


def test_float64_arguments_count_as_jax_stores_them():
    assert check_against_float64(lambda x: x - 1, np.array([1 + 1e-9]), ulps=0).ulps == 0


@pytest.mark.long
def test_infinities_and_nans_must_agree():
    assert check_against_float64(jnp.log, jnp.array([0, -1, np.inf], BF16)).ulps <= 1
    fails("output is inf, expected 300.0", lambda x: jnp.sqrt(x * x), jnp.float16(300))


@pytest.mark.long
def test_it_tells_our_ops_from_plain_jax():
    gate, up = normal(0, (200,), BF16, 3), normal(1, (200,), BF16)

    def plain(gate, up):
        return jax.nn.silu(gate) * up

    assert check_against_float64(jaxops.swiglu, gate, up).ulps <= 1
    assert check_against_float64(jaxops.swiglu, gate, up, reference=plain).ulps <= 1
    fails("gradient of gate at", plain, gate, up)


def test_bad_arguments_are_shown():
    fails("fn must be a function; got 3", 3, X, error=TypeError)
    fails("reference must be a function; got 3", jnp.sin, X, reference=3, error=TypeError)
    fails("must hold a floating-point array; got (1.0,)", jnp.sin, 1.0, error=ValueError)
    fails("ulps must be a finite number, 0 or more; got -1", jnp.sin, X, gradient_ulps=-1, error=ValueError)
    fails("output's shape (2,); got (3,)", jnp.sin, X, cotangent=np.ones(3), error=ValueError)
