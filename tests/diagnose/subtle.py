"""Faults that are milder, or further from their symptoms, and that real models have had."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.diagnose.survey import Call, Case, cross_entropy

D, LENGTH, VOCABULARY = 32, 48, 64


def rms(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def attention(x, w):
    q, key, v = jnp.split(x @ w, 3, -1)
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), q @ key.mT / D**0.5, -jnp.inf)
    return jax.nn.softmax(scores) @ v


def feed_forward(x, up, down):
    return jax.nn.relu(x @ up) @ down


def language_model(draw, attend=attention, feed=feed_forward, head=lambda x, w: x @ w):
    """A ReLU transformer of three blocks, one of which has the given parts."""
    depth = draw.below(3)

    def loss(p, tokens):
        x = p["embedding"][tokens[:, :-1]]
        for place, (qkv, up, down) in enumerate(p["blocks"]):
            x += (attend if place == depth else attention)(rms(x), qkv)
            x += (feed if place == depth else feed_forward)(rms(x), up, down)
        return cross_entropy(head(rms(x), p["head"]), tokens[:, 1:])

    blocks = [(draw.weight(D, 3 * D), draw.weight(D, 2 * D), draw.weight(2 * D, D)) for _ in range(3)]
    p = {"embedding": draw.normal(VOCABULARY, D), "blocks": blocks, "head": draw.weight(D, VOCABULARY)}
    return Call(loss, p, draw.integers(VOCABULARY, 2, LENGTH + 1))


def scale_after_scores(draw, k):
    def attend(x, w):
        q, key, v = jnp.split(x @ (w * k), 3, -1)
        scores = q @ key.mT  # planted
        return jax.nn.softmax(scores / (k**2 * D**0.5)) @ v / k

    return language_model(draw, attend)


def shared_key_bias(draw, k):
    def attend(x, w):
        q, key, v = jnp.split(x @ w, 3, -1)
        scores = jnp.einsum("bqd,bkd->bqk", q, key + (k - 1))  # planted
        return jax.nn.softmax(scores / D**0.5) @ v

    return language_model(draw, attend)


def linear_attention(draw, k):
    def attend(x, w):
        q, key, v = jnp.split(x @ w, 3, -1)
        features = jnp.exp(key / 2) * k
        summary = features.mT @ v  # planted
        return jnp.tanh(q) @ (summary / features.sum(1)[..., None]) / 4

    return language_model(draw, attend)


def outlier_channel(draw, k):
    def feed(x, up, down):
        gains = jnp.ones(D).at[3].set(k)
        out = jax.nn.relu(x @ up) @ (down * gains)  # planted
        return out / gains

    return language_model(draw, feed=feed)


def saturating_overflow(draw, k):
    def feed(x, up, down):
        z = (x * k) @ (up * k)  # planted
        return jnp.tanh(jnp.clip(z / k**2, -4, 4)) @ down

    return language_model(draw, feed=feed)


def tiny_weights_and_gain(draw, k):
    def feed(x, up, down):
        z = x @ (up / k)  # planted
        return jax.nn.gelu(z * k) @ down

    return language_model(draw, feed=feed)


def two_lines(draw, k):
    shared = draw.weight(D, 2 * D) * (k - 1)

    def feed(x, up, down):
        first = x @ (shared + up)  # planted
        second = x @ shared  # planted
        return jax.nn.relu(first - second) @ down

    return language_model(draw, feed=feed)


def drifted_logits(draw, k):
    def head(x, w):
        return x @ (w + (k - 1) * w[:, :1])  # planted

    return language_model(draw, head=head)


def cold_head(draw, k):
    def head(x, w):
        logits = x @ w  # planted
        return logits / k

    return language_model(draw, head=head)


def in_every_layer(draw, k):
    def loss(p, x, y):
        for a, b in p[:-1]:
            x = jnp.tanh(x @ a - x @ b)  # planted
        return jnp.mean(jnp.square(x @ p[-1] - y))

    p = [(shared + draw.weight(D, D), shared) for shared in draw.weight(4, D, D) * k / 2]
    return Call(loss, [*p, draw.weight(D, 4)], draw.normal(64, D), draw.normal(64, 4))


def growing_state(draw, k):
    def loss(p, x):
        def step(h, _):
            return (h @ p["state"]) * k, None  # planted

        h, _ = lax.scan(step, jnp.tanh(x @ p["input"]), length=20)
        return jnp.mean(jnp.square(rms(h) @ p["head"] - 1))

    p = {"input": draw.weight(D, D), "state": jnp.linalg.qr(draw.weight(D, D))[0], "head": draw.weight(D, 4)}
    return Call(loss, p, draw.normal(16, D))


def small_residual(draw, k):
    def loss(p, x, y):
        h = jnp.tanh(x @ p[0])
        predicted = jnp.concatenate([h, jnp.full((len(h), 1), k)], 1) @ p[1]  # planted
        return jnp.mean(jnp.square(predicted - y))

    p = draw.weight(D, D), draw.weight(D + 1, 4).at[-1].set(1)
    return Call(loss, p, draw.normal(64, D), draw.normal(64, 4) + k)


def auxiliary_head(draw, k):
    def loss(p, x, labels):
        h = jax.nn.relu(jax.nn.relu(x @ p[0]) @ p[1])
        main = h @ p[2]
        auxiliary = h @ p[3]  # planted
        return cross_entropy(main, labels) + jnp.mean(auxiliary**2) / k

    return Call(loss, list(draw.weight(4, D, D)), draw.normal(64, D), draw.integers(D, 64))


def gradient_penalty(draw, k):
    def critic(p, x):
        z = (x * k) @ p[0]  # planted
        return (jnp.tanh(jnp.tanh(z / k) @ p[1]) @ p[2]).sum()

    def loss(p, x):
        return jnp.mean((jnp.linalg.norm(jax.grad(critic, 1)(p, x), axis=1) - 1) ** 2)

    return Call(loss, [*draw.weight(2, D, D), draw.weight(D, 1)], draw.normal(32, D))


CASES = [
    Case(scale_after_scores, 70, "overflow"),
    Case(shared_key_bias, 300, "rounding", dtype="bf16"),
    Case(linear_attention, 5000, "overflow"),
    Case(outlier_channel, 6e4, "overflow"),
    Case(saturating_overflow, 250, "overflow"),
    Case(tiny_weights_and_gain, 3e6, "underflow"),
    Case(two_lines, 100, "rounding", dtype="bf16"),
    Case(drifted_logits, 1000, "rounding"),
    Case(cold_head, 1e6, "underflow", "backward"),
    Case(in_every_layer, 80, "rounding", dtype="bf16"),
    Case(growing_state, 2, "overflow"),
    Case(small_residual, 300, "rounding", dtype="bf16"),
    Case(auxiliary_head, 1e6, "underflow", "backward"),
    Case(gradient_penalty, 1e5, "overflow"),
]
