"""A product or convolution that casts its operands inside.

Casting a float32 weight and then multiplying would round the weight's gradient to 16 bits. This primitive is
bilinear in its uncast operands instead. Its transpose and its batching are JAX's own for the float32 op, with
each product in them replaced by this primitive again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxops import compat, jaxprs
from jaxops.amp import lists
from jaxops.dtypes import FLOAT32


@dataclasses.dataclass(frozen=True)
class Product:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    half: np.dtype
    out_dtype: np.dtype

    def __repr__(self) -> str:
        return f"{self.primitive.name} in {self.half}"

    def uncast(self, *operands: Array, result: Any = None) -> Array:
        return self.primitive.bind(
            *operands, **dict(self.params), precision=None, preferred_element_type=result
        )

    def evaluate(self, a: Array, b: Array, *sizes: Array, on_cpu: bool = False) -> Array:
        a, b = (lax.convert_element_type(operand, self.half) for operand in (a, b))
        # cuDNN sums a 16-bit convolution in float32 anyway, and has no fast path to a float32 result.
        result = self.out_dtype if self.primitive is lax.conv_general_dilated_p else FLOAT32
        if on_cpu and self.primitive is lax.dot_general_p:
            return compat.cpu_dot_to_float32(a, b, **dict(self.params)).astype(self.out_dtype)
        return self.uncast(a, b, *sizes, result=result).astype(self.out_dtype)


product_p = Primitive("jaxops_product")
_trace = jax.make_jaxpr(Product.evaluate, static_argnums=0)


def _bind(product: Product, *operands: Array) -> Array:
    # The jaxpr gives the type, and shows the half-precision product to whoever reads the program.
    return product_p.bind(*operands, product=product, jaxpr=_trace(product, *operands))


def half_product(eqn: JaxprEqn, operands: Sequence[Array], half: np.dtype, out_dtype: np.dtype) -> Array:
    """Runs the product `eqn` on operands rounded to `half`, summing in float32."""
    params = tuple(
        item for item in eqn.params.items() if item[0] not in ("precision", "preferred_element_type")
    )
    return _bind(Product(eqn.primitive, params, half, out_dtype), *operands)


def _widened(aval: Any) -> Any:
    return (
        aval.update(dtype=FLOAT32, weak_type=False)
        if jax.dtypes.issubdtype(aval.dtype, np.floating)
        else aval
    )


def _like_float32(
    function: Callable[..., Array], operands: Sequence[Array], half: np.dtype, out_dtype: np.dtype
) -> Array:
    """Runs what `function` does in float32, which is products and moves, with the products in `half`."""

    def step(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
        if eqn.primitive.name in lists.PRODUCTS:
            return [half_product(eqn, inputs, half, out_dtype)]
        return jaxprs.bind(eqn, inputs)

    jaxpr = jax.make_jaxpr(function)(*(_widened(jax.typeof(operand)) for operand in operands))
    return jaxprs.evaluate(jaxpr, operands, step)[0].astype(out_dtype)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, product: Product, jaxpr: Any
) -> tuple[Array, Array]:
    # The backward keeps these, so they are cast here.
    a, b = (lax.convert_element_type(operand, product.half) for operand in primals[:2])
    pairs = [pair for pair in ((tangents[0], b), (a, tangents[1])) if ad.Zero not in map(type, pair)]
    term = product if len(pairs) == 1 else dataclasses.replace(product, out_dtype=FLOAT32)
    tangent = functools.reduce(lax.add, (_bind(term, *pair, *primals[2:]) for pair in pairs))
    return product_p.bind(*primals, product=product, jaxpr=jaxpr), tangent.astype(product.out_dtype)


def _transpose(cotangent: Any, *operands: Any, product: Product, jaxpr: Any) -> list[Any]:
    gradients: list[Any] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return gradients
    index = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval = operands[index].aval

    def transposed(cotangent: Array, *known: Array) -> Array:
        def linear(operand: Array) -> Array:
            return product.uncast(*known[:index], operand, *known[index:])

        return jax.linear_transpose(linear, _widened(aval))(cotangent)[0]

    known = [*operands[:index], *operands[index + 1 :]]
    gradients[index] = _like_float32(transposed, [cotangent, *known], product.half, aval.dtype)
    return gradients


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, product: Product, jaxpr: Any
) -> Any:
    if all(axis is None for axis in axes):
        return product_p.bind(*operands, product=product, jaxpr=jaxpr), None
    return _like_float32(jax.vmap(product.uncast, tuple(axes)), operands, product.half, product.out_dtype), 0


def _lowering(on_cpu: bool) -> Any:
    return mlir.lower_fun(
        lambda *operands, product, jaxpr: product.evaluate(*operands, on_cpu=on_cpu), multiple_results=False
    )


@product_p.def_impl
def _impl(*operands: Array, product: Product, jaxpr: Any) -> Array:
    return product.evaluate(*operands, on_cpu=jax.default_backend() == "cpu")


product_p.def_abstract_eval(lambda *avals, product, jaxpr: jaxpr.out_avals[0])
mlir.register_lowering(product_p, _lowering(on_cpu=False))
mlir.register_lowering(product_p, _lowering(on_cpu=True), platform="cpu")
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
