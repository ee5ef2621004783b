"""What fusion must find, and near misses that it must leave."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.nn import gelu, relu, sigmoid, silu

import jaxops
from tests.constants import BF16, F16, F32
from tests.fusion.support import assert_same_in_float32, fused, fusing, inputs_of
from tests.support import assert_tracks_float32

pytestmark = pytest.mark.filterwarnings("ignore:autocast runs none")


def tanh_gelu(z, half=0.5, cubic=0.044715):
    return half * z * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (z + cubic * z * z * z)))


@jax.custom_jvp
def straight_through(z):
    return jnp.maximum(z, 0)


straight_through.defjvp(lambda zs, dzs: (straight_through(*zs), dzs[0]))


def impostor():
    def silu(z):
        return z * jnp.tanh(z)

    return jax.jit(silu)


SPELLINGS = {
    "relu": (relu, "relu"),
    "relu squared": (lambda z: relu(z) ** 2, "squared_relu"),
    "square of a maximum": (lambda z: jnp.square(jnp.maximum(0, z)), "squared_relu"),
    "sigmoid": (sigmoid, "sigmoid"),
    "silu": (silu, "silu"),
    "silu by hand": (lambda z: sigmoid(z) * z, "silu"),
    "gelu": (functools.partial(gelu, approximate=False), "gelu"),
    "gelu by erf": (lambda z: 0.5 * z * (1 + lax.erf(z / math.sqrt(2))), "gelu"),
    "gelu by erf, regrouped": (lambda z: (lax.erf(0.7071068 * z) * 0.5 + 0.5) * z, "gelu"),
    "tanh gelu": (gelu, "gelu_tanh"),
    "tanh gelu by hand": (tanh_gelu, "gelu_tanh"),
    "tanh gelu with a traced constant": (
        lambda z: z * 0.5 * (1.0 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (z + 0.044715 * jnp.power(z, 3.0)))),
        "gelu_tanh",
    ),
    "maximum, whose slope at 0 is 0.5": (lambda z: jnp.maximum(z, 0), None),
    "relu6": (jax.nn.relu6, None),
    "leaky relu": (jax.nn.leaky_relu, None),
    "relu with another rule": (straight_through, None),
    "another function called silu": (impostor(), None),
    "quick gelu": (lambda z: z * sigmoid(1.702 * z), None),
    "tanh gelu with another cubic": (functools.partial(tanh_gelu, cubic=0.0455), None),
    "tanh gelu with another scale": (functools.partial(tanh_gelu, half=0.505), None),
    "erf without its scale": (lambda z: 0.5 * z * (1 + lax.erf(z)), None),
    "silu with a stopped gradient": (lambda z: z * lax.stop_gradient(sigmoid(z)), None),
    "silu through float16": (lambda z: silu(z.astype(F16)).astype(z.dtype), None),
    "silu after a cancelled shift": (lambda z: silu(z + 1e4 - 1e4), None),
    "tanh": (jnp.tanh, None),
}


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_activations(spelling, dtype):
    activate, name = SPELLINGS[spelling]
    expected = f"linear bias {name}" if name else "linear bias"
    assert fused(lambda x, w, b: activate(x @ w + b), dtype=dtype) == [expected]
    if name:
        assert fused(lambda x, y: y * activate(x), dtype=dtype) == [f"gated {name}"]
        assert fused(lambda x, w, u, d: (activate(x @ w) * (x @ u)) @ d, dtype=dtype) == [f"gated_mlp {name}"]


@pytest.mark.parametrize("policy", ["c=bf16", "c=f32"])
def test_an_activation_in_float32_between_casts(policy):
    def widely(z):
        return silu(z.astype(F32)).astype(z.dtype)

    for fn, expected in [
        (lambda x, w, b: widely(x @ w + b), "linear bias silu"),
        (lambda x, y: widely(x) * y, "gated silu"),
        (lambda x, w, u, d: (widely(x @ w) * (x @ u)) @ d, "gated_mlp silu"),
        (
            lambda x, w, u, d: gating(*((x @ v).astype(F32) for v in (w, u))).astype(x.dtype) @ d,
            "gated_mlp silu",
        ),
    ]:
        inputs = inputs_of(fn, BF16)
        assert fused(fn, BF16, policy=policy) == [expected]
        got = fusing(fn, policy=policy)(*inputs)
        assert got.dtype == BF16
        assert_tracks_float32(got.astype(F32), fn(*(x.astype(F32) for x in inputs)))


def test_each_spelling_keeps_its_values():
    def fn(x, w):
        return [activate(3 * x @ w) for activate, name in SPELLINGS.values() if name]

    with jaxops.config(implementation="ffi"):
        assert_same_in_float32(fn, transform=jax.jit)


def mlp(x, w, u, d):
    return (silu(x @ w) * (x @ u)) @ d


def gating(gate, up):
    return silu(gate) * up


def per_example(fn):
    """As Equinox does it."""
    return jax.vmap(jax.vmap(fn))


def shared(index):
    """A gated MLP that also returns one of its intermediates."""

    def fn(x, w, u, d):
        steps = [gate := x @ w, up := x @ u, activated := silu(gate), hidden := activated * up]
        return hidden @ d, steps[index]

    return fn


def with_users(x, w, b):
    """The product has a second user, and so has a step of its own activation."""
    product, z = x @ w, x @ -w
    return relu(product + b), product, z * (factor := sigmoid(z)), factor


def in_float32(fn):
    return jaxops.full_precision()(fn)


MLP, APART = ["gated_mlp silu"], ["gated silu", "linear", "linear", "linear"]
# Each function, and what must be fused in it.
CASES = {
    "bias first": (lambda x, w, b: gelu(b + x @ w), ["linear bias gelu_tanh"]),
    "a transposed weight": (lambda x, wt, b: relu(x @ wt.T + b), ["linear bias relu"]),
    "a transposed input": (lambda m, w, b: jnp.einsum("km,kn->mn", m.T, w) + b, ["linear bias"]),
    "einsum": (lambda x, wt: silu(jnp.einsum("nk,btk->tnb", wt, x)), ["linear silu"]),
    "a middle axis": (lambda x, w: jnp.einsum("bkt,kn->btn", x.mT, w), ["linear"]),
    "columns as examples": (lambda wt, m, b: relu(wt @ m.T + b[:, None]), ["linear bias relu"]),
    "a vector": (lambda wt, v, b: silu(wt @ v + b), ["linear bias silu"]),
    "flattened rows": (
        lambda x, w, b: relu((x.reshape(6, 4) @ w).reshape(2, 3, 6) + b),
        ["linear bias relu"],
    ),
    "a broadcast bias": (lambda x, w, b: x @ w + jnp.broadcast_to(b, (2, 3, 6)), ["linear bias"]),
    "into heads": (
        lambda x, heads: jnp.einsum("btk,khd->bhtd", x, heads) + heads[0][:, None],
        ["linear bias"],
    ),
    "out of heads": (lambda heads, m: jnp.einsum("khd,dhn->kn", heads, heads.T), ["linear"]),
    "a vmapped layer": (
        lambda x, wt, b: per_example(lambda v: gelu(wt @ v + b))(x),
        ["linear bias gelu_tanh"],
    ),
    "glu": (lambda x, w: jax.nn.glu(x @ w), ["gated sigmoid", "linear"]),
    "mlp": (mlp, MLP),
    "mlp, up first": (lambda x, w, u, d: ((x @ u) * silu(x @ w)) @ d, MLP),
    "mlp, regrouped": (lambda x, w, u, d: ((x @ u) * (z := x @ w) * jax.nn.sigmoid(z)) @ d, MLP),
    "mlp, mixed storage": (lambda x, wt, u, dt: mlp(x, wt.T, u, dt.T), MLP),
    "mlp, vmapped": (lambda x, wt, ut, dt: per_example(lambda v: dt @ (silu(wt @ v) * (ut @ v)))(x), MLP),
    "mlp, vmapped with biases": (
        lambda x, wt, ut, dt, b, c, e: per_example(lambda v: dt @ (silu(wt @ v + b) * (ut @ v + c)) + e)(x),
        ["gated_mlp bias silu"],
    ),
    "mlp, each layer flattening": (
        lambda x, w, u, d: (
            (silu((x.reshape(6, 4) @ w).reshape(3, 2, 6)) * (x.reshape(6, 4) @ u).reshape(3, 2, 6)) @ d
        ),
        MLP,
    ),
    "two operands with three axes": (lambda x, y: jnp.einsum("akb,ckd->abcd", x, y), ["linear"]),
    "mlp, stacked": (
        lambda x, wt, ut, d: (
            (silu((z := jnp.einsum("btk,nfk->btnf", x, jnp.stack([wt, ut])))[..., 0, :]) * z[..., 1, :]) @ d
        ),
        MLP,
    ),
    "mlp, stacked first": (
        lambda x, w, u, d: gating(*jnp.einsum("btk,nkf->nbtf", x, jnp.stack([w, u]))) @ d,
        MLP,
    ),
    "mlp, stacked in the middle": (
        lambda x, w, u, d: gating(*jnp.unstack(jnp.tensordot(x, jnp.stack([w, u], 1), 1), axis=-2)) @ d,
        MLP,
    ),
    "mlp, stacked and taken": (
        lambda x, w, u, d: (
            gating((z := jnp.tensordot(x, jnp.stack([w, u], 1), 1)).take(0, 2), z.take(-1, 2)) @ d
        ),
        MLP,
    ),
    "mlp, split": (lambda x, w, u, d: gating(*jnp.split(x @ jnp.hstack([w, u]), 2, -1)) @ d, MLP),
    "mlp, split with a bias": (
        lambda x, w, u, b, c, d: (
            gating(*jnp.split(x @ jnp.hstack([w, u]) + jnp.hstack([b, c]), 2, -1)[::-1]) @ d
        ),
        ["gated_mlp bias silu"],
    ),
    "mlp, interleaved": (
        lambda x, w, u, d: gating((z := x @ jnp.hstack([w, u]))[..., ::2], z[..., 1::2]) @ d,
        MLP,
    ),
    "mlp, by glu": (lambda x, w, u, d: jax.nn.glu(x @ jnp.hstack([w, u])) @ d, ["gated_mlp sigmoid"]),
    "mlp with names": (
        lambda x, w, u, d: checkpoint_name(gating(checkpoint_name(x @ w, "gate"), x @ u), "hidden") @ d,
        MLP,
    ),
    "a name before the activation": (
        lambda x, w, b: relu(checkpoint_name(x @ w, "z") + b),
        ["linear bias relu"],
    ),
    "mlp, then an activation": (lambda x, w, u, d: relu(mlp(x, w, u, d)), MLP),
    "mlp with an unused intermediate": (
        lambda x, w, u, d: (jnp.sin(gate := x @ w), (silu(gate) * (x @ u)) @ d)[1],
        MLP,
    ),
}
NEAR_MISSES = {
    "the gate is returned": (shared(0), APART),
    "up is returned": (shared(1), APART),
    "the activation is returned": (shared(2), ["linear", "linear", "linear silu"]),
    "their product is returned": (shared(3), APART),
    "other users": (with_users, ["linear", "linear"]),
    "two inputs": (lambda x, y, w, u, d: (silu(x @ w) * (y @ u)) @ d, APART),
    "one projection twice": (lambda x, w, d: (silu(z := x @ w) * z) @ d, ["linear", "linear"]),
    "a sum for a product": (
        lambda x, w, u, d: (silu(x @ w) + x @ u) @ d,
        ["linear", "linear", "linear silu"],
    ),
    "a scale in between": (lambda x, w, u, d: (silu(x @ w) * (x @ u) * 2) @ d, APART),
    "down sums the rows": (lambda m, w, u: (silu(m @ w) * (m @ u)).T @ m, APART),
    "up is transposed": (lambda square, w: (silu(square @ square) * (square @ square).T) @ w, APART),
    "a broadcast up": (lambda x, v: silu(x) * v, []),
    "a bias for each row": (lambda x, square, v: relu(x.mT @ square[:3] + v[:, None]), ["linear"]),
    "a residual": (lambda x, square: relu(x @ square + x), ["linear"]),
    "a scalar": (lambda x, w: relu(x @ w + 1), ["linear"]),
    "a subtracted bias": (lambda x, w, b: relu(x @ w - b), ["linear"]),
    "two biases": (lambda x, w, b, c: relu(x @ w + b + c), ["linear bias"]),
    "a bias after the activation": (lambda x, w, b: relu(x @ w) + b, ["linear relu"]),
    "a reshape across features": (lambda x, w, v: (x @ w).reshape(9, 4) + v, ["linear"]),
    "a cast in between": (lambda x, w: relu((x @ w).astype(F16).astype(F32)), ["linear"]),
    "a batch of matrices": (lambda x, y: relu(x @ y.mT), ["linear"]),
    "two batch axes": (lambda x, y: relu(jnp.stack([x, y]) @ jnp.stack([y, x]).mT), []),
    "an outer product": (lambda m, v: lax.dot_general(m, v, (((), ()), ((), ()))), []),
    "a dot algorithm": (lambda x, w: jnp.matmul(x, w, precision="F32_F32_F32"), []),
    "a complex product": (lambda x, w: ((x * 1j) @ (w * 1j)).real, []),
    "an integer product": (lambda x, w: x.astype(int) @ w.astype(int) + x[..., :1], []),
    "a region in full precision": (in_float32(mlp), []),
    "an activation in full precision": (
        lambda x, w, u, d: (in_float32(silu)(x @ w) * (x @ u)) @ d,
        ["linear"] * 3,
    ),
    "a bias in full precision": (lambda x, w, b: in_float32(jnp.add)(x @ w, b), ["linear"]),
}


@pytest.mark.parametrize("case", CASES | NEAR_MISSES)
def test_what_is_fused(case):
    fn, expected = (CASES | NEAR_MISSES)[case]
    assert fused(fn) == expected


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_kept(case):
    with jaxops.config(implementation="ffi"):
        assert_same_in_float32(CASES[case][0])


@pytest.mark.long
@pytest.mark.parametrize("case", [case for case, (_, parts) in NEAR_MISSES.items() if parts])
def test_a_partly_fused_function_keeps_its_values(case):
    with jaxops.config(implementation="ffi"):
        assert_same_in_float32(NEAR_MISSES[case][0], transform=jax.jit)
