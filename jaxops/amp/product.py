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

from jaxops.amp import lists
from jaxops.backends.devices import default_platform
from jaxops.base import compat
from jaxops.base.dtypes import FLOAT32
from jaxops.base.settings import Settings
from jaxops.dispatch.sharding import explicit_mesh, shares_rounded_copy
from jaxops.fusion.patterns.conv.alone import on_our_kernels
from jaxops.ir import jaxprs

_GPUS = ("cuda", "rocm")


@dataclasses.dataclass(frozen=True)
class Matmul:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    half: np.dtype
    out_dtype: np.dtype
    is_kernel_gradient: bool = False  # Of a convolution.
    # For a convolution on our kernels.
    settings: Settings | None = None
    # For its gradient, which takes the cotangent first: the place and the type of that operand.
    gradient_of: tuple[int, Any] | None = None

    def __repr__(self) -> str:
        return f"{self.primitive.name} in {self.half}"

    def uncast(self, *operands: Array, result: Any = None) -> Array:
        if self.gradient_of:
            return dataclasses.replace(self, gradient_of=None).uncast_gradient(*self.gradient_of, *operands)
        return self.primitive.bind(
            *operands, **dict(self.params), precision=None, preferred_element_type=result
        )

    def uncast_gradient(self, index: int, aval: Any, cotangent: Array, *known: Array) -> Array:
        def linear(operand: Array) -> Array:
            return self.uncast(*known[:index], operand, *known[index:])

        return jax.linear_transpose(linear, _widened(aval))(cotangent)[0]

    def evaluate(self, a: Array, b: Array, *sizes: Array, platform: str | None = None) -> Array:
        if self.settings:
            index, aval = self.gradient_of or (2, a)
            name = ("dx", "dw", "out")[index]
            return on_our_kernels(
                self.settings, dict(self.params), name, aval.shape, a, b, self.half, self.out_dtype
            )
        a, b = (lax.convert_element_type(operand, self.half) for operand in (a, b))
        if platform == "cpu" and self.primitive is lax.dot_general_p:
            return compat.cpu_dot_to_float32(a, b, **dict(self.params)).astype(self.out_dtype)
        # The libraries sum in float32 whatever they store, and a cast afterwards is another pass over memory.
        # cuDNN can store float32 only by widening its operands first, which costs more than the convolution.
        result = self.half if self.is_kernel_gradient and platform in _GPUS else self.out_dtype
        if platform == "cpu" and self.primitive is not lax.conv_general_dilated_p:
            result = FLOAT32
        return self.uncast(a, b, *sizes, result=result).astype(self.out_dtype)


product_p = Primitive("jaxops_product")
_trace = jax.make_jaxpr(Matmul.evaluate, static_argnums=0)


# Equal products are traced once, and so are their transposes.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def jaxops_product(product: Matmul, *operands: Array) -> Array:
    # The jaxpr gives the type, and shows the half-precision product to whoever reads the program.
    return product_p.bind(*operands, product=product, jaxpr=_trace(product, *operands))


def half_product(
    eqn: JaxprEqn,
    operands: Sequence[Array],
    half: np.dtype,
    out_dtype: np.dtype,
    is_kernel_gradient: bool = False,
    settings: Settings | None = None,
) -> Array:
    """Runs the product `eqn` on operands rounded to `half`, summing in float32."""
    params = tuple(
        item for item in eqn.params.items() if item[0] not in ("precision", "preferred_element_type")
    )
    # Kernels take local shards, and on an Explicit mesh only an op with a rule of its own gets those.
    is_ours = (
        eqn.primitive is lax.conv_general_dilated_p and not is_kernel_gradient and not explicit_mesh(operands)
    )
    product = Matmul(
        eqn.primitive, params, half, out_dtype, is_kernel_gradient, settings if is_ours else None
    )
    return jaxops_product(product, *operands)


def _widened(aval: Any) -> Any:
    return (
        aval.update(dtype=FLOAT32, weak_type=False)
        if jax.dtypes.issubdtype(aval.dtype, np.floating)
        else aval
    )


