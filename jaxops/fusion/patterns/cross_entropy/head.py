"""Gives the op the layer that makes the logits, with their scales, biases and masks."""

import dataclasses
import math

import jax.numpy as jnp
from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32, common_dtype
from jaxops.fusion.pattern import Autocast, dtype_for_scaled_operands
from jaxops.fusion.patterns.linear.dense import Projection, why_unsupported
from jaxops.ir.axes import Axes, Layout, overlap
from jaxops.ir.conditions import Weights, all_hold, terms_of
from jaxops.ir.graph import UnlikeError
from jaxops.ir.softmax.formula import Affine, Bias, around_tanh
from jaxops.ir.softmax.reader import Reader
from jaxops.ir.terms import Bindings, Term
from jaxops.ops.cross_entropy.formulas import Head
from jaxops.ops.linear.arguments import make_layer


@dataclasses.dataclass(frozen=True)
class Logits:
    matmul: Projection
    classes: Axes
    inner: Affine
    outer: Affine | None  # After a soft cap.

    @classmethod
    def of(cls, reader: Reader, tokens: Layout) -> "Logits":
        """Raises UnlikeError."""
        product, classes = reader.product, reader.keys
        side = int(reader.factors[1].spans(classes))
        if why := why_unsupported(product):
            raise UnlikeError(product, why)
        matmul = Projection.of(product, reader.factors[1 - side], reader.factors[side], side)
        if (
            not matmul
            or matmul.x.spans(classes)
            or not all(overlap([axis], classes) for axis in matmul.features)
            or matmul.w.spans(tokens.axes)
        ):
            raise UnlikeError(reader.total, "the softmax is not over just the columns of the layer's weight")
        inner, *outer = around_tanh(reader.formula)
        found = cls(matmul, classes, inner, outer[0] if outer else None)
        if len(outer) > 1 or any(
            each.offset_terms(-math.inf) or not each.weights.is_constant for each in outer
        ):
            raise UnlikeError(
                reader.total, "only a constant scale, or a mask with the fill -inf, may follow the soft cap"
            )
        of_classes, _ = inner.weights.split(classes)
        if any(term.spans(tokens.axes) for term in (*found._of_classes, *of_classes.terms)):
            raise UnlikeError(reader.total, "a bias or a mask of the logits differs from token to token")
        return found

    @property
    def _of_classes(self) -> list[Term]:
        return [
            *self.inner.offset_terms(),
            *terms_of(self.inner.conditions + (self.outer or Affine()).conditions),
        ]

    @property
    def terms(self) -> list[Term]:
        return [*self._of_classes, *self.inner.weights.terms]

    @property
    def has_bias(self) -> bool:
        return any(isinstance(stage, Bias) for stage in self.inner.stages)

    def for_the_op(
        self, autocast: Autocast, operands: Arrays, known: Bindings, tokens: Layout
    ) -> tuple[Head, Arrays]:
        matmul, inner, outer, product = self.matmul, self.inner, self.outer, self.matmul.product
        # The op's scale and cap are positive, and its bias is in the units of the product.
        unit = math.copysign(inner.scale, outer.scale if outer else 1)
        of_classes, of_tokens = (inner.weights * Weights(inner.scale / unit)).split(self.classes)
        live = Affine(
            stages=tuple(mask for mask in inner.masks if mask.fill != -math.inf or outer)
        ).conditions
        rows, matrix, vector = (
            matmul.rows(tokens),
            matmul.matrix(tokens, self.classes),
            tokens.with_dims([self.classes]),
        )
        inputs = {
            "x": of_tokens.applied(matmul.x.arranged(operands["x"], rows), known, rows),
            "w": (of_classes * Weights(conditions=live)).applied(
                matmul.w.arranged(operands["w"], matrix), known, matrix
            ),
        }
        bias = (inner if unit == 1 else inner.times(1 / unit)).offset(known, vector)
        if outer and outer.masks:
            finite = 0.0 if bias is None else jnp.maximum(bias.astype(FLOAT32), jnp.finfo(FLOAT32).min)
            bias = jnp.where(all_hold(outer.conditions, known, vector), finite, -math.inf)
        if bias is not None:
            inputs["bias"] = jnp.broadcast_to(bias, vector.shape)
        dtype = autocast.operand_dtype(product)
        if not inner.weights.is_constant:
            dtype = common_dtype(dtype, dtype_for_scaled_operands(autocast, product))
        layer = make_layer(
            dtype, product.params["precision"] or lax.Precision.DEFAULT, transpose_w=matmul.transpose_w
        )
        return Head(
            layer, abs(unit), abs(outer.scale) if outer else None, bool(outer and outer.masks)
        ), inputs
