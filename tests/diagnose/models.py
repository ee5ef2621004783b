"""Whole models in plain JAX, each with one fault."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.diagnose.survey import Call, Case, cross_entropy

D, VOCABULARY = 24, 40


def norm(x, epsilon=1e-6):
    return jax.nn.standardize(x, epsilon=epsilon, algorithm="stable")


def one_large(draw, count, k):
    return jnp.ones(count).at[draw.below(count)].set(k)


def around(draw, layer, *shapes):
    """A classifier of a few SiLU layers, with `layer(h, *its weights)` added to the stream at some depth."""
    depth = draw.below(4)

    def loss(params, x, labels):
        for place, w in enumerate(params["stack"]):
            x = x + jax.nn.silu(jnp.dot(norm(x), w))
            x = x + layer(norm(x), *params["own"]) if place == depth else x
        return cross_entropy(jnp.dot(norm(x), params["head"]), labels)

    own = [draw.weight(*shape) for shape in shapes or [(D, D)]]
    params = {"stack": list(draw.weight(4, D, D)), "own": own, "head": draw.weight(D, 10)}
    return Call(loss, params, draw.normal(48, D), draw.integers(10, 48))


def recurrent(draw, k):
    def loss(p, tokens, gains):
        def step(h, inputs):
            x, gain = inputs
            gate = jax.nn.sigmoid(x @ p["gate"])
            drive = (gain * x) @ p["input"]  # planted
            h = gate * h + (1 - gate) * jnp.tanh(norm(drive) + h @ p["state"])
            return h, h

        _, states = lax.scan(step, jnp.zeros((6, D)), (p["embedding"][tokens[:-1]], gains))
        return cross_entropy(states @ p["embedding"].T / 2, tokens[1:])

    p = {name: draw.weight(D, D) for name in ("gate", "input", "state")}
    p["embedding"] = draw.normal(VOCABULARY, D)
    return Call(loss, p, draw.integers(VOCABULARY, 13, 6), gains=one_large(draw, 12, k))


def stacked_transformer(draw, k):
    gains = one_large(draw, 4, k)

    def loss(p, tokens, mask):
        @jax.checkpoint
        def block(x, inputs):
            w, gain = inputs
            q, key, v = (jnp.einsum("btd,de->bte", norm(x), m).reshape(4, 16, 2, -1) for m in w[:3])
            weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, key) / 3.5 + mask)
            x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) / 2
            hidden = jnp.square(jax.nn.relu(norm(x) @ (w[3] * gain)))
            out = hidden @ w[4]  # planted
            return x + out / gain**2 / 2, None

        x, _ = lax.scan(block, p["embedding"][tokens[:, :-1]], (p["blocks"], gains))
        return cross_entropy(norm(x) @ p["head"], tokens[:, 1:])

    p = {"embedding": draw.normal(VOCABULARY, D), "blocks": draw.weight(4, 5, D, D)}
    p["head"] = draw.weight(D, VOCABULARY)
    return Call(loss, p, draw.integers(VOCABULARY, 4, 17), np.triu(np.full((16, 16), -np.inf, "f"), 1))


def raw_pixels(draw, k):
    conv = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )

    def loss(p, images, labels):
        x = conv(images, p[0] / 3)  # planted
        x = jax.nn.relu(jax.nn.standardize(x, (1, 2, 3)))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = jax.nn.relu(conv(x, p[1] / 3))
        return cross_entropy(x.mean((1, 2)) @ p[2], labels)

    p = [draw.weight(3, 3, 3, 8), draw.weight(3, 3, 8, 16), draw.weight(16, 5)]
    return Call(loss, p, draw.normal(8, 8, 8, 3) * k, draw.integers(5, 8))


def experts(draw, k):
    offset = (k - 1) * draw.weight(D, D)

    def layer(h, router, experts):
        weights, chosen = lax.top_k(jax.nn.softmax(h @ router), 2)
        gates = (jax.nn.one_hot(chosen, 4) * weights[..., None]).sum(1)
        tuned = jnp.einsum("td,edf->tef", h, experts + offset)  # planted
        base = h @ offset  # planted
        return (gates[..., None] * jnp.tanh(tuned - base[:, None])).sum(1)

    return around(draw, layer, (D, 4), (4, D, D))


def faint_branch(draw, k):
    def adapter(h, w):
        update = h @ w  # planted
        return jnp.tanh(update) / k

    return around(draw, lambda h, w: lax.switch(jnp.int32(h.std() > 0), [lambda h, w: h, adapter], h, w))


def gradient_reversal(draw, k):
    @jax.custom_vjp
    def reverse(x):
        return x

    reverse.defvjp(lambda x: (x, None), lambda _, g: (-k * g,))

    def layer(h, w, v):
        features = h @ w  # planted
        return jnp.tanh(reverse(features)) @ v

    return around(draw, layer, (D, D), (D, D))


def straight_through(draw, k):
    @jax.custom_jvp
    def quantised(w):
        return jnp.round(w * 64 * k)

    quantised.defjvp(lambda primals, tangents: (quantised(*primals), tangents[0] * 64 * k))

    def layer(h, w):
        counts = jnp.matmul(h, quantised(w))  # planted
        return counts / (64 * k)

    return around(draw, layer)


def covariance(draw, k):
    def layer(h, w):
        x = h + (k - 1)
        moments = x.T @ x / len(x)  # planted
        centred = moments - jnp.outer(x.mean(0), x.mean(0))
        return (h @ centred) @ w

    return around(draw, layer)


def finite_difference(draw, k):
    def layer(h, w):
        step = jnp.roll(h, 1, 0) / k
        both = jnp.tanh(jnp.stack([h + step, h]) @ w)  # planted
        return (both[0] - both[1]) * k

    return around(draw, layer)


def common_cotangent(draw, k):
    def layer(h, w):
        z = h @ jnp.hstack([w[:, ::2], -w[:, ::2]])  # planted
        total = z.sum(1, keepdims=True)
        return z + k * (total - lax.stop_gradient(total)) * jnp.eye(1, D)

    return around(draw, layer)


def fourier_features(draw, k):
    frequencies = draw.normal(2, D) * k

    def loss(p, points, colours):
        angles = 2 * jnp.pi * points @ frequencies  # planted
        h = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        return jnp.mean((jax.nn.gelu(h @ p[0]) @ p[1] - colours) ** 2)

    p = draw.weight(2 * D, D), draw.weight(D, 3)
    return Call(loss, p, draw.normal(64, 2) / 8, draw.normal(64, 3))


def power_iteration(draw, k):
    def layer(h, w):
        def step(_, x):
            grown = (x * k) @ (w * k)  # planted
            return norm(grown)

        return lax.fori_loop(0, 3, jax.jit(step), h)

    return around(draw, layer)


def tiny_weights(draw, k):
    @jax.jit
    def layer(h, w):
        z = jnp.tensordot(h, w / k, 1)  # planted
        return norm(z, 1e-30)

    return around(draw, layer)


def weighted_loss(draw, k):
    def loss(p, x, *, targets, weight, metrics):
        for w in p[:-1]:
            x = jax.nn.elu(x @ w)
        predicted = x @ p[-1]  # planted
        errors = (predicted - targets) ** 2
        return weight * errors.mean(), {metrics: errors.max()}

    p = list(draw.weight(2 + draw.below(4), D, D))
    return Call(
        loss, p, draw.normal(32, D), has_aux=True, targets=draw.normal(32, D), weight=k, metrics="worst"
    )


def weighted_loss_again(draw, k):
    return weighted_loss(draw, k)


def our_mlp(draw, k):
    def layer(h, gate, up, down):
        out = jaxops.gated_mlp(h, gate, up * k, down)  # planted
        return out / k

    return around(draw, layer, (D, 32), (D, 32), (32, D))


def our_attention(draw, k):
    def layer(h, w):
        q, v = (h @ w).reshape(2, 24, 2, -1), h.reshape(2, 24, 2, -1)
        mixed = jaxops.dot_product_attention(q, v, v * k, is_causal=True)  # planted
        return jaxops.rms_norm(mixed.reshape(h.shape))

    return around(draw, layer)


def our_cross_entropy(draw, k):
    def loss(p, tokens):
        x = jaxops.layer_norm(p["embedding"][tokens[:-1]])
        x = jaxops.linear(x, p["dense"], activation="gelu")
        return jaxops.linear_cross_entropy(x * k, p["head"] / k, tokens[1:])  # planted

    p = {
        "embedding": draw.normal(VOCABULARY, D),
        "dense": draw.weight(D, D),
        "head": draw.weight(D, VOCABULARY),
    }
    return Call(loss, p, draw.integers(VOCABULARY, 65))


def swiglu_block(draw, k):
    def layer(h, gate, up, down):
        hidden = jax.nn.silu(h @ gate) * (h @ up)
        out = (hidden * k) @ down  # planted
        return out / k

    return around(draw, layer, (D, 32), (D, 32), (32, D))


CASES = [
    Case(recurrent, 1e5, "overflow"),
    Case(stacked_transformer, 300, "overflow"),
    Case(raw_pixels, 6e4, "overflow"),
    Case(experts, 100, "rounding", dtype="bf16"),
    Case(faint_branch, 1e6, "underflow", "backward"),
    Case(gradient_reversal, 1e-6, "underflow", "backward"),
    Case(straight_through, 1000, "overflow"),
    Case(covariance, 12, "rounding", dtype="bf16"),
    Case(finite_difference, 2000, "rounding"),
    Case(common_cotangent, 300, "rounding", "backward", "bf16"),
    Case(fourier_features, 200, "rounding", dtype="bf16", options={"low": ["matmul"]}),
    Case(power_iteration, 250, "overflow"),
    Case(tiny_weights, 1e7, "underflow"),
    Case(weighted_loss, 1e-6, "underflow", "backward"),
    Case(weighted_loss_again, 1e8, "overflow", "backward"),
    Case(our_mlp, 3e4, "overflow"),
    Case(our_attention, 1e5, "overflow"),
    Case(our_cross_entropy, 1e5, "overflow"),
    Case(swiglu_block, 1e5, "overflow", options={"fuse": True}),
]
