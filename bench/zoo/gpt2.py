"""GPT-2 small, from Linen's own layers."""

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

VOCABULARY, WIDTH, HEADS = 50257, 768, 12


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array, mask: Array) -> Array:
        x = x + nn.MultiHeadDotProductAttention(HEADS, name="attention")(
            nn.LayerNorm(name="ln_1")(x), mask=mask
        )
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm(name="ln_2")(x)))
        return x + nn.Dense(WIDTH, name="down")(hidden)


class GPT2(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """The mean cross-entropy of each next token in [batch, length + 1]."""
        inputs, length = tokens[:, :-1], tokens.shape[1] - 1
        words = nn.Embed(VOCABULARY, WIDTH, name="words")
        x = words(inputs) + nn.Embed(length, WIDTH, name="positions")(jnp.arange(length))
        mask = nn.make_causal_mask(inputs)
        for index in range(self.layers):
            x = Block(name=f"block_{index}")(x, mask)
        logits = words.attend(nn.LayerNorm(name="ln_f")(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