def _like_float32(function: Callable[..., Array], operands: Sequence[Array], like: Matmul) -> Array:
    """Runs what `function` does in float32, which is products and moves, with the products in 16 bits."""

    def step(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
        if eqn.primitive.name in lists.PRODUCTS:
            return [
                half_product(eqn, inputs, like.half, like.out_dtype, like.is_kernel_gradient, like.settings)
            ]
        return jaxprs.bind(eqn, inputs)

    jaxpr = jax.make_jaxpr(function)(*(_widened(jax.typeof(operand)) for operand in operands))
    return jaxprs.evaluate(jaxpr, operands, step)[0].astype(like.out_dtype)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, product: Matmul, jaxpr: Any
) -> tuple[Array, Array]:
    # The backward keeps these, so they are cast here.
    a, b = (lax.convert_element_type(operand, product.half) for operand in primals[:2])
    pairs = [pair for pair in ((tangents[0], b), (a, tangents[1])) if ad.Zero not in map(type, pair)]
    term = product if len(pairs) == 1 else dataclasses.replace(product, out_dtype=FLOAT32)
    tangent = functools.reduce(lax.add, (jaxops_product(term, *pair, *primals[2:]) for pair in pairs))
    if shares_rounded_copy(primals[1], product.half):
        return jaxops_product(product, a, b, *primals[2:]), tangent.astype(product.out_dtype)
    return product_p.bind(*primals, product=product, jaxpr=jaxpr), tangent.astype(product.out_dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def jaxops_product_gradient(product: Matmul, index: int, aval: Any, cotangent: Array, *known: Array) -> Array:
    is_kernel = product.primitive is lax.conv_general_dilated_p and index == 1
    like = dataclasses.replace(product, out_dtype=aval.dtype, is_kernel_gradient=is_kernel)
    if product.settings and not product.gradient_of:
        return jaxops_product(dataclasses.replace(like, gradient_of=(index, aval)), cotangent, *known)
    return _like_float32(functools.partial(product.uncast_gradient, index, aval), [cotangent, *known], like)


def _transpose(cotangent: Any, *operands: Any, product: Matmul, jaxpr: Any) -> list[Any]:
    gradients: list[Any] = [None] * len(operands)
    if type(cotangent) is not ad.Zero:
        index = 0 if ad.is_undefined_primal(operands[0]) else 1
        known = [*operands[:index], *operands[index + 1 :]]
        # The operand's own type: where that is `reduced`, its gradient's is `unreduced`.
        aval = jaxpr.in_avals[index]
        gradients[index] = jaxops_product_gradient(product, index, aval, cotangent, *known)
    return gradients


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, product: Matmul, jaxpr: Any
) -> Any:
    if all(axis is None for axis in axes):
        return product_p.bind(*operands, product=product, jaxpr=jaxpr), None
    return _like_float32(jax.vmap(product.uncast, tuple(axes)), operands, product), 0


def _lowering(platform: str | None) -> Any:
    return mlir.lower_fun(
        lambda *operands, product, jaxpr: product.evaluate(*operands, platform=platform),
        multiple_results=False,
    )


@product_p.def_impl
def _impl(*operands: Array, product: Matmul, jaxpr: Any) -> Array:
    return product.evaluate(*operands, platform=default_platform())


def _as_replaced(eqn: Any) -> compat.StandIn:
    product = eqn.params["product"]
    params = dict(product.params, precision=None, preferred_element_type=product.out_dtype)
    return product.primitive, [var.aval for var in eqn.invars], params


compat.show_to_checkpoint_policies(product_p, _as_replaced)
# Newer JAX rewrites whatever has an `unreduced` type into other primitives before it lowers.
product_p.to_lojax = _impl  # type: ignore[method-assign, assignment, unused-ignore]
product_p.def_abstract_eval(lambda *avals, product, jaxpr: jaxpr.out_avals[0])
mlir.register_lowering(product_p, _lowering(None))
for _platform in ("cpu", *_GPUS):
    mlir.register_lowering(product_p, _lowering(_platform), platform=_platform)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
