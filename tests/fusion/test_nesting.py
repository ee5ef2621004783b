"""Patterns that cross the boundaries of jitted functions, and the work that matching takes."""

import cProfile
import functools
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import gelu, relu, silu

import jaxops
from jaxops.fusion.rewrite import rewritten
from tests.constants import F32
from tests.fusion.support import assert_same_in_float32, fused, fusing, inputs_of, listed
from tests.support import normal

jit = jax.jit
CLOSED_OVER = np.linspace(-1, 1, 24, dtype=F32).reshape(4, 6)
ONE_DEVICE = jax.NamedSharding(jax.make_mesh((1,), ("one",), (jax.sharding.AxisType.Auto,)), P())


def long(x, w):
    for _ in range(40):
        x = jnp.sin(x) + 1
    return x @ w


def twice(fn):
    return lambda x, y, w: (relu(fn(x, w)), relu(fn(y, w)))


def reversing(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda dw, out, w: -function(dw))
    return wrapped


CASES = {
    "a jitted layer": (lambda x, w, b: gelu(jit(lambda x: x @ w + b)(x)), ["linear bias gelu_tanh"]),
    "each step jitted": (
        lambda x, w, u, d: jit(jnp.matmul)(jit(lambda a, b: silu(a) * b)(jit(jnp.matmul)(x, w), x @ u), d),
        ["gated_mlp silu"],
    ),
    "three deep": (lambda x, w: relu(jit(jit(jit(jnp.matmul)))(x, w)), ["linear relu"]),
    "a weight that the call closes over": (
        lambda x: relu(jit(lambda x: x @ CLOSED_OVER)(x)),
        ["linear relu"],
    ),
    "a weight made inside another call": (lambda x, wt: x @ jit(lambda w: jnp.sin(w).T)(wt), ["linear"]),
    "other layers in the call that is cut": (
        lambda x, square, w: relu(jit(lambda x: jit(lambda x: silu(x @ square))(x) @ w)(x)),
        ["linear relu", "linear silu"],
    ),
    "a second result": (
        lambda x, w: (relu((pair := jit(lambda x: (x @ w, jnp.cos(x)))(x))[0]), pair[1]),
        ["linear relu"],
    ),
    "one short function twice": (twice(jit(lambda x, w: x @ w)), ["linear relu"] * 2),
    "a long function, once": (lambda x, w: relu(jit(long)(x, w)), ["linear relu"]),
    "a long function, twice": (twice(jit(long)), ["linear"] * 2),
    "a call that returns the product twice": (
        lambda x, w: relu((pair := jit(lambda x: (x @ w,) * 2)(x))[0]) + pair[1],
        ["linear"],
    ),
    "a call that places its result": (
        lambda x, w: relu(jit(jnp.matmul, out_shardings=ONE_DEVICE)(x, w)),
        ["linear"],
    ),
    "a call in full precision": (lambda x, w: relu(jaxops.full_precision()(jit(jnp.matmul))(x, w)), []),
    "constants of a call that is cut inside a checkpoint": (
        jax.checkpoint(lambda x: relu(jit(lambda x: x @ CLOSED_OVER)(x))),
        ["linear relu"],
    ),
    "the same, with a barrier for each argument": (
        jax.checkpoint(lambda x, b: jit(lambda x: x @ CLOSED_OVER)(x) + b, prevent_cse=(True, False)),
        ["linear bias"],
    ),
    "twelve deep": (
        lambda x, w, u, d, e: (
            functools.reduce(
                lambda f, _: jit(lambda x: f(x)), range(12), lambda x: (silu(x @ w) * (x @ u)) @ d
            )(x)
            + e
        ),
        ["gated_mlp bias silu"],
    ),
    "a checkpoint": (lambda x, w: relu(jax.checkpoint(jnp.matmul)(x, w)), ["linear"]),
    "a transpose with a rule of its own": (lambda x, wt: x @ reversing(lambda w: w.T)(wt), ["linear"]),
}


@pytest.mark.parametrize("case", CASES)
def test_across_calls(case):
    fn, expected = CASES[case]
    assert fused(fn) == expected
    assert_same_in_float32(fn)


def test_a_call_that_no_match_cuts_stays_a_call():
    layer = jit(lambda x, w: relu(x @ w))
    jaxpr = jax.make_jaxpr(fusing(lambda x, w: layer(layer(x, w), w)))(*inputs_of(lambda x, square: None))
    first, second = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "jit")
    assert len(first.eqns) == len(second.eqns) == 1


