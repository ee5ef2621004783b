"""Runs a matched norm, in the layout of the program and the dtypes of autocast."""

import dataclasses
import math

from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.pattern import Autocast
from jaxops.ops.norm.rule import Norm


@dataclasses.dataclass(frozen=True)
class NormCall:
    op: Norm  # In the dtypes of the program.
    order: tuple[int, ...]  # Puts x's axes as the result has them.
    rows: tuple[int, ...]
    shape: tuple[int, ...]
    # Whether the program casts to float32 what it normalises, and a term of the residual sum.
    widens_input: bool
    widens_term: bool = False

    def _typed(self, autocast: Autocast, operands: Arrays) -> Norm:
        op, inputs = self.op, [name for name in ("x", "residual") if name in operands]
        if not autocast.casts:
            return op
        total = FLOAT32 if self.widens_term else autocast.dtype("add", *inputs)
        if "residual" in operands:
            op = dataclasses.replace(op, sum_dtype=total)
        if op.out_dtype_is_explicit:
            return op
        root = autocast.dtype("rsqrt", FLOAT32 if self.widens_input else total)
        return dataclasses.replace(
            op,
            out_dtype=autocast.dtype("mul", root, *operands),
            widens_out=autocast.has_wide_cotangent and op.out_dtype == FLOAT32,
        )

    def _flattened(self, name: str, array: Array) -> Array:
        if name in ("scale", "bias"):
            return array.ravel()
        cols = math.prod(self.shape[len(self.rows) :])
        return lax.reshape(lax.transpose(array, self.order), (*self.rows, cols))

    def run(self, autocast: Autocast, operands: Arrays) -> Arrays:
        arrays = {name: self._flattened(name, array) for name, array in operands.items()}
        results = autocast.apply(self._typed(autocast, operands), arrays)
        return {name: lax.reshape(result, self.shape) for name, result in results.items()}
