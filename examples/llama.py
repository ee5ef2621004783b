"""A Llama in plain JAX. It computes in the dtype of its parameters, which pretrained.py loads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's: rotations too slow for the context that it first learnt are slowed further, by `factor`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def __call__(self, frequencies: Array) -> Array:
        turns = frequencies * self.original_max_position_embeddings / (2 * jnp.pi)
        kept = jnp.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields have their names from config.json, and their defaults from SmolLM2-135M."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    head_dim: int = 64
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100_000.0
    tie_word_embeddings: bool = True
    rope_scaling: RopeScaling | None = None


def init(config: Config, key: Array) -> Params:
    """Random float32 parameters. A layer's matrices are [inputs, outputs]."""
    keys = iter(jax.random.split(key, 7 * config.num_hidden_layers + 2))
    width, hidden = config.hidden_size, config.intermediate_size
    q_width, kv_width = (
        heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads)
    )

    def matrix(rows: int, columns: int) -> Array:
        return 0.02 * jax.random.normal(next(keys), (rows, columns))

    def layer() -> Params:
        return {
            "input_layernorm": jnp.ones(width),
            "self_attn": {
                "q_proj": matrix(width, q_width),
                "k_proj": matrix(width, kv_width),
                "v_proj": matrix(width, kv_width),
                "o_proj": matrix(q_width, width),
            },
            "post_attention_layernorm": jnp.ones(width),
            "mlp": {
                "gate_proj": matrix(width, hidden),
                "up_proj": matrix(width, hidden),
                "down_proj": matrix(hidden, width),
            },
        }

    params = {
        "embed_tokens": matrix(config.vocab_size, width),
        "layers": [layer() for _ in range(config.num_hidden_layers)],
        "norm": jnp.ones(width),
    }
    if not config.tie_word_embeddings:
        params["lm_head"] = matrix(width, config.vocab_size)
    return params


def rms_norm(config: Config, weight: Array, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + config.rms_norm_eps)
    return weight * wide.astype(x.dtype)


def rotate(config: Config, x: Array) -> Array:
    """Adds rotary positions to [batch, length, heads, head_dim]."""
    frequencies = config.rope_theta ** (-jnp.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling:
        frequencies = config.rope_scaling(frequencies)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention(config: Config, params: Params, x: Array) -> Array:
    batch, length, _ = x.shape
    q, k, v = (
        (x @ params[name]).reshape(batch, length, -1, config.head_dim)
        for name in ("q_proj", "k_proj", "v_proj")
    )
    q, k = rotate(config, q), rotate(config, k)
    k, v = (jnp.repeat(shared, q.shape[2] // shared.shape[2], axis=2) for shared in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * config.head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
    return mixed.reshape(batch, length, -1) @ params["o_proj"]


def mlp(params: Params, x: Array) -> Array:
    return (jax.nn.silu(x @ params["gate_proj"]) * (x @ params["up_proj"])) @ params["down_proj"]


def forward(config: Config, params: Params, tokens: Array) -> Array:
    """The logits [batch, length, vocab_size] of the token after each of [batch, length]."""
    x = params["embed_tokens"][tokens].astype(params["norm"].dtype)
    for layer in params["layers"]:
        x = x + attention(config, layer["self_attn"], rms_norm(config, layer["input_layernorm"], x))
        x = x + mlp(layer["mlp"], rms_norm(config, layer["post_attention_layernorm"], x))
    x = rms_norm(config, params["norm"], x)
    return x @ (params["embed_tokens"].T if config.tie_word_embeddings else params["lm_head"])


def loss(config: Config, params: Params, tokens: Array) -> Array:
    """The mean cross-entropy of each next token in [batch, length + 1]."""
    log_probabilities = jax.nn.log_softmax(forward(config, params, tokens[:, :-1]).astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).mean()
