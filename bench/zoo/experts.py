"""Layers of a mixture of experts in plain JAX, with tokens sorted by expert as in MaxText."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

Layer = dict[str, Array]
CHOSEN = 2


def init(key: Array, layers: int, experts: int, width: int, hidden: int) -> list[Layer]:
    shapes = {"router": (width, experts), "down": (experts, hidden, width)}
    shapes |= dict.fromkeys(("gate", "up"), (experts, width, hidden))
    return [
        {
            name: jax.random.normal(own, shape) * shape[-2] ** -0.5
            for (name, shape), own in zip(shapes.items(), keys, strict=True)
        }
        for keys in jax.random.split(key, (layers, len(shapes)))
    ]


def mixture(layer: Layer, x: Array) -> Array:
    logits, experts = lax.top_k((x @ layer["router"]).astype(jnp.float32), CHOSEN)
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=len(layer["gate"]))
    rows = x[order // CHOSEN]
    gate, up = (lax.ragged_dot(rows, layer[name], sizes) for name in ("gate", "up"))
    out = lax.ragged_dot(jax.nn.silu(gate) * up, layer["down"], sizes)[jnp.argsort(order)]
    return (out.reshape(len(x), CHOSEN, -1) * jax.nn.softmax(logits)[..., None].astype(out.dtype)).sum(1)


def loss(layers: Sequence[Layer], x: Array) -> Array:
    for layer in layers:
        x = x + mixture(layer, x)
    return jnp.square(x.astype(jnp.float32)).mean()
