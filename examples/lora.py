"""Low-rank adapters (LoRA) on every matrix of llama.py's layers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import llama
from jax import Array

import jaxops


@dataclasses.dataclass(frozen=True)
class Adapted:
    """Stands for `weight + down @ up`, which is never made while training."""

    weight: Any
    down: Array
    up: Array

    def __rmatmul__(self, x: Array) -> Array:
        return x @ self.weight + x @ self.down @ self.up


def _is_packed(node: Any) -> bool:
    return isinstance(node, jaxops.QuantizedArray)


def init(frozen: llama.Params, rank: int, key: Array) -> list[llama.Params]:
    """An adapter for each matrix, and None for each vector. They start at zero."""
    weights, structure = jax.tree.flatten(frozen["layers"], _is_packed)

    def adapter(weight: Any, key: Array) -> dict[str, Array] | None:
        if weight.ndim != 2:
            return None
        inputs, outputs = weight.shape
        return {
            "down": jax.random.normal(key, (inputs, rank)) / inputs**0.5,
            "up": jnp.zeros((rank, outputs)),
        }

    return jax.tree.unflatten(structure, map(adapter, weights, jax.random.split(key, len(weights))))


def adapted(adapters: list[llama.Params], frozen: llama.Params) -> llama.Params:
    def joined(weight: Any, adapter: dict[str, Array] | None) -> Any:
        return Adapted(weight, **adapter) if adapter else weight

    return frozen | {"layers": jax.tree.map(joined, frozen["layers"], adapters, is_leaf=_is_packed)}


def loss(config: llama.Config, adapters: list[llama.Params], frozen: llama.Params, tokens: Array) -> Array:
    return llama.loss(config, adapted(adapters, frozen), tokens)


def merged(leaf: Any) -> Array:
    """In float32. A quantised weight is merged as it was rounded, which is what the adapter learnt on."""
    if not isinstance(leaf, Adapted):
        return leaf.astype(jnp.float32)
    return jaxops.dequantize_weights(leaf.weight) + jnp.matmul(leaf.down, leaf.up, precision="highest")
