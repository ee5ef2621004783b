"""The layers of convnets.py in PyTorch, with channels last."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from bench.zoo.convnets import Layers, Net


class TorchLayers(Layers):
    relu, silu = staticmethod(functional.relu), staticmethod(functional.silu)

    def __init__(self, params: Any) -> None:
        self._params, self._taken = params, dict[str, int]()

    def _next(self, kind: str) -> Any:
        self._taken[kind] = self._taken.get(kind, -1) + 1
        return self._params[f"{kind}_{self._taken[kind]}"]

    def width(self, x: Any) -> int:
        return x.shape[1]

    def conv(
        self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Any:
        own = self._next("Conv")
        return functional.conv2d(
            x, own["kernel"].permute(3, 2, 0, 1), own.get("bias"), stride, size // 2, 1, groups
        )

    def batch_norm(self, x: Any, scale: float = 1, bias: float = 0) -> Any:
        own = self._next("BatchNorm")
        return functional.batch_norm(x, None, None, own["scale"], own["bias"], training=True)

    def group_norm(self, x: Any) -> Any:
        own = self._next("GroupNorm")
        return functional.group_norm(x, 32, own["scale"], own["bias"], 1e-6)

    def max_pool(self, x: Any) -> Any:
        return functional.max_pool2d(x, 3, 2, 1)

    def doubled(self, x: Any) -> Any:
        return functional.interpolate(x, scale_factor=2)

    def joined(self, x: Any, y: Any) -> Any:
        return torch.cat([x, y], 1)

    def classified(self, x: Any, labels: Any) -> Any:
        own = self._next("Dense")
        return functional.cross_entropy(
            functional.linear(x.mean((2, 3)), own["kernel"].T, own["bias"]), labels
        )

    def squared_error(self, x: Any, y: Any) -> Any:
        return functional.mse_loss(x.float(), y)


def loss_of(net: Net, compile_: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return compile_(lambda params, batch: net(TorchLayers(params), batch[0].permute(0, 3, 1, 2), batch[1]))
