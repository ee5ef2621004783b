"""ResNet-14 for 32x32 images, from Linen's own layers, in training mode."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

WIDTHS, CLASSES = (32, 32, 64, 64, 128, 128), 10
_conv = functools.partial(nn.Conv, kernel_size=(3, 3), padding=1, use_bias=False)
_norm = functools.partial(nn.BatchNorm, use_running_average=False)


class Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        stride = self.width // x.shape[-1]
        y = nn.relu(_norm()(_conv(self.width, strides=stride)(x)))
        y = _norm()(_conv(self.width)(y))
        if stride > 1:
            x = _norm()(_conv(self.width, kernel_size=(1, 1), padding=0, strides=stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.relu(_norm()(_conv(WIDTHS[0])(images)))
        for width in WIDTHS:
            x = Block(width)(x)
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def loss(statistics: Any, params: Any, batch: tuple[Array, Array]) -> Array:
    logits, _ = ResNet().apply({"params": params, "batch_stats": statistics}, batch[0], mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch[1]).mean()
