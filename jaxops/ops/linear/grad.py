"""`linear_grad`: the backward of `linear`, callable alone."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.backends.stage import Arrays
from jaxops.base import validate
from jaxops.base.dtypes import working_dtype
from jaxops.base.packed import refuse_gradient
from jaxops.base.settings import current_settings
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, apply
from jaxops.dispatch.sharding import explicit_mesh, resharded, summed_over, varying_axes
from jaxops.ops.linear.arguments import checked_layer
from jaxops.ops.linear.layer import Layer, layer_labels
from jaxops.ops.linear.quantized import backward_stage
from jaxops.recipe import Recipe

_ACCUMULATORS = {"dw": "w_sum", "dbias": "bias_sum"}


class LinearGrads(NamedTuple):
    """The gradients of `linear`. One that wasn't asked for is None."""

    x: Array | None = None
    w: Array | None = None
    bias: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearGrad(Op):
    name = "linear_grad"
    listed_as = "linear"
    multiplies = True
    layer: Layer
    result_dtypes: tuple[Any, ...]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        dtypes = dict(zip(self.results, self.result_dtypes, strict=True))
        # Under shard_map, a gradient is summed until it varies like its accumulator, or else like x or w.
        across, late = {}, {}
        for result in self.results:
            sources = {"dx": ("dout", "w"), "dw": ("dout", "x"), "dbias": ("dout",)}[result]
            like = operands.get(_ACCUMULATORS.get(result, "x"), operands["w"])
            inputs = [operands[name] for name in (*sources, "preactivation") if name in operands]
            if axes := varying_axes(*inputs) - varying_axes(like):
                across[result], late[_ACCUMULATORS.get(result)] = axes, result

        unrounded = {
            name: working_dtype(dtype) if name in across else dtype for name, dtype in dtypes.items()
        }
        stage = backward_stage(self.layer, tuple(unrounded.items()))
        results = run(stage, {name: operand for name, operand in operands.items() if name not in late})
        for result, axes in across.items():
            total = summed_over(results[result], axes)
            if (accumulator := _ACCUMULATORS.get(result)) in operands:
                total += operands[accumulator].astype(total.dtype)
            results[result] = total.astype(dtypes[result])
        return results, {}

    def in_dtype(self, dtype: Any) -> Op:
        return dataclasses.replace(self, layer=self.layer.in_dtype(dtype))

    @property
    def asks_for_precision(self) -> bool:
        return self.layer.asks_for_precision

    def labels(self, shapes: Shapes) -> AxisLabels:
        return layer_labels(self.layer, len(shapes["x"]))

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)


def _checked_wrt(wrt: Any) -> list[str]:
    if isinstance(wrt, str):
        wrt = (wrt,)
    if not isinstance(wrt, Iterable):
        raise TypeError(f"wrt must be a sequence of 'x', 'w' and 'bias'; got {wrt!r}")
    names = {validate.one_of("each name in wrt", name, LinearGrads._fields) for name in wrt}
    return [name for name in LinearGrads._fields if name in names]


def _checked_accumulators(accumulate: Any, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    if accumulate is None:
        return {}
    if not isinstance(accumulate, LinearGrads):
        raise TypeError(f"accumulate must be a LinearGrads; got {type(accumulate).__name__}")
    return {
        name: validate.shaped_array(f"accumulate.{name}", value, shape, f"like {name}")
        for name, shape in shapes.items()
        if (value := getattr(accumulate, name)) is not None
    }


def linear_grad(
    dout: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    preactivation: ArrayLike | None = None,
    activation: str | None = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    policy: Any = None,
    precision: lax.PrecisionLike = None,
    quantize: str | Recipe | None = None,
    wrt: str | Iterable[str] = ("x", "w", "bias"),
    bias_dtype: DTypeLike | None = None,
    accumulate: LinearGrads | None = None,
    implementation: str | None = None,
) -> LinearGrads:
    """Computes the gradients of `linear`: with `dz = dout * activation'(preactivation)`, they are
    `dz @ w.T`, `x.T @ dz` and the sum of the rows of `dz`. Each is rounded once.

    Inside `shard_map`, each gradient is summed until it varies like its accumulator, or else like `x` or `w`.
    To put off the sum over the data axis, pass accumulators that vary over it. With `check_vma=False` nothing
    is summed.

    Args:
        dout: The gradient of the layer's output, `[..., N]`.
        x: As in `linear`. So are `w`, `activation`, the transposes, `policy`, `precision`,
            `quantize` and `implementation`.
        preactivation: From `linear(..., return_preactivation=True)`. An activation needs it. For "relu" the
            layer's output serves too.
        wrt: Which of "x", "w" and "bias" to compute. The others cost nothing.
        bias_dtype: The bias gradient's dtype. By default that of `accumulate.bias`, or else of `w`.
        accumulate: Its `w` and `bias`, where present, are added to their gradients before the rounding, and
            give them their dtypes. Donate them to `jax.jit` to update them in place. Its `x` is ignored.

    Returns:
        `LinearGrads(x, w, bias)`, with None for what isn't in `wrt`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x, w, dout = (jnp.ones(shape, jnp.bfloat16) for shape in [(1, 1), (1, 2), (1, 2)])
        >>> total = jaxops.LinearGrads(w=jnp.full((1, 2), 256, jnp.float32))
        >>> jaxops.linear_grad(dout, x, w, wrt="w", accumulate=total)
        LinearGrads(x=None, w=Array([[257., 257.]], dtype=float32), bias=None)
    """
    x, w = validate.float_array("x", x), validate.weight("w", w)
    layer, shape = checked_layer(x, w, activation, transpose_x, transpose_w, policy, precision, quantize)
    why = f"like the output for x {x.shape} and w {w.shape}"
    operands = {"x": x, "dout": validate.shaped_array("dout", dout, shape, why), "w": w}
    if preactivation is not None:
        operands["preactivation"] = validate.shaped_array("preactivation", preactivation, shape, why)
    elif layer.activation:
        raise ValueError(
            f"activation={activation!r} needs preactivation; got None. "
            "linear(..., return_preactivation=True) gives it."
        )

    names = _checked_wrt(wrt)
    refuse_gradient({"w": w} if "w" in names else {})
    sums = _checked_accumulators(accumulate, {"w": w.shape, "bias": shape[-1:]})
    like = {"x": x, "w": w} | sums
    dtypes = {"bias": w.dtype} | {name: array.dtype for name, array in like.items()}
    if bias_dtype is not None:
        dtypes["bias"] = validate.float_dtype("bias_dtype", bias_dtype)
        if "bias" in sums and sums["bias"].dtype != dtypes["bias"]:
            raise TypeError(
                f"accumulate.bias must have bias_dtype, {dtypes['bias']}; got {sums['bias'].dtype}"
            )
    operands |= {f"{name}_sum": array for name, array in sums.items() if name in names}

    settings = current_settings(implementation)
    if not names:
        return LinearGrads()
    results = tuple(f"d{name}" for name in names)
    op = LinearGrad(results=results, layer=layer, result_dtypes=tuple(dtypes[name] for name in names))
    gradients = dict(zip(names, apply(settings, op, operands).values(), strict=True))
    if explicit_mesh(operands.values()):
        for name in (name for name in names if name in like):
            gradients[name] = resharded(gradients[name], jax.typeof(like[name]).sharding.spec)
    return LinearGrads(**gradients)
