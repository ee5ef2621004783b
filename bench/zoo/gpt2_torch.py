"""The loss of gpt2.py in PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from bench.zoo.gpt2 import HEADS, WIDTH


def _norm(params: Any, x: Tensor) -> Tensor:
    return functional.layer_norm(x, (WIDTH,), params["scale"], params["bias"], 1e-6)


def _dense(params: Any, x: Tensor) -> Tensor:
    return functional.linear(x, params["kernel"].view(x.shape[-1], -1).T, params["bias"].flatten())


def _block(params: Any, x: Tensor) -> Tensor:
    attention, normed = params["attention"], _norm(params["ln_1"], x)
    q, k, v = (
        _dense(attention[name], normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + _dense(attention["out"], mixed.transpose(1, 2).flatten(2))
    hidden = functional.gelu(_dense(params["up"], _norm(params["ln_2"], x)), approximate="tanh")
    return x + _dense(params["down"], hidden)


def _head(norm: Any, table: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(_norm(norm, x), table).flatten(0, 1), labels.flatten())


def loss_of(layers: int, compile_: Callable[[Any], Any]) -> Callable[[Any, Tensor], Tensor]:
    block, head = compile_(_block), compile_(_head)

    def loss(variables: Any, tokens: Tensor) -> Tensor:
        params = variables["params"]
        table = params["words"]["embedding"]
        x = functional.embedding(tokens[:, :-1], table) + params["positions"]["embedding"]
        for index in range(layers):
            x = block(params[f"block_{index}"], x)
        return head(params["ln_f"], table, x, tokens[:, 1:])

    return loss
