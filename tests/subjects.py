"""Every op beside a plain-JAX twin. Transformed in the same way, in float64, the twin is its oracle."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests import oracles
from tests.oracles import BF16, F32, f64
from tests.support import assert_normwise, normal

KEY_WORDS = np.array([0, 7], np.uint32)
# By role: a layer's x, w and bias, and an elementwise op's array and broadcast row.
SHAPES = {
    "x": (8, 3, 16),
    "w": (16, 64),
    "bias": (64,),
    "dout": (8, 3, 64),
    "array": (8, 6, 64),
    "row": (64,),
    # A gated MLP's x, w_gate or w_up, and w_down.
    "tokens": (8, 3, 16),
    "w_in": (16, 64),
    "w_out": (64, 16),
}


@dataclasses.dataclass(frozen=True)
class Subject:
    ours: Callable
    plain: Callable
    roles: tuple[str, ...]
    kernels: tuple[str, ...]  # The native calls of its forward and backward.
    float32: tuple[str, ...] = ()

    def inputs(self, seed=0, batch=(), dtype=None):
        def make(index, role):
            values = normal(
                10 * seed + index, (*batch, *SHAPES[role]), BF16, 0.25 if role.startswith("w") else 1
            )
            values = values + jnp.copysign(0.5, values) if role == "row" else values  # A safe divisor.
            return values.astype(dtype or (F32 if role in self.float32 else BF16))

        return [make(index, role) for index, role in enumerate(self.roles)]


def _plain_linear(x, w, bias, axis_name=None, out_sharding=None):
    product = jnp.matmul(x, w, out_sharding=out_sharding)
    return jax.nn.silu((lax.psum(product, axis_name) if axis_name else product) + bias[None, None])


def _plain_gated_mlp(x, w_gate, w_up, w_down, axis_name=None, out_sharding=None):
    out = jnp.matmul(jax.nn.silu(x @ w_gate) * (x @ w_up), w_down, out_sharding=out_sharding)
    return lax.psum(out, axis_name) if axis_name else out


def _plain_dropout(x):
    return x * oracles.mask(KEY_WORDS, x.shape, 0.25).astype(x.dtype) / 0.75


def _arithmetic(name):
    plain = getattr(jnp, name)
    return Subject(
        getattr(jaxops, name),
        lambda x, y: plain(x, y[None, None]),
        ("array", "row"),
        ("arithmetic_backward",),
    )


_linear = functools.partial(jaxops.linear, activation="silu")
_LINEAR = {
    "plain": _plain_linear,
    "roles": ("x", "w", "bias"),
    "kernels": ("linear_forward", "linear_backward"),
}
SUBJECTS = {
    "linear": Subject(_linear, **_LINEAR),
    "linear with a policy": Subject(
        functools.partial(_linear, policy="c=bf16"), **_LINEAR, float32=("w", "bias")
    ),
    "linear_grad": Subject(
        lambda dout, x, w, **_: jaxops.linear_grad(dout, x, w, wrt="x").x,
        lambda dout, x, w, out_sharding=None: jnp.matmul(dout, w.T, out_sharding=out_sharding),
        ("dout", "x", "w"),
        ("linear_backward",),
    ),
    "gated": Subject(
        jaxops.swiglu,
        lambda gate, up: jax.nn.silu(gate) * up,
        ("array", "array"),
        ("gated_forward", "gated_backward"),
    ),
    "gated_mlp": Subject(
        jaxops.gated_mlp,
        _plain_gated_mlp,
        ("tokens", "w_in", "w_in", "w_out"),
        ("linear_forward",) * 3 + ("gated_forward",) * 2 + ("gated_backward",) + ("linear_backward",) * 4,
    ),
    "glu": Subject(
        functools.partial(jaxops.glu, axis=1),
        functools.partial(jax.nn.glu, axis=1),
        ("array",),
        ("glu_forward", "glu_backward"),
    ),
    **{name: _arithmetic(name) for name in ("add", "subtract", "multiply", "divide")},
    "dropout": Subject(
        functools.partial(jaxops.dropout, rate=0.25, key=KEY_WORDS),
        _plain_dropout,
        ("array",),
        ("dropout",) * 2,
    ),
    # Its inputs are values that bfloat16 holds.
    "stochastic_round": Subject(
        functools.partial(jaxops.stochastic_round, dtype=BF16, key=KEY_WORDS),
        jnp.positive,
        ("array",),
        (),
        ("array",),
    ),
    "concatenate": Subject(
        lambda *parts: jaxops.concatenate(parts, 1),
        lambda *parts: jnp.concatenate(parts, 1),
        ("array", "array"),
        (),
    ),
}


def differentiated(fn):
    """The output and every gradient, for a cotangent that any dtype holds, sharded like the output."""

    def step(*inputs):
        out, pullback = jax.vjp(fn, *inputs)
        weights = np.random.default_rng(99).standard_normal(out.shape).astype(BF16).astype(out.dtype)
        return out, *pullback(jnp.zeros_like(out) + weights)

    return step


def in_float64(fn, inputs):
    with jax.enable_x64():
        return jax.tree.map(f64, jax.jit(fn)(*(jnp.asarray(array).astype(np.float64) for array in inputs)))


def assert_matches(results, expected, dtype=BF16):
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_normwise(got, exact, dtype)
