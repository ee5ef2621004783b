"""The loss of vit.py in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.zoo.vit import HEADS, PATCH, WIDTH

Pair = tuple[Tensor, Tensor]


def _block(x: Tensor, norm_1: Pair, projections: list[Tensor], norm_2: Pair, up: Pair, down: Pair) -> Tensor:
    normed = functional.layer_norm(x, (WIDTH,), *norm_1)
    q, k, v = (
        functional.linear(normed, w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in projections[:3]
    )
    mixed = functional.scaled_dot_product_attention(q, k, v)
    x = x + functional.linear(mixed.transpose(1, 2).flatten(2), projections[3])
    hidden = functional.gelu(functional.linear(functional.layer_norm(x, (WIDTH,), *norm_2), *up))
    return x + functional.linear(hidden, *down)


def _pair(layer: Any) -> Pair:
    return layer.weight, layer.bias


def loss_of(compile_: Callable[[Any], Any]) -> Callable[[Any, Pair], Tensor]:
    block = compile_(_block)

    def loss(params: Any, batch: Pair) -> Tensor:
        images, labels = batch
        patches = functional.conv2d(images, params.patches.weight, params.patches.bias.flatten(), PATCH)
        first = params.first_token.expand(len(images), 1, WIDTH)
        x = torch.cat([first, patches.flatten(2).transpose(1, 2)], 1) + params.positions
        for each in params.blocks:
            weights = [
                getattr(each.attention, f"{name}_proj").weight for name in ("query", "key", "value", "output")
            ]
            x = block(x, _pair(each.norm_1), weights, _pair(each.norm_2), _pair(each.up), _pair(each.down))
        normed = functional.layer_norm(x[:, 0], (WIDTH,), *_pair(params.norm))
        return functional.cross_entropy(functional.linear(normed, *_pair(params.head)), labels)

    return loss
