"""One product of matrices, with an epilogue on its tiles before they are rounded."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxops.backends.stage import Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product:
    """`epilogue` maps a float32 tile of `x @ w`, and of each vector by name, to tiles of the results."""

    name: str
    x: Array  # [M, K], or [K, M] if transposed.
    w: Array  # [K, N], or [N, K] if transposed. It has x's dtype.
    transpose_x: bool
    transpose_w: bool
    precision: Any
    vectors: Arrays  # Each is [N], and serves every row.
    epilogue: Callable[..., Mapping[str, Array]]
    results: Mapping[str, np.dtype]  # Each is [M, N].
    transcendentals: int = 0  # In the epilogue, for each element.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, K and N"""
        m, k = self.x.shape[:: -1 if self.transpose_x else 1]
        return m, k, self.w.shape[not self.transpose_w]
