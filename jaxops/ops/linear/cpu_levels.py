"""`linear` in int8 on the CPU. Each operand is rounded by a call of its own, so XLA merges equal ones."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array

from jaxops.backends.native.call import call, why_not_dtypes
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.linear.layer import Layer, matrix_sizes
from jaxops.ops.linear.levels import ROTATION_SIZE, Levels
from jaxops.ops.linear.matrices import backward_epilogue, call_on_matrices
from jaxops.ops.linear.quantized import SAVED_LEVELS, QuantizedBackward, QuantizedForward, QuantizeInput
from jaxops.recipe import INT8


def _levels(layer: Layer, matrix: Array, depth_major: bool, **waits_for: Array) -> Levels:
    lines, depth = matrix.shape[:: -1 if depth_major else 1]
    results = {
        "levels": ((lines, depth + -depth % ROTATION_SIZE), np.dtype(np.int8)),
        "scales": ((lines,), FLOAT32),
    }
    sizes: dict[str, Any] = {"lines": lines, "depth": depth, "depth_major": depth_major}
    found = call(
        "jaxops_quantize",
        {"x": matrix, **waits_for},
        results,
        compute_dtype=layer.compute_dtype.name,
        **sizes,
    )
    return Levels(found["levels"], found["scales"])


def _multiply(
    a: Levels, b: Levels, dtypes: dict[str, Any], more: Arrays, activation: str | None = None
) -> Arrays:
    (m, k), n = a.values.shape, len(b.values)
    operands = {"left": a.values, "left_scales": a.scales, "right": b.values, "right_scales": b.scales}
    results = {name: ((m, n), dtype) for name, dtype in dtypes.items()}
    return call(
        "jaxops_multiply_levels",
        operands | more,
        results,
        {"addend": "out"},
        m=m,
        k=k,
        n=n,
        activation=activation or "identity",
    )


def _x_levels(layer: Layer, x: Array, sums_rows: bool) -> Levels:
    rows, k, _ = matrix_sizes(layer, {"x": x})
    matrix = x.reshape((k, math.prod(rows)) if layer.transpose_x else (math.prod(rows), k))
    return _levels(layer, matrix, sums_rows != layer.transpose_x)


def _forward(stage: QuantizedForward, operands: Arrays) -> Arrays:
    layer = stage.layer
    rows, _, n = matrix_sizes(layer, operands)
    x = _x_levels(layer, operands["x"], False)
    w = _levels(layer, operands["w"], not layer.transpose_w, after=x.scales)
    bias = {"bias": operands["bias"]} if "bias" in operands else {}
    results = _multiply(x, w, stage.dtypes, bias, layer.activation)
    return {name: result.reshape(*rows, n) for name, result in results.items()}


def _input(stage: QuantizeInput, operands: Arrays) -> Arrays:
    return dict(zip(SAVED_LEVELS, _x_levels(stage.layer, operands["x"], True), strict=True))


def _backward(stage: QuantizedBackward, operands: Arrays) -> Arrays:
    layer, sizes = stage.layer, matrix_sizes(stage.layer, operands)
    rows, k, n = sizes
    dz, results = backward_epilogue(stage, operands)
    matrix = dz.reshape(math.prod(rows), n)
    if "dx" in stage.products_in_8_bits:
        gradient = _levels(layer, matrix, False)
        # Otherwise XLA rounds every layer's weight before the step starts, and keeps them all.
        pair = gradient, _levels(layer, operands["w"], layer.transpose_w, after=gradient.scales)
        a, b = pair[::-1] if layer.transpose_x else pair
        dx = _multiply(a, b, {"out": stage.dtypes["dx"]}, {})["out"]
        results["dx"] = dx.reshape((k, *rows) if layer.transpose_x else (*rows, k))
    if "dw" in stage.products_in_8_bits:
        x = (
            _x_levels(layer, operands["x"], True)
            if "x" in operands
            else Levels(*(operands[name] for name in SAVED_LEVELS))
        )
        pair = x, _levels(layer, matrix, True)
        a, b = pair[::-1] if layer.transpose_w else pair
        addend = {"addend": operands["w_sum"]} if "w_sum" in operands else {}
        results["dw"] = _multiply(a, b, {"out": stage.dtypes["dw"]}, addend)["out"]
    if wide := {name: dtype for name, dtype in stage.result_dtypes if name not in results}:
        needed = ("w",) if "dx" in wide else ("x", "w_sum")
        inputs = {"dout": dz} | {name: x for name, x in operands.items() if name in needed}
        plain = dataclasses.replace(layer, activation=None)
        results |= call_on_matrices("jaxops_linear_backward", plain, sizes, inputs, wide)
    return results


def _why_unsupported(
    stage: QuantizedForward | QuantizeInput | QuantizedBackward, operands: Avals
) -> str | None:
    if any(stage.layer.formats(name) != (INT8, INT8) for name in stage.products_in_8_bits):
        return 'the CPU kernels have only the format that "int8" names'
    return why_not_dtypes(stage, operands)


KERNELS = {
    QuantizedForward: (Kernel(_forward, _why_unsupported),),
    QuantizeInput: (Kernel(_input, _why_unsupported),),
    QuantizedBackward: (Kernel(_backward, _why_unsupported),),
}
