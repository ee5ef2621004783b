"""Products whose results need their digits keep them, and ordinary layers are not taken for those."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.amp.test_requests import CALLS, LEVELS, cast, reasons
from tests.constants import BF16, F32
from tests.support import assert_normwise, example, normal, product_dtypes, rounding

__all__ = ["cast"]
pytestmark = pytest.mark.filterwarnings("ignore:autocast runs none")
# Near one another, and far from 0.
X, W = normal(0, (16, 8), F32) + 9, normal(1, (8, 12), F32) + 9
INDEX, PHASE, DISTANCE = "an index or a count", "a periodic function", "a squared distance"


def squares(x, axis):
    return jnp.square(x).sum(axis, keepdims=True)


# Each is given x, w and their product.
NEEDS = {
    "a look-up": (INDEX, lambda x, w, z: jnp.arange(2000.0)[z.astype(int)]),
    "a one-hot": (INDEX, lambda x, w, z: jax.nn.one_hot(jnp.round(z), 900)),
    "a scaled bin": (INDEX, lambda x, w, z: jnp.zeros(2000).at[jnp.floor(2 * z).astype(int) + 1].add(1)),
    "a slice's start": (
        INDEX,
        lambda x, w, z: lax.dynamic_slice(jnp.arange(2e3), [z[0, 0].astype(int)], [2]),
    ),
    "a count": (INDEX, lambda x, w, z: z.astype(int).sum(0)),
    "sin": (PHASE, lambda x, w, z: jnp.sin(z / 4 + 1)),
    "cos of a join": (PHASE, lambda x, w, z: jnp.cos(jnp.concatenate([z.T, z.T]))),
    "tan": (PHASE, lambda x, w, z: jnp.tan(z / 1024)),
    "a remainder": (PHASE, lambda x, w, z: z % 7),
    "a complex exp": (PHASE, lambda x, w, z: jnp.exp(1j * z).real),
    "sin in a branch": (PHASE, lambda x, w, z: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, z)),
    "sin in a scan": (PHASE, lambda x, w, z: lax.map(jnp.sin, z)),
    "both norms": (DISTANCE, lambda x, w, z: squares(x, 1) - 2 * z + squares(w, 0)),
    "norms first": (DISTANCE, lambda x, w, z: (squares(x, 1) + (w * w).sum(0)) / 8 - z / 4),
    "one norm": (DISTANCE, lambda x, w, z: z.T - 0.5 * (w.T**2).sum(1)[:, None]),
    "a squared norm": (DISTANCE, lambda x, w, z: jnp.linalg.norm(x, axis=1)[:, None] ** 2 - 2 * z),
    "a jitted norm": (DISTANCE, lambda x, w, z: jax.jit(squares, static_argnums=1)(w, 0) - 2 * z),
}
DOES_NOT = {
    "a quantised activation": lambda x, w, z: jnp.round(z * 4) / 4,
    "levels that are multiplied": lambda x, w, z: jnp.round(z) @ w.T,
    "a rotation": lambda x, w, z: z * jnp.cos(jnp.arange(12.0)) + z[::-1] * jnp.sin(jnp.arange(12.0)),
    "sin of a later sum": lambda x, w, z: jnp.sin(z.mean()),
    "a cosine similarity": lambda x, w, z: z * lax.rsqrt(squares(x, 1) * squares(w, 0)),
    "squares over another axis": lambda x, w, z: z[:8, :8] + squares(x, 0),
    "another array's squares": lambda x, w, z: z + squares(jnp.tanh(x), 1),
    "weight decay": lambda x, w, z: z.mean() + (w**2).sum(),
}


@pytest.mark.parametrize("call", ["plain", "jit", "checkpoint"])
@pytest.mark.parametrize("name", NEEDS)
def test_a_result_that_needs_its_digits_keeps_them(cast, name, call):
    reason, use = NEEDS[name]

    def fn(x, w):
        return use(x, w, CALLS[call](jnp.matmul)(x, w))

    assert_normwise(rounding(cast(fn))(X, W).astype(F32), f64(jax.jit(fn)(X, W)))
    assert [why.endswith(reason) for why in reasons(cast(fn), X, W)] == [True]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("multiply", [jnp.matmul, jaxops.linear], ids=["matmul", "linear"])
@pytest.mark.parametrize("name", ["a look-up", "sin", "both norms"])
def test_at_every_level_and_in_the_backward_unless_low_says_otherwise(cast, name, multiply, level):
    def loss(x, w):
        z = multiply(x, w)
        return NEEDS[name][1](x, w, z).sum() + z.sum()

    def dtypes(**options):
        return set(product_dtypes(jax.grad(cast(loss, level=level, **options), (0, 1)), X, W))

    assert (dtypes(), dtypes(low=["matmul"])) == ({"f32"}, {"bf16"})


@pytest.mark.parametrize("use", DOES_NOT.values(), ids=DOES_NOT)
def test_what_needs_no_digits(cast, use):
    assert set(reasons(cast(lambda x, w: use(x, w, x @ w)), X, W)) == {""}


def test_distances_among_the_rows_of_one_array(cast):
    def distances(x):
        gram = x @ x.T
        return jnp.diag(gram)[:, None] + jnp.diag(gram) - 2 * gram

    exact = np.square(f64(X)[:, None] - f64(X)).sum(-1)
    np.testing.assert_allclose(rounding(cast(distances))(X), exact, atol=1e-3)


def test_a_transformer_has_no_such_product(cast):
    llama = example("llama")
    config = llama.Config(64, 16, 32, 2, 2, 1, 8)
    params = jax.eval_shape(functools.partial(llama.init, config), jax.random.key(0))
    found = reasons(cast(functools.partial(llama.loss, config)), params, jnp.zeros((2, 33), int))
    assert found and not any(why.endswith((INDEX, PHASE, DISTANCE)) for why in found)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("inner_fuses", [False, True])
def test_an_inner_float32_autocast_is_a_request(cast, inner_fuses, level):
    inner = jaxops.autocast(lambda x, w: jax.nn.relu(x @ w), "c=f32", fuse=inner_fuses)
    fn = cast(inner, level=level)
    out, pullback = jax.vjp(fn, X, W)
    assert_normwise(out, f64(X) @ f64(W))
    assert_normwise(pullback(out)[1], f64(X).T @ f64(out))
    assert reasons(fn, X, W) == ["an autocast around it has a float32 policy"]


def test_float32_layers_behind_16_bit_activations_get_a_warning(cast):
    def trace(layers, **options):
        model = nn.Sequential(
            [each for _ in range(layers) for each in (nn.Dense(8), lambda x: x.astype(BF16))]
        )
        jax.eval_shape(cast(model.apply, **options), jax.eval_shape(model.init, jax.random.key(0), X), X)

    with pytest.warns(RuntimeWarning, match="leaves 9 of this function's 10 matmuls in float32"):
        trace(10)
    with warnings.catch_warnings(action="error"):
        trace(2)  # A head in float32 is usually meant.
        trace(10, low=["matmul"])
