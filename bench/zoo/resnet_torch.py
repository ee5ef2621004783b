"""The loss of resnet.py in PyTorch, with channels last."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from bench.zoo.resnet import WIDTHS


def _layer(params: Any, index: int, x: Tensor, stride: int = 1) -> Tensor:
    kernel, norm = params[f"Conv_{index}"]["kernel"], params[f"BatchNorm_{index}"]
    y = functional.conv2d(x, kernel.permute(3, 2, 0, 1), None, stride, len(kernel) // 2)
    return functional.batch_norm(y, None, None, norm["scale"], norm["bias"], training=True)


def _loss(params: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
    x = _layer(params, 0, batch[0].permute(0, 3, 1, 2)).relu()
    for index, width in enumerate(WIDTHS):
        block, stride = params[f"Block_{index}"], width // x.shape[1]
        y = _layer(block, 1, _layer(block, 0, x, stride).relu())
        x = (y + (_layer(block, 2, x, stride) if stride > 1 else x)).relu()
    logits = functional.linear(x.mean((2, 3)), params["Dense_0"]["kernel"].T, params["Dense_0"]["bias"])
    return functional.cross_entropy(logits, batch[1])


def loss_of(compile_: Callable[[Any], Any]) -> Callable[[Any, tuple[Tensor, Tensor]], Tensor]:
    return compile_(_loss)