def test_effects_keep_their_order_in_a_call_that_is_cut():
    seen = []

    def noted(name, value):
        jax.debug.callback(lambda _: seen.append(name), value, ordered=True)
        return value

    def fn(x, w):
        return noted("last", relu(jit(lambda x: noted("inside", x) @ w)(noted("first", x))))

    jit(fusing(fn))(*inputs_of(fn))
    jax.effects_barrier()
    assert fused(fn) == ["linear relu"] and seen == ["first", "inside", "last"]


def test_an_eager_call_that_donates_an_operand_of_a_match():
    def fn(x, w):
        z = (y := jnp.sin(x)) @ w
        later = jit(lambda y: y + 1, donate_argnums=0)(y)
        return relu(z), later

    assert_same_in_float32(fn, transform=lambda f: f)


def test_a_users_rule_around_a_collective():
    total = reversing(lambda z: lax.psum(z, "examples"))
    assert_same_in_float32(
        lambda x, square: total(x @ square),
        *inputs_of(lambda x, y: None)[:1],
        normal(0, (2, 4, 4), F32),
        transform=lambda f: jax.vmap(f, axis_name="examples"),
    )


# Each step takes and gives (the stream, a value kept for later).
STEPS = [
    lambda h, kept, w: (h @ w, kept),
    lambda h, kept, w: (h @ w.T, kept),
    lambda h, kept, w: (h + w[0], kept),
    lambda h, kept, w: (relu(h), kept),
    lambda h, kept, w: (silu(h), kept),
    lambda h, kept, w: (h @ w, h @ -w),
    lambda h, kept, w: (silu(h) * kept, w),
    lambda h, kept, w: (h.T, h),
]


def randomly_nested(rng, steps, wrap):
    if len(steps) == 1:
        fn = lambda *state: steps[0](*state)  # noqa: E731  # A new function, so that jit shares nothing.
    else:
        middle = rng.integers(1, len(steps))
        first, second = (randomly_nested(rng, part, wrap) for part in (steps[:middle], steps[middle:]))
        fn = lambda h, kept, w: second(*first(h, kept, w), w)  # noqa: E731
    return wrap(fn) if rng.random() < 0.5 else fn


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_jit_anywhere_keeps_the_meaning(seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[index] for index in (5, 6, 0, *rng.integers(len(STEPS), size=7))]
    inputs = [normal(index, (4, 4), F32, 0.7) for index in range(3)]
    fn = randomly_nested(rng, steps, jit)
    assert listed(fusing(fn), *inputs)
    assert_same_in_float32(fn, *inputs)


def cubic(n, x):
    u = x @ x
    for _ in range(n):
        u = u - u * u * u
    return u


def blocks(n, x, wrap=lambda fn: fn):
    block = wrap(lambda h, x: h + (gelu(h @ x + x[0]) * (h @ x)) @ x)
    return functools.reduce(lambda h, _: block(h, x), range(n), x)


def deep(n, x):
    return jit(lambda x: deep(n - 1, silu(x @ x)))(x) if n else x


def doubling(n, x):
    tree = functools.reduce(lambda f, _: jit(lambda z: f(f(z))), range(n), jnp.sin)
    return reversing(tree)(x @ x), tree(x @ x)


GROWING = {
    "calls that double at each level": doubling,
    "a polynomial": cubic,
    "blocks": blocks,
    "jitted blocks": functools.partial(blocks, wrap=jit),
    "transposes": lambda n, x: functools.reduce(lambda h, _: h.T, range(n), x @ x),
    "one array that all gatings share": lambda n, x: [silu(x + i) * x for i in range(n)],
    "one product that all layers share": lambda n, x: [relu(z + x[i % 4]) for z in [x @ x] for i in range(n)],
    "calls within calls": deep,
}


@pytest.mark.parametrize("program", GROWING)
def test_matching_takes_work_in_proportion_to_the_program(program):
    def calls(n):
        jaxpr = jax.make_jaxpr(functools.partial(GROWING[program], n))(jax.ShapeDtypeStruct((4, 4), F32))
        with cProfile.Profile() as profile:
            rewritten(jaxpr, lambda eqn: None, lambda *match: None, lambda jaxpr: False)
        return pstats.Stats(profile).total_calls

    sizes = (5, 20) if program.startswith("calls") else (40, 160)
    calls(3)  # Fills the caches.
    assert calls(sizes[1]) <= 5 * calls(sizes[0])


def test_a_polynomial_of_any_degree_keeps_its_values():
    assert_same_in_float32(functools.partial(cubic, 40), normal(0, (4, 4), F32, 0.2))


def test_zero_times_a_function_is_not_zero():
    assert fused(lambda x, w: silu((z := x @ w) + 0 * lax.erf(z * z))) == ["linear"]
