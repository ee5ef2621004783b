"""The mask as docs/dropout.md defines it, in 64-bit integers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def threefry(key: Any, counter: Any) -> tuple[np.ndarray, np.ndarray]:
    """Threefry-2x32-20, round by round as in the paper. The tests have its known answers."""
    low = 2**32 - 1
    keys = [int(key[0]), int(key[1]), int(key[0]) ^ int(key[1]) ^ 0x1BD11BDA]
    a, b = (np.asarray(word, np.int64) for word in counter)
    for round_ in range(21):
        if round_ % 4 == 0:
            s = round_ // 4
            a, b = (a + keys[s % 3]) & low, (b + keys[(s + 1) % 3] + s) & low
        if round_ < 20:
            rotation = (13, 15, 26, 6, 17, 29, 16, 24)[round_ % 8]
            a = (a + b) & low
            b = ((b << rotation) & low | b >> (32 - rotation)) ^ a
    return a, b


def keep(key: Any, row: Any, column: Any, rate: float) -> np.ndarray:
    group, field, lane = column // 128, column // 32 % 4, column % 32
    a, b = threefry(key, np.broadcast_arrays(32 * group + lane, row))
    return (np.where(field < 2, a, b) >> 16 * (field % 2)) % 65536 >= round(float(np.float32(rate)) * 65536)


def mask(key: Any, shape: tuple[int, ...], rate: float, broadcast_dims: Sequence[int] = ()) -> np.ndarray:
    shared = {axis % len(shape) for axis in broadcast_dims}
    *leading, cols = [1 if axis in shared else size for axis, size in enumerate(shape)] or [1]
    rows = np.arange(math.prod(leading)).reshape(*leading, 1)
    return np.broadcast_to(keep(key, rows, np.arange(cols), rate), shape or (1,)).reshape(shape)
