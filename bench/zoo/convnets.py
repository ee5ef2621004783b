"""Convolutional nets in training mode, from Linen's own layers. Each is written once, for any `Layers`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

CLASSES = 10


class Layers:
    relu, silu = staticmethod(nn.relu), staticmethod(nn.silu)

    def width(self, x: Any) -> int:
        return x.shape[-1]

    def conv(
        self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Any:
        return nn.Conv(width, (size, size), stride, size // 2, feature_group_count=groups, use_bias=bias)(x)

    def batch_norm(self, x: Any, scale: float = 1, bias: float = 0) -> Any:
        constant = nn.initializers.constant
        return nn.BatchNorm(False, scale_init=constant(scale), bias_init=constant(bias))(x)

    def group_norm(self, x: Any) -> Any:
        return nn.GroupNorm(32)(x)

    def max_pool(self, x: Any) -> Any:
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    def doubled(self, x: Any) -> Any:
        return x.repeat(2, 1).repeat(2, 2)

    def joined(self, x: Any, y: Any) -> Any:
        return jnp.concatenate([x, y], -1)

    def classified(self, x: Any, labels: Any) -> Any:
        logits = nn.Dense(CLASSES)(x.mean((1, 2))).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def squared_error(self, x: Any, y: Any) -> Any:
        return jnp.square(x.astype(jnp.float32) - y).mean()


Net = Callable[[Layers, Any, Any], Any]


def resnet14(do: Layers, images: Any, labels: Any) -> Any:
    x = do.relu(do.batch_norm(do.conv(images, 32, 3)))
    for width in (32, 32, 64, 64, 128, 128):
        stride = width // do.width(x)
        y = do.relu(do.batch_norm(do.conv(x, width, 3, stride)))
        y = do.batch_norm(do.conv(y, width, 3))
        x = do.relu(y + (do.batch_norm(do.conv(x, width, 1, stride)) if stride > 1 else x))
    return do.classified(x, labels)


def resnet50(do: Layers, images: Any, labels: Any) -> Any:
    x = do.max_pool(do.relu(do.batch_norm(do.conv(images, 64, 7, 2))))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = do.relu(do.batch_norm(do.conv(x, width, 1)))
            y = do.relu(do.batch_norm(do.conv(y, width, 3, stride)))
            y = do.batch_norm(do.conv(y, 4 * width, 1), scale=0)
            x = do.relu(y + (x if block else do.batch_norm(do.conv(x, 4 * width, 1, stride))))
    return do.classified(x, labels)


def mobilenet(do: Layers, images: Any, labels: Any) -> Any:
    """The first MobileNet. With biases of 0, rounding changes its first gradient too much to compare."""
    x = do.relu(do.batch_norm(do.conv(images, 32, 3, 2), bias=2))
    for width in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = width // do.width(x) if width > 64 else 1
        x = do.relu(do.batch_norm(do.conv(x, do.width(x), 3, stride, do.width(x)), bias=2))
        x = do.relu(do.batch_norm(do.conv(x, width, 1), bias=2))
    return do.classified(x, labels)


def unet(do: Layers, images: Any, labels: Any) -> Any:
    """With the blocks of a diffusion model. It learns to return its input."""

    def block(x: Any, width: int) -> Any:
        y = do.conv(do.silu(do.group_norm(x)), width, 3, bias=True)
        y = do.conv(do.silu(do.group_norm(y)), width, 3, bias=True)
        return y + (x if do.width(x) == width else do.conv(x, width, 1, bias=True))

    x, skipped = do.conv(images, 64, 3, bias=True), []
    for width in (64, 128):
        skipped.append(block(x, width))
        x = do.conv(skipped[-1], width, 3, 2, bias=True)
    x = block(x, 256)
    for earlier in reversed(skipped):
        x = block(do.joined(do.doubled(x), earlier), do.width(earlier))
    return do.squared_error(do.conv(do.silu(do.group_norm(x)), 3, 3, bias=True), images)


class _Module(nn.Module):
    net: Net

    @nn.compact
    def __call__(self, batch: tuple[Array, Array]) -> Array:
        return self.net(Layers(), *batch)


def init(net: Net, batch: tuple[Array, Array]) -> tuple[Callable[[Any, Any], Array], Any]:
    """The loss and its parameters."""
    module = _Module(net)
    variables = module.lazy_init(jax.random.key(0), jax.eval_shape(lambda: batch))

    def loss(params: Any, batch: tuple[Array, Array]) -> Array:
        return module.apply({**variables, "params": params}, batch, mutable="batch_stats")[0]

    return loss, variables["params"]
