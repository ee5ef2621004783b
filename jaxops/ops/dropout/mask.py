"""Dropout's mask, as docs/dropout.md defines it. Programs rely on it: it must never change."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

RESOLUTION = 2**16
# A group of 128 columns takes 32 hashes. Each gives 16 bits to four columns that are 32 apart.
_HASHES = np.uint32(32)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). It needs only 32-bit additions, shifts and xor."""
    schedule = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a, b = counter[0] + key[0], counter[1] + key[1]
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            a = a + b
            b = (b << np.uint32(bits) | b >> np.uint32(32 - bits)) ^ a
        a, b = a + schedule[injection % 3], b + (schedule[(injection + 1) % 3] + np.uint32(injection))
    return a, b


def _words(key: tuple[Array, Array], row: Array, column: Array) -> tuple[Array, Array]:
    # column // 128 * 32 + column % 32, without the division that accelerators lack.
    return threefry(key, (column >> np.uint32(7) << np.uint32(5) | column & (_HASHES - 1), row))


def _halves(word: Array) -> tuple[Array, Array]:
    return word & np.uint32(RESOLUTION - 1), word >> np.uint32(16)


def fields(key: tuple[Array, Array], row: Array, column: Array) -> list[Array]:
    """The 16 bits of each of the four elements that share this position's hash, from left to right."""
    return [half for word in _words(key, row, column) for half in _halves(word)]


def random_bits(key: tuple[Array, Array], row: Array, column: Array) -> Array:
    """The 16 bits of the element at each position, as uint32."""
    word = jnp.where(column & (2 * _HASHES) == 0, *_words(key, row, column))
    return jnp.where(column & _HASHES == 0, *_halves(word))


def per_example(value: Array, rank: int) -> Array:
    """[*examples] -> [*examples, 1, ..., 1]"""
    return lax.expand_dims(value, range(value.ndim, value.ndim + rank))


def positions(mask_shape: tuple[int, ...], block: tuple[int, ...], origin: Array) -> tuple[Array, Array]:
    """Each element's row and column in the whole mask, broadcastable to [*examples, *block]."""
    rank = len(block)

    def index(axis: int) -> Array:
        if mask_shape[axis] == 1:
            return jnp.zeros((1,) * (origin.ndim - 1 + rank), np.uint32)
        shape = [1] * (origin.ndim - 1 + rank)
        shape[axis - rank] = block[axis]
        return per_example(origin[..., axis], rank) + lax.broadcasted_iota(
            np.uint32, shape, len(shape) + axis - rank
        )

    row = jnp.zeros((1,) * (origin.ndim - 1 + rank), np.uint32)
    for axis in range(rank - 1):
        row = row + index(axis) * _word(math.prod(mask_shape[axis + 1 : -1]))
    return row, index(rank - 1)


def _word(size: int) -> Array | np.uint32:
    return np.uint32(size % 2**32) if isinstance(size, int) else jnp.asarray(size).astype(np.uint32)


def keep_mask(
    mask_shape: tuple[int, ...], block: tuple[int, ...], key: Array, threshold: Array, origin: Array
) -> Array:
    """Broadcastable to [*examples, *block]."""
    rank = len(block)
    words = per_example(key[..., 0], rank), per_example(key[..., 1], rank)
    return random_bits(words, *positions(mask_shape, block, origin)) >= per_example(threshold, rank)
