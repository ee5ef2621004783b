"""A small byte-level transformer, written once for jaxops and for plain JAX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS, CONTEXT = 256, 128, 4, 384, 2, 64
DROPOUT = 0.05
Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class PlainOps:
    policy: jaxops.Policy

    def dense(self, layer: Params, x: Array, out_dtype: Any = None) -> Array:
        x, w, bias = self.policy.cast_to_compute((x, layer["w"], layer["bias"]))
        return jnp.matmul(x, w, preferred_element_type=out_dtype) + bias

    def geglu(self, gate: Array, up: Array) -> Array:
        return jax.nn.gelu(gate, approximate=False) * up

    def add(self, x: Array, y: Array) -> Array:
        return x + y.astype(x.dtype)

    def multiply(self, x: Array, y: Array) -> Array:
        return x * y.astype(x.dtype)

    def dropout(self, x: Array, key: Array) -> Array:
        return jnp.where(
            jax.random.bernoulli(key, 1 - DROPOUT, x.shape, out_sharding=jax.typeof(x).sharding),
            x / (1 - DROPOUT),
            0,
        )


class FusedOps(PlainOps):
    def dense(self, layer: Params, x: Array, out_dtype: Any = None) -> Array:
        return jaxops.linear(x, layer["w"], layer["bias"], policy=self.policy, out_dtype=out_dtype)

    def geglu(self, gate: Array, up: Array) -> Array:
        return jaxops.geglu(gate, up)

    def add(self, x: Array, y: Array) -> Array:
        return jaxops.add(x, y, out_dtype=x.dtype)

    def multiply(self, x: Array, y: Array) -> Array:
        return jaxops.multiply(x, y, out_dtype=x.dtype)

    def dropout(self, x: Array, key: Array) -> Array:
        return jaxops.dropout(x, DROPOUT, key=key)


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
    return table.at[text].get(out_sharding=jax.P(*jax.typeof(text).sharding.spec, None))


def _norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _attention(qkv: Array) -> Array:
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    return (weights.astype(v.dtype) @ v).transpose(0, 2, 1, 3).reshape(batch, length, WIDTH)


def loss(ops: PlainOps, params: Params, text: Array, key: Array | None = None) -> Array:
    """The mean cross-entropy of each next byte in [batch, CONTEXT + 1] of `text`. Training has a key."""

    def residual(x: Array, branch: Array, index: int) -> Array:
        return ops.add(x, branch if key is None else ops.dropout(branch, jax.random.fold_in(key, index)))

    x = ops.add(ops.policy.cast_to_compute(_embed(params["bytes"], text[:, :-1])), params["positions"])
    for depth, block in enumerate(params["blocks"]):
        h = ops.multiply(_norm(x), block["norms"][0])
        x = residual(x, ops.dense(block["mix"], _attention(ops.dense(block["qkv"], h))), 2 * depth)
        h = ops.multiply(_norm(x), block["norms"][1])
        h = ops.geglu(ops.dense(block["gate"], h), ops.dense(block["up"], h))
        x = residual(x, ops.dense(block["down"], h), 2 * depth + 1)
    logits = ops.dense(params["head"], _norm(x), out_dtype=jnp.float32)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(text[:, 1:], VOCABULARY)).sum(-1).mean()
