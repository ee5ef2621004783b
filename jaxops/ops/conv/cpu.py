"""Convolutions on the CPU. The kernels take the channels last, and XLA moves them there."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.backends.native.call import call
from jaxops.backends.stage import Arrays, Avals, Kernel, Shape
from jaxops.ops.conv.geometry import OF_OUTPUT, Geometry
from jaxops.ops.conv.stages import ConvBackward, ConvForward, ConvStage
from jaxops.ops.linear.cpu import why_layer_is_unsupported
from jaxops.ops.linear.layer import matrix_sizes
from jaxops.ops.linear.matrices import backward_epilogue, call_on_matrices
from jaxops.ops.linear.stages import LinearBackward

_SPATIAL_AXES = 3
# A task holds at least one window, with the gaps in it, and all of its weights for 64 channels.
_LARGEST_WINDOW, _DEEPEST_SUM = 2**21, 2**17
# Each combination of places between the strides is a convolution of its own.
_MOST_PHASES = 4096
_NARROWEST_MATMUL = 32


def _order(geometry: Geometry, name: str) -> list[int]:
    """The axes of an array, in the kernels' order."""
    first, channels, *spatial = geometry.spec(name)
    return [*spatial, channels, first] if name in ("w", "dw") else [first, *spatial, channels]


def _three(sizes: Any, filler: int = 1) -> tuple[Any, ...]:
    return (filler,) * (_SPATIAL_AXES - len(sizes)) + tuple(sizes)


def _to_native(geometry: Geometry, name: str, array: Array) -> Array:
    return array if name == "bias" else jnp.moveaxis(array, _order(geometry, name), range(-geometry.rank, 0))


def _call(stage: ConvStage, operands: Arrays, results: dict[str, tuple[Shape, Any]]) -> Arrays:
    """The operands are in the kernels' layout already. The results are given, and come, in the user's."""
    geometry, rank = stage.geometry, stage.geometry.rank
    native = {
        name: ((*shape[:-rank], *(shape[axis] for axis in _order(geometry, name))), dtype)
        for name, (shape, dtype) in results.items()
    }
    shapes = {name: x.shape for name, x in operands.items()} | {
        name: shape for name, (shape, _) in native.items()
    }
    x, w, out = (shapes.get(name) or shapes[f"d{name}"] for name in ("x", "w", "out"))
    lows = [low for low, _ in geometry.padding]
    numbers = (
        _three(geometry.window_strides),
        _three(lows, 0),
        _three(geometry.rhs_dilation),
        _three(geometry.lhs_dilation),
    )
    found = call(
        f"jaxops_{stage.name}",
        operands,
        native,
        windows=np.array(
            [*map(_three, (x[1 - rank : -1], out[1 - rank : -1], w[:-2])), *numbers], np.int64
        ).T.ravel(),
        batch=math.prod(x[: 1 - rank]),
        groups=geometry.feature_group_count,
        inputs=w[-2],
        outputs=w[-1] // geometry.feature_group_count,
        compute_dtype=stage.compute_dtype.name,
        activation=stage.layer.activation or "identity",
    )
    return {name: jnp.moveaxis(found[name], range(-rank, 0), _order(geometry, name)) for name in results}


def _is_matmul(geometry: Geometry, operands: Avals) -> bool:
    """With one tap on every pixel, and wide enough that the kernels of `linear` are faster."""
    ones = {*geometry.kernel, *geometry.window_strides, *geometry.lhs_dilation, geometry.feature_group_count}
    widths = [geometry.size(operands, name, 1) for name in ("x", "dout") if name in operands]
    widths += [geometry.size(operands, "w", place) for place in (0, 1) if "w" in operands]
    return ones == {1} and not np.any(geometry.padding) and min(widths) >= _NARROWEST_MATMUL


def _as_matmul(handler: str, stage: ConvStage, native: Arrays) -> Arrays:
    geometry, rank = stage.geometry, stage.geometry.rank
    if "w" in native:
        native = native | {"w": native["w"].reshape(native["w"].shape[-2:])}
    found = call_on_matrices(handler, stage.layer, matrix_sizes(stage.layer, native), native, stage.dtypes)
    if "dw" in found:
        found["dw"] = jnp.expand_dims(found["dw"], range(rank - 2))
    return {
        name: x if name == "dbias" else jnp.moveaxis(x, range(-rank, 0), _order(geometry, name))
        for name, x in found.items()
    }


def _forward(stage: ConvForward, operands: Arrays) -> Arrays:
    shape = stage.geometry.output_shape(operands)
    native = {name: _to_native(stage.geometry, name, x) for name, x in operands.items()}
    if _is_matmul(stage.geometry, operands):
        return _as_matmul("jaxops_linear_forward", stage, native)
    return _call(stage, native, {name: (shape, dtype) for name, dtype in stage.result_dtypes})


def _backward(stage: ConvBackward, operands: Arrays) -> Arrays:
    geometry = stage.geometry
    native = {name: _to_native(geometry, name, x) for name, x in operands.items()}
    if _is_matmul(geometry, operands):
        return _as_matmul("jaxops_linear_backward", stage, native)
    of_output = {name: native.pop(name) for name in OF_OUTPUT if name in native}
    dz, results = backward_epilogue(
        LinearBackward(layer=stage.layer, result_dtypes=stage.result_dtypes), of_output
    )
    wanted = {
        name: (geometry.gradient_shape(name, operands), dtype)
        for name, dtype in stage.result_dtypes
        if name != "dbias"
    }
    return results | (_call(stage, native | {"dout": dz}, wanted) if wanted else {})


def _why_unsupported(stage: ConvStage, operands: Avals) -> str | None:
    geometry = stage.geometry
    if not 1 <= len(geometry.image) <= _SPATIAL_AXES:
        return f"the CPU kernels take one to three spatial axes; got {len(geometry.image)}"
    if geometry.batch_group_count > 1:
        return "the CPU kernels have no batch groups"
    shapes = {name: operand.shape for name, operand in operands.items()}
    shapes |= {
        name: geometry.gradient_shape(name, operands) for name in ("dx", "dw") if name in stage.results
    }
    shapes |= {"out": geometry.output_shape(operands)} if "out" in stage.results else {}
    if any(0 in shape for shape in shapes.values()):
        return "one of its arrays is empty"
    if (w := shapes.get("w", shapes.get("dw"))) is not None:
        outputs, inputs = (w[axis] for axis in geometry.spec("w")[:2])
        channels = max(inputs, outputs // geometry.feature_group_count if "dx" in shapes else 0, 16)
        span = math.prod(
            (size - 1) * step + 1 for size, step in zip(geometry.kernel, geometry.rhs_dilation, strict=True)
        )
        if span * channels > _LARGEST_WINDOW or math.prod(geometry.kernel) * channels > _DEEPEST_SUM:
            return "one window is too large for the CPU kernels to hold"
    if max(map(math.prod, (geometry.window_strides, geometry.lhs_dilation))) > _MOST_PHASES:
        return f"its strides or its input's dilations multiply to more than {_MOST_PHASES}"
    return why_layer_is_unsupported(stage, operands)


KERNELS: dict[type[ConvStage], tuple[Kernel, ...]] = {
    ConvForward: (Kernel(_forward, _why_unsupported),),
    ConvBackward: (Kernel(_backward, _why_unsupported),),
}
