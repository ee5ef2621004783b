"""`linear`: a matrix product fused with its bias and activation."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops import activations, checks
from jaxops.dispatch import Labels, Op, Run, Shapes, Wanted, apply, by_operand, gradient_dtypes
from jaxops.dispatch.sharding import resharded
from jaxops.dtypes import FLOAT16, common_dtype, result_dtype, working_dtype
from jaxops.kernels.linear_stages import Layer, LinearBackward, LinearForward
from jaxops.kernels.stage import Arrays
from jaxops.kernels.xla.linear import forward_epilogue
from jaxops.ops.layer import checked_layer, layer_labels
from jaxops.settings import current_settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Op):
    name = "linear"
    layer: Layer

    def _stage(self, results: tuple[str, ...]) -> LinearForward:
        dtypes = {
            "out": self.out_dtype,
            "preactivation": common_dtype(self.layer.compute_dtype, self.out_dtype),
        }
        return LinearForward(layer=self.layer, result_dtypes=tuple((name, dtypes[name]) for name in results))

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        layer = self.layer
        # ReLU's output has the pre-activation's sign, unless float16 loses small values of a wider range.
        underflows = self.out_dtype == FLOAT16 and layer.compute_dtype != FLOAT16
        kept = "out" if layer.activation == "relu" and not underflows else "preactivation"
        keeps = bool(perturbed and layer.activation)
        names = ("out", "preactivation") if keeps and kept == "preactivation" else self.results
        results = run(self._stage(names), operands)

        saved = {name: operands[name] for name, user in (("x", "w"), ("w", "x")) if user in perturbed}
        if keeps:
            saved["preactivation"] = results[kept]
        return {name: results[name] for name in self.results}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        layer = self.layer
        if "preactivation" in cotangents:
            layer, dout = dataclasses.replace(layer, activation=None), self._total_dz(saved, cotangents)
        else:
            dout = cotangents["out"]
        stage = LinearBackward(layer=layer, result_dtypes=gradient_dtypes(wanted, ("x", "w", "bias")))
        return by_operand(run(stage, {"dout": dout, **saved}))

    def _total_dz(self, saved: Arrays, cotangents: Arrays) -> Array:
        """The gradient of a returned pre-activation, plus what reaches it through the activation."""
        working = working_dtype(self.layer.compute_dtype, self.out_dtype)
        terms = {name: cotangent.astype(working) for name, cotangent in cotangents.items()}
        if "out" in terms and self.layer.activation:
            terms["out"] *= activations.slope(self.layer.activation, saved["preactivation"].astype(working))
        return functools.reduce(lax.add, terms.values())

    def in_dtype(self, dtype: Any) -> Op:
        return Op.in_dtype(dataclasses.replace(self, layer=self.layer.in_dtype(dtype)), dtype)

    def labels(self, shapes: Shapes) -> Labels:
        return layer_labels(self.layer, len(shapes["x"]))

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        if "k" not in mesh_axes:
            return call(self, operands)
        # Each device has a part of every sum. Bias, activation and rounding wait for the whole.
        layer = dataclasses.replace(self.layer, activation=None)
        product = Linear(
            layer=layer, out_dtype=working_dtype(layer.compute_dtype), out_dtype_is_explicit=True
        )
        part = call(product, {"x": operands["x"], "w": operands["w"]})["out"]
        return forward_epilogue(
            self._stage(self.results), lax.psum(part, mesh_axes["k"]), operands.get("bias")
        )


def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    policy: Any = None,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    out_sharding: Any = None,
    axis_name: Hashable | None = None,
    return_preactivation: bool = False,
    implementation: str | None = None,
) -> Any:
    """Computes `activation(x @ w + bias)` in float32, and rounds it once.

    Each gradient has its input's dtype and is rounded once too, so a float32 weight used in bfloat16 gets a
    gradient that never passed through bfloat16.

    Args:
        x: `[..., K]`, or `[K, ...]` with `transpose_x`.
        w: `[K, N]`, or `[N, K]` with `transpose_w`.
        bias: `[N]`. It is added unrounded.
        activation: None, "relu", "squared_relu", "sigmoid", "silu", "gelu" (exact) or "gelu_tanh".
        transpose_x: Whether the first axis of `x` is the contracted one.
        transpose_w: Whether the last axis of `w` is the contracted one.
        policy: A `Policy`, its string or a `jmp.Policy`. `x` and `w` are rounded to its compute dtype, which
            is also the result's. Without one, the arrays promote as in `jax.numpy`.
        precision: For float32 products, as in `jnp.matmul`.
        out_dtype: Overrides the result's dtype, for instance to get float32 logits.
        out_sharding: The result's sharding on an Explicit mesh.
        axis_name: The `shard_map` axis, or axes, over which K is sharded. The parts are summed in float32
            before the bias and activation.
        return_preactivation: Also return `x @ w + bias`, for `linear_grad`.
        implementation: "xla", "ffi", "pallas_gpu", "pallas_tpu", or None for the best. A named one raises if
            it can't run.

    Returns:
        The `[..., N]` array, or the pair `(result, preactivation)`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x, w = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, -1.0], [1.0, -1.0]])
        >>> jaxops.linear(x, w, jnp.ones(2), activation="relu", policy="c=bf16")
        Array([[4, 0]], dtype=bfloat16)
    """
    operands = {"x": checks.float_array("x", x), "w": checks.float_array("w", w)}
    layer, shape = checked_layer(
        operands["x"], operands["w"], activation, transpose_x, transpose_w, policy, precision
    )
    if bias is not None:
        operands["bias"] = checks.shaped_array("bias", bias, shape[-1:], f"to match w {operands['w'].shape}")
    promoted = result_dtype(*operands.values()) if policy is None else layer.compute_dtype
    dtype = promoted if out_dtype is None else checks.float_dtype("out_dtype", out_dtype)
    names = (
        ("out", "preactivation") if checks.flag("return_preactivation", return_preactivation) else ("out",)
    )

    op = Linear(results=names, layer=layer, out_dtype=dtype, out_dtype_is_explicit=out_dtype is not None)
    call = functools.partial(apply, current_settings(implementation))
    results = op.on_shards(call, operands, {} if axis_name is None else {"k": axis_name})
    if out_sharding is not None:
        results = {name: resharded(result, out_sharding) for name, result in results.items()}
    return (results["out"], results["preactivation"]) if return_preactivation else results["out"]
