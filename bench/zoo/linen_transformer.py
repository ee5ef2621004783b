"""A transformer for padded batches, from Linen's own layers: GPT-2's decoder, or an encoder."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

VOCABULARY, WIDTH, HEADS, CLASSES = 50257, 768, 12, 8
PADDING = 0


class Transformer(nn.Module):
    layers: int
    is_causal: bool
    dropout: float = 0.0  # Of attention's weights.
    calls_cudnn: bool = False

    def _attention(self, x: Array, is_token: Array) -> Array:
        mask = nn.make_attention_mask(is_token, is_token, jnp.logical_and, dtype=bool)

        def by_cudnn(query: Array, key: Array, value: Array, **_: Any) -> Array:
            return jax.nn.dot_product_attention(
                query, key, value, mask=mask, is_causal=self.is_causal, implementation="cudnn"
            )

        layer = nn.MultiHeadDotProductAttention(
            HEADS,
            dropout_rate=self.dropout,
            broadcast_dropout=False,
            deterministic=False,
            attention_fn=by_cudnn if self.calls_cudnn else nn.dot_product_attention,
        )
        return layer(
            x, mask=nn.combine_masks(mask, nn.make_causal_mask(is_token) if self.is_causal else None)
        )

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """The loss of [batch, length + 1]. An encoder takes its label from the last column."""
        inputs, length = tokens[:, :-1], tokens.shape[1] - 1
        words = nn.Embed(VOCABULARY, WIDTH)
        x = words(inputs) + nn.Embed(length, WIDTH)(jnp.arange(length))
        for _ in range(self.layers):
            x = x + self._attention(nn.LayerNorm()(x), inputs != PADDING)
            x = x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        x = nn.LayerNorm()(x)
        if not self.is_causal:
            logits = nn.Dense(CLASSES)(x[:, 0]).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, -1] % CLASSES).mean()
        logits, labels = words.attend(x).astype(jnp.float32), tokens[:, 1:]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=labels != PADDING)
