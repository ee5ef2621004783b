"""Runs matched attention, in the layout of the program and the dtypes of autocast."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, common_dtype
from jaxops.fusion.pattern import Autocast, dtype_for_scaled_operands, rounds_result
from jaxops.fusion.patterns.attention.masks import Masks
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import Layout
from jaxops.ir.conditions import Conditions, Weights, all_hold, terms_of
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation
from jaxops.ir.terms import Bindings, Term
from jaxops.ops.attention.call import completed
from jaxops.ops.attention.scores import Scores
from jaxops.ops.linear.arguments import make_layer

# They ask for what the op does anyway.
_OWN_ALGORITHMS = {
    BFLOAT16: lax.DotAlgorithmPreset.BF16_BF16_F32,
    FLOAT16: lax.DotAlgorithmPreset.F16_F16_F32,
    FLOAT32: lax.DotAlgorithmPreset.DEFAULT,
}
_PRECISIONS = [lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST]


def precision_of(products: Sequence[Equation]) -> lax.Precision:
    """The highest that either asks for."""
    asked = [lax.Precision.DEFAULT]
    for product in products:
        precision = product.params["precision"]
        if not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            asked += precision if isinstance(precision, tuple) else [precision] * (precision is not None)
        elif any(precision != _OWN_ALGORITHMS[var.aval.dtype] for var in product.invars):
            raise UnlikeError(product, "its precision names an algorithm")
    return max(asked, key=_PRECISIONS.index)


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    products: tuple[Equation, Equation]
    precision: lax.Precision
    factors: dict[str, Term]
    weights: dict[str, Weights]  # For each factor, and for "out".
    scale: float
    cap: float | None
    masks: Masks
    kept: Conditions
    keep_scale: float
    clears_empty_rows: bool
    out: Layout

    @property
    def terms(self) -> list[Term]:
        """Besides the factors."""
        return [
            *self.masks.terms,
            *terms_of(self.kept),
            *(term for each in self.weights.values() for term in each.terms),
        ]

    def _dtype(self, autocast: Autocast) -> np.dtype:
        first, second = map(autocast.operand_dtype, self.products)
        stored = {self.factors[name].dtype for name in ("query", "key")}
        if autocast.casts and stored == {second} and self.precision != lax.Precision.HIGHEST:
            first = second  # They were only widened, and the op's scores are float32 anyway.
        if not all(self.weights[name].is_constant for name in self.factors):
            first = common_dtype(first, dtype_for_scaled_operands(autocast, self.products[0]))
        return common_dtype(first, second)

    def run(self, known: Bindings, autocast: Autocast, operands: Arrays) -> Arrays:
        masks, layouts, result = self.masks, self.masks.roles.layouts, self.products[1]
        inputs = masks.operands(known) | {
            name: self.weights[name].applied(
                arranged(operands[name], term.layout, layouts[name]), known, layouts[name]
            )
            for name, term in self.factors.items()
        }
        if self.kept:
            inputs["keep"] = all_hold(self.kept, known, masks.roles.scores)
        dtype = self._dtype(autocast)
        # In float16 the products might overflow without the scale, which the program may apply first.
        may_round = dtype == BFLOAT16 and all(rounds_result(autocast, each, dtype) for each in self.products)
        layer = dataclasses.replace(make_layer(dtype, self.precision), may_round=may_round)
        scores = Scores(
            layer=layer,
            scale=self.scale,
            cap=self.cap,
            fill=masks.fill,
            masking=masks.masking,
            band=masks.band,
            keep_scale=self.keep_scale,
            bias_hides=masks.bias_hides,
        )
        out_dtype = autocast.product_result(result) if autocast.casts else result.outvars[0].aval.dtype
        op, inputs = completed(scores, inputs, out_dtype=out_dtype)
        may_be_empty = op.scores.may_be_faint and (masks.fill == -math.inf or "bias" in inputs)
        if self.clears_empty_rows and may_be_empty:
            inputs.setdefault("keep", jnp.ones([1] * inputs["query"].ndim, bool))
        may_be_nan = may_be_empty and bool(self.kept) and not self.clears_empty_rows
        results = autocast.apply(dataclasses.replace(op, results=("out", "lse")[: 1 + may_be_nan]), inputs)
        out = results["out"]
        if may_be_nan:  # The weights of a row of -inf are NaN, unless they are all dropped.
            is_nan = jnp.isneginf(results["lse"]) & inputs["keep"].any(-1)
            out = jnp.where(is_nan.swapaxes(-1, -2)[..., None], math.nan, out)
        out = self.weights["out"].applied(out, known, layouts["out"])
        return {"out": arranged(out, layouts["out"], self.out)}
