"""A convolution and its two gradients in XLA, in the user's own layout."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import working_dtype
from jaxops.dispatch.sharding import varying_along, varying_axes
from jaxops.ir import jaxprs
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.xla import rounded_to

# Runs JAX's primitive, given its operands and its parameters.
Convolve = Callable[[Array, Array, dict[str, Any]], Array]


def differentiably(layer: Layer) -> Convolve:
    """It rounds the operands, and not their tangents."""
    compute = layer.compute_dtype
    options: dict[str, Any] = {
        "precision": layer.precision if compute.itemsize > 2 else lax.Precision.HIGHEST,
        "preferred_element_type": None,
    }
    return lambda a, b, params: lax.conv_general_dilated(
        rounded_to(a, compute), rounded_to(b, compute), **params | options
    )


def storing(layer: Layer, dtype: np.dtype) -> Convolve:
    """The libraries sum in float32 whatever they store."""
    compute, options = layer.compute_dtype, {"precision": layer.precision, "preferred_element_type": dtype}
    return lambda a, b, params: lax.conv_general_dilated(
        a.astype(compute), b.astype(compute), **params | options
    )


def forward(geometry: Geometry, convolve: Convolve, x: Array, w: Array) -> Array:
    return geometry.split("out", convolve(geometry.merged("x", x), w, geometry.params), "x", x)


def gradient(geometry: Geometry, convolve: Convolve, result: str, operands: Arrays) -> Array:
    """dx or dw, from dout and the other operand. It is JAX's own rule, with `convolve` inside."""
    own, other = ("x", "w") if result == "dx" else ("w", "x")
    arrays = {name: geometry.merged(name, operands[name]) for name in ("dout", other)}
    arrays = {name: varying_along(x, varying_axes(*arrays.values())) for name, x in arrays.items()}
    types = [
        jax.typeof(x).update(dtype=working_dtype(*(x.dtype for x in arrays.values())), weak_type=False)
        for x in arrays.values()
    ]

    def transposed(dout: Array, known: Array) -> Array:
        def linear(operand: Array) -> Array:
            pair = {own: operand, other: known}
            return lax.conv_general_dilated(pair["x"], pair["w"], **geometry.params)

        return jax.linear_transpose(linear, types[0].update(shape=geometry.gradient_shape(result, arrays)))(
            dout
        )[0]

    def step(eqn: jaxprs.Equation, inputs: list[Array]) -> list[Array]:
        return (
            [convolve(inputs[0], inputs[1], eqn.params)]
            if eqn.primitive is lax.conv_general_dilated_p
            else jaxprs.bind(eqn, inputs)
        )

    (found,) = jaxprs.evaluate(jax.make_jaxpr(transposed)(*types), list(arrays.values()), step)
    return geometry.split("x", found, "dout", operands["dout"]) if result == "dx" else found
