"""The loss of examples/llama.py, as a PyTorch user would write it for speed, on the same parameters."""

import functools
from collections.abc import Callable
from typing import Any

import llama
import torch
from torch import Tensor
from torch.nn import functional


def _norm(config: llama.Config, weight: Tensor, x: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, config.rms_norm_eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _layer(config: llama.Config, params: llama.Params, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    attention, mlp = params["self_attn"], params["mlp"]
    normed = _norm(config, params["input_layernorm"], x)
    q, k, v = (
        (normed @ attention[name]).unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
        for name in ("q_proj", "k_proj", "v_proj")
    )
    mixed = functional.scaled_dot_product_attention(
        _rotate(q, cos, sin), _rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
    )
    x = x + mixed.transpose(1, 2).flatten(2) @ attention["o_proj"]
    normed = _norm(config, params["post_attention_layernorm"], x)
    return x + (functional.silu(normed @ mlp["gate_proj"]) * (normed @ mlp["up_proj"])) @ mlp["down_proj"]


def _head(config: llama.Config, scale: Tensor, table: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    logits = functional.linear(_norm(config, scale, x), table)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def loss_of(config: llama.Config, compile_: Callable[[Any], Any]) -> Callable[[llama.Params, Tensor], Tensor]:
    """One compiled layer serves them all, which PyTorch recommends for its short compile time."""
    layer, head = (compile_(functools.partial(part, config)) for part in (_layer, _head))

    def loss(params: llama.Params, tokens: Tensor) -> Tensor:
        steps = torch.arange(0, config.head_dim, 2, device=tokens.device)
        positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)
        angles = positions[:, None] * config.rope_theta ** (-steps / config.head_dim)
        cos, sin = angles.cos(), angles.sin()
        x = functional.embedding(tokens[:, :-1], params["embed_tokens"])
        for each in params["layers"]:
            x = layer(each, x, cos, sin)
        return head(params["norm"], params["embed_tokens"], x, tokens[:, 1:])

    return loss
