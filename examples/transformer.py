"""A small byte-level transformer with float32 weights, written once for jaxops and for plain JAX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS, CONTEXT = 256, 128, 4, 512, 2, 64
Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class PlainOps:
    policy: jaxops.Policy

    def dense(self, layer: Params, x: Array, activation: str | None = None, out_dtype: Any = None) -> Array:
        x, w, bias = self.policy.cast_to_compute((x, layer["w"], layer["bias"]))
        z = jnp.matmul(x, w, preferred_element_type=out_dtype) + bias
        return jax.nn.gelu(z, approximate=False) if activation else z


class FusedOps(PlainOps):
    def dense(self, layer: Params, x: Array, activation: str | None = None, out_dtype: Any = None) -> Array:
        return jaxops.linear(
            x, layer["w"], layer["bias"], activation=activation, policy=self.policy, out_dtype=out_dtype
        )


def init(key: Array) -> Params:
    keys = iter(jax.random.split(key, 4 * LAYERS + 3))

    def dense(inputs: int, outputs: int, gain: float = 1) -> Params:
        w = jax.random.normal(next(keys), (inputs, outputs)) * gain / inputs**0.5
        return {"w": w, "bias": jnp.zeros(outputs)}

    def block() -> Params:
        return {
            "qkv": dense(WIDTH, 3 * WIDTH),
            "mix": dense(WIDTH, WIDTH, gain=0.5),
            "up": dense(WIDTH, HIDDEN),
            "down": dense(HIDDEN, WIDTH, gain=0.5),
        }

    return {
        "bytes": jax.random.normal(next(keys), (VOCABULARY, WIDTH)) * 0.3,
        "positions": jax.random.normal(next(keys), (CONTEXT, WIDTH)) * 0.3,
        "blocks": [block() for _ in range(LAYERS)],
        "head": dense(WIDTH, VOCABULARY, gain=0.1),
    }


def _norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _attention(qkv: Array) -> Array:
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    return (weights.astype(v.dtype) @ v).transpose(0, 2, 1, 3).reshape(batch, length, WIDTH)


def loss(ops: PlainOps, params: Params, text: Array) -> Array:
    """The mean cross-entropy of each next byte, for `text` of shape [batch, CONTEXT + 1]."""
    x = ops.policy.cast_to_compute(params["bytes"][text[:, :-1]] + params["positions"])
    for block in params["blocks"]:
        x += ops.dense(block["mix"], _attention(ops.dense(block["qkv"], _norm(x))))
        x += ops.dense(block["down"], ops.dense(block["up"], _norm(x), activation="gelu"))
    logits = ops.dense(params["head"], _norm(x), out_dtype=jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), text[:, 1:, None], -1).mean()
