"""Faulty layers, from `(w, h, k)` to a new `h`. A host puts one at a random depth among sound layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.diagnose.survey import Call, Case, cross_entropy

ROWS, WIDTH, CLASSES = 32, 32, 8


def large_result(w, h, k):
    z = (h * k) @ (w * k)  # planted
    return z / k**2


def large_operand(w, h, k):
    features = jnp.exp(jnp.tanh(h) * np.log(k + 1))
    z = features @ w  # planted
    return z / features.mean(-1, keepdims=True)


def large_scores(w, h, k):
    """Autocast keeps these scores in float32, as a router's. Their gradient is as small as they are large."""
    q = h @ w
    scores = (q * k) @ (h * k).T  # planted
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(h), dtype=bool), scores / (6 * k**2), -jnp.inf))
    return weights @ h


def large_convolution(w, h, k):
    kernel = jnp.stack([w, w.T, -w]) * k
    layout = ("NWC", "WIO", "NWC")
    z = lax.conv_general_dilated(h[None] * k, kernel, (1,), "SAME", dimension_numbers=layout)  # planted
    return z[0] / (2 * k**2)


def large_in_our_op(w, h, k):
    z = jaxops.linear(h * k, w, activation="relu")  # planted
    return z / k


@jax.custom_jvp
def _scaled_product(w, h, k):
    return (h * k) @ (w * k) / k**2  # planted


@_scaled_product.defjvp
def _(primals, tangents):
    return _scaled_product(*primals), tangents[1] @ primals[0] + primals[1] @ tangents[0]


def large_in_a_custom_jvp(w, h, k):
    return _scaled_product(w, h, k)


def small_operand(w, h, k):
    faint = h / k
    z = faint @ w  # planted
    return z * lax.rsqrt(jnp.mean(z**2) + 1e-30)


def small_gradient(w, h, k):
    z = h @ w  # planted
    return h + z / k


def large_gradient(w, h, k):
    z = (h / k**0.5) @ (w / k**0.5)  # planted
    return z * k * 1e2


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _with_own_backward(w, h, k):
    return h @ w


def _own_backward(k, saved, cotangent):
    w, h = saved
    back = (cotangent * k) @ w.T  # planted
    return h.T @ cotangent, back / k


_with_own_backward.defvjp(lambda w, h, k: (h @ w, (w, h)), _own_backward)


def in_a_backward_rule(w, h, k):
    return _with_own_backward(w, h, k)


def difference_of_products(w, h, k):
    shared = k * jnp.cos(jnp.arange(WIDTH**2.0)).reshape(WIDTH, WIDTH) / WIDTH
    return h @ (shared + w) - h @ shared  # planted


def squared_distances(w, h, k):
    points, centres = h + (k - 1), w + (k - 1)
    cross = points @ centres.T  # planted
    distances = (points**2).sum(-1, keepdims=True) + (centres**2).sum(-1) - 2 * cross
    return (distances - distances.mean(-1, keepdims=True)) / 2


def large_mean(w, h, k):
    z = (h + k) @ w  # planted
    return z - z.mean(0)


def high_frequency(w, h, k):
    phases = h @ lax.stop_gradient(w) + 20 * (k - 1)  # Sound: the sum is float32.
    angles = phases @ jnp.eye(WIDTH)  # planted
    return jnp.sin(angles) @ w


def squares_in_half(w, h, k):
    z = (h @ w) * k
    squares = z * z  # planted
    return z * lax.rsqrt(squares.mean(-1, keepdims=True))


def _dense(w, h):
    return jnp.tanh(h @ w)


def _block(w, h):
    return h + jax.nn.gelu(jax.nn.standardize(h) @ w) / 2


def _attention(w, h):
    x = jax.nn.standardize(h)
    scores = jnp.where(jnp.tri(len(h), dtype=bool), (x @ w) @ x.T / WIDTH**0.5, -jnp.inf)
    return h + jax.nn.softmax(scores) @ x / 2


