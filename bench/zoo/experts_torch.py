"""The mixture of experts.py in PyTorch, on the same parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.zoo.experts import CHOSEN


def _mixture(layer: dict[str, Tensor], x: Tensor) -> Tensor:
    logits, experts = (x @ layer["router"]).float().topk(CHOSEN)
    order = experts.flatten().argsort(stable=True)
    ends = functional.one_hot(experts.flatten(), len(layer["gate"])).sum(0).cumsum(0).int()
    # PyTorch's autocast doesn't cast for grouped_mm.
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype

    def product(rows: Tensor, name: str) -> Tensor:
        return functional.grouped_mm(rows, layer[name].to(dtype), offs=ends)

    rows = x.to(dtype)[order // CHOSEN]
    out = product(functional.silu(product(rows, "gate")) * product(rows, "up"), "down")[order.argsort()]
    return (out.unflatten(0, (-1, CHOSEN)) * logits.softmax(-1)[..., None]).sum(1)


def loss_of(compile_: Callable[[Any], Any]) -> Callable[[Any, Tensor], Tensor]:
    compiled = compile_(_mixture)

    def loss(layers: Any, x: Tensor) -> Tensor:
        # PyTorch compiles grouped_mm only for bfloat16.
        mixture = compiled if torch.is_autocast_enabled(x.device.type) else _mixture
        for layer in layers:
            x = x + mixture(layer, x)
        return x.square().mean()

    return loss
