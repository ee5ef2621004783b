"""ViT-S/16, from Equinox's own layers. Like them, it is written for one example."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

WIDTH, HEADS, PATCH, CLASSES = 384, 6, 16, 1000


class Block(eqx.Module):
    norm_1: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    norm_2: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.norm_1, self.norm_2 = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[0])
        self.up = eqx.nn.Linear(WIDTH, 4 * WIDTH, key=keys[1])
        self.down = eqx.nn.Linear(4 * WIDTH, WIDTH, key=keys[2])

    def __call__(self, x: Array) -> Array:
        normed = jax.vmap(self.norm_1)(x)
        x = x + self.attention(normed, normed, normed)
        hidden = jax.nn.gelu(jax.vmap(self.up)(jax.vmap(self.norm_2)(x)), approximate=False)
        return x + jax.vmap(self.down)(hidden)


class ViT(eqx.Module):
    patches: eqx.nn.Conv2d
    first_token: Array
    positions: Array
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, layers: int, side: int, key: Array) -> None:
        keys = jax.random.split(key, layers + 4)
        self.patches = eqx.nn.Conv2d(3, WIDTH, PATCH, PATCH, key=keys[0])
        self.first_token = 0.02 * jax.random.normal(keys[1], (1, WIDTH))
        self.positions = 0.02 * jax.random.normal(keys[2], ((side // PATCH) ** 2 + 1, WIDTH))
        self.blocks = [Block(key) for key in keys[4:]]
        self.norm, self.head = eqx.nn.LayerNorm(WIDTH), eqx.nn.Linear(WIDTH, CLASSES, key=keys[3])

    def __call__(self, image: Array) -> Array:
        x = jnp.concatenate([self.first_token, self.patches(image).reshape(WIDTH, -1).T]) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[0]))


def loss(static: ViT, params: ViT, batch: tuple[Array, Array]) -> Array:
    logits = jax.vmap(eqx.combine(params, static))(batch[0]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