def _rectified(w, h):
    return jax.nn.relu(h @ w) * 1.4


def _in_turn(sound, wrap=lambda layer: layer):
    def host(fault, depth, weights, h):
        for place, w in enumerate(weights):
            with jax.named_scope(f"layer{place}"):
                h = wrap(fault)(w, h) if place == depth else wrap(sound)(w, h)
        return h

    return host


def _scanned(fault, depth, weights, h):
    def step(h, inputs):
        place, w = inputs
        return lax.cond(place == depth, fault, _block, w, h), None

    return lax.scan(step, h, (jnp.arange(len(weights)), jnp.stack(weights)))[0]


HOSTS = {
    "mlp": _in_turn(_dense),
    "relu": _in_turn(_rectified),
    "residual": _in_turn(_block),
    "attention": _in_turn(_attention),
    "jit": _in_turn(_block, jax.jit),
    "checkpoint": _in_turn(_dense, jax.checkpoint),
    "scan": _scanned,
}


def _case(fault, k, kind, direction, host, dtype="f16", options=None):
    def model(draw, k):
        count = 3 + draw.below(4)
        depth = draw.below(count)

        def loss(params, x, labels):
            h = HOSTS[host](lambda w, h: fault(w, h, k), depth, params["layers"], x)
            return cross_entropy(jax.nn.standardize(h) @ params["head"], labels)

        params = {"layers": list(draw.weight(count, WIDTH, WIDTH)), "head": draw.weight(WIDTH, CLASSES)}
        return Call(loss, params, draw.normal(ROWS, WIDTH), draw.integers(CLASSES, ROWS))

    model.__name__ = f"{fault.__name__}-{host}"
    return Case(model, k, kind, direction, dtype, options or {})


FUSED = {"fuse": True}
# Without it, autocast keeps distances and phases in float32, and those faults never happen.
ALL_LOW = {"low": ["matmul"]}
CASES = [
    _case(large_result, 600, "overflow", "forward", "mlp"),
    _case(large_result, 600, "overflow", "forward", "scan"),
    _case(large_operand, 1e7, "overflow", "forward", "residual", options=FUSED),
    _case(large_operand, 1e7, "overflow", "forward", "jit"),
    _case(large_scores, 200, "underflow", "backward", "attention"),
    _case(large_convolution, 500, "overflow", "forward", "relu"),
    _case(large_in_our_op, 1e6, "overflow", "forward", "checkpoint"),
    _case(large_in_a_custom_jvp, 600, "overflow", "forward", "residual"),
    _case(squares_in_half, 300, "overflow", "forward", "mlp", options={"level": "O2"}),
    _case(in_a_backward_rule, 1e9, "overflow", "backward", "mlp"),
    _case(large_gradient, 1e7, "overflow", "backward", "residual"),
    _case(small_operand, 1e8, "underflow", "forward", "residual"),
    _case(small_operand, 1e8, "underflow", "forward", "scan"),
    _case(small_gradient, 1e7, "underflow", "backward", "mlp"),
    _case(small_gradient, 1e6, "underflow", "backward", "attention", options=FUSED),
    _case(small_gradient, 1e8, "underflow", "backward", "scan"),
    _case(in_a_backward_rule, 1e-6, "underflow", "backward", "jit"),
    _case(difference_of_products, 300, "rounding", "forward", "mlp", "bf16"),
    _case(difference_of_products, 3000, "rounding", "forward", "scan"),
    _case(difference_of_products, 500, "rounding", "forward", "relu", "bf16", FUSED),
    _case(squared_distances, 8, "rounding", "forward", "residual", "bf16", ALL_LOW),
    _case(squared_distances, 20, "rounding", "forward", "checkpoint", options=ALL_LOW),
    _case(large_mean, 200, "rounding", "forward", "attention", "bf16"),
    _case(large_mean, 1000, "rounding", "forward", "jit"),
    _case(high_frequency, 10, "rounding", "forward", "mlp", "bf16", ALL_LOW),
]
