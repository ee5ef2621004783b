"""What the outside models share: their sizes, a padded batch, and a loss for those that bring none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

# All differ, so that a wrong axis fails.
LAYERS, WIDTH, HIDDEN, VOCAB_SIZE, HEADS, KEY_HEADS, HEAD_SIZE, LENGTH = 2, 32, 48, 101, 4, 2, 8, 12
TOKENS = np.random.default_rng(0).integers(2, VOCAB_SIZE, (3, LENGTH), np.int32)
IS_REAL = np.arange(LENGTH) < np.array([[LENGTH], [9], [5]])


class Model(NamedTuple):
    loss: Callable  # Of the parameters, the tokens, and which of those are real.
    params: Any


def next_token_loss(logits, tokens, is_real):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return (losses * is_real[:, 1:]).sum() / is_real[:, 1:].sum()


def randomised(params):
    """Biases of zero and scales of one would hide mistakes."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: np.float32(rng.normal(0.5 * (x.ndim == 1), 0.2, x.shape)), params)
