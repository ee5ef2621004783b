"""A small byte-level transformer in plain JAX. It computes in the dtype of its parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS, CONTEXT = 256, 128, 4, 384, 2, 64
Params = dict[str, Any]


def init(key: Array) -> Params:
    keys = iter(jax.random.split(key, 5 * LAYERS + 3))

    def dense(inputs: int, outputs: int, gain: float = 1) -> Params:
        w = jax.random.normal(next(keys), (inputs, outputs)) * gain / inputs**0.5
        return {"w": w, "bias": jnp.zeros(outputs)}

    def block() -> Params:
        return {
            "norms": [jnp.ones(WIDTH), jnp.ones(WIDTH)],
            "qkv": dense(WIDTH, 3 * WIDTH),
            "mix": dense(WIDTH, WIDTH, gain=0.5),
            "gate": dense(WIDTH, HIDDEN),
            "up": dense(WIDTH, HIDDEN),
            "down": dense(HIDDEN, WIDTH, gain=0.5),
        }

    return {
        "bytes": jax.random.normal(next(keys), (VOCABULARY, WIDTH)) * 0.3,
        "positions": jax.random.normal(next(keys), (CONTEXT, WIDTH)) * 0.3,
        "blocks": [block() for _ in range(LAYERS)],
        "head": dense(WIDTH, VOCABULARY, gain=0.1),
    }


def _embed(table: Array, text: Array) -> Array:
    sharding = jax.typeof(text).sharding
    return table.at[text].get(out_sharding=sharding.update(spec=jax.P(*sharding.spec, None)))


def _norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _attention(qkv: Array) -> Array:
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    return (weights.astype(v.dtype) @ v).transpose(0, 2, 1, 3).reshape(batch, length, WIDTH)


def _dense(layer: Params, x: Array) -> Array:
    return x @ layer["w"] + layer["bias"]


def loss(params: Params, text: Array) -> Array:
    """The mean cross-entropy of each next byte in [batch, CONTEXT + 1] of `text`."""
    x = _embed(params["bytes"], text[:, :-1]) + params["positions"]
    for block in params["blocks"]:
        x = x + _dense(block["mix"], _attention(_dense(block["qkv"], _norm(x) * block["norms"][0])))
        h = _norm(x) * block["norms"][1]
        gate = jax.nn.gelu(_dense(block["gate"], h), approximate=False)
        x = x + _dense(block["down"], gate * _dense(block["up"], h))
    logits = _dense(params["head"], _norm(x)).astype(jnp.float32)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(text[:, 1:], VOCABULARY)).sum(-1).mean()
