"""The specs of `rms_norm` and `layer_norm`. A sample's option `given` names its operands after x."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.dtypes import BFLOAT16, FLOAT32, common_dtype
from jaxops.ops.norm import layer_norm, oracle, rms_norm
from jaxops.ops.specs.bounds import Bound, elementwise, require
from jaxops.ops.specs.float64 import f64, sum_to, ulp
from jaxops.ops.specs.samples import Operand, Sample, SampleSizes, placing, sample, turn_of
from jaxops.ops.specs.spec import Benchmark, Expected, Spec, Subject

# What float32 may lose of the terms that make a result.
_CANCELLATION = 1e-6


def _sample(x: Operand, given: dict[str, np.dtype], **options: Any) -> Sample:
    others = (
        Operand(x.shape if name == "residual" else x.shape[-1:], dtype) for name, dtype in given.items()
    )
    sums = [common_dtype(x.dtype, given["residual"])] if "residual" in given else []
    return dataclasses.replace(
        sample(x, *others, given=tuple(given), **options), result_dtypes=(x.dtype, *sums)
    )


def _by_name(
    function: Callable[..., Any], x: Array, *others: Array, given: Sequence[str], **options: Any
) -> Any:
    return function(x, **dict(zip(given, others, strict=True)), **options)


def _plain(
    centres: bool, x: Array, scale: Array, bias: Any = None, residual: Any = None, scale_offset: float = 0
) -> Any:
    total = x if residual is None else x + residual
    wide = total.astype(jnp.promote_types(total.dtype, FLOAT32))
    if centres:
        wide = wide - wide.mean(-1, keepdims=True)
    out = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * (scale_offset + scale)
    out = (out if bias is None else out + bias).astype(x.dtype)
    return out if residual is None else (out, total)


def _with_sizes(centres: bool, sample: Sample, inputs: Sequence[np.ndarray]) -> Any:
    options = dict(sample.options)
    names = ("x", *options.pop("given"), "dout", "dsum")
    return oracle.norm(centres, **dict(zip(names, inputs, strict=False)), **options)


def _oracle(centres: bool, sample: Sample, *inputs: np.ndarray) -> dict[str, np.ndarray]:
    exact, given = _with_sizes(centres, sample, inputs)[0], sample.options["given"]
    names = ["out", *["sum"] * ("residual" in given), "dx", *(f"d{name}" for name in given)]
    return {name: exact[name] for name in names}


def bound_of(exact: np.ndarray, sizes: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> Bound:
    """The bound of docs/norms.md, from the two results of the oracle."""
    if exact.shape == shape:
        return elementwise(exact, dtype, _CANCELLATION * sizes)
    exact, slack = sum_to(exact, shape), _CANCELLATION * sum_to(sizes, shape)

    def bound(got: np.ndarray) -> None:
        require((got.dtype, got.shape) == (dtype, shape), f"is {got.dtype}{got.shape}, not {dtype}{shape}")
        is_close = np.abs(f64(got) - exact) <= ulp(exact, dtype) / 2 + slack
        wrong = np.count_nonzero(~(is_close | np.isnan(exact) & np.isnan(f64(got))))
        require(not wrong, f"has {wrong} of {got.size} sums that aren't rounded once")

    return bound


def _bound(centres: bool, expected: Expected) -> Bound:
    sizes = _with_sizes(centres, expected.sample, expected.inputs)[1][expected.name]
    return bound_of(expected.exact, sizes, expected.shape, expected.dtype)


def _shift(values: np.ndarray) -> None:
    values += 300


def _checked(parameters: Sequence[str], dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    turn = turn_of(dtype)
    yield _sample(Operand(shapes[turn], dtype, 4, edit=_shift), dict.fromkeys(parameters, FLOAT32))
    x = Operand(shapes[turn + 1], dtype, edit=placing(60000, -0.0, 2.0**-20))
    residual = FLOAT32 if dtype == BFLOAT16 else dtype
    yield _sample(x, dict.fromkeys(parameters, dtype) | {"residual": residual}, scale_offset=1.0)


def _spec(function: Callable[..., Any], parameters: Sequence[str], subject: Sample, axes: str) -> Spec:
    name, centres = function.__name__, function is layer_norm

    def timed(given: Sequence[str], dtype: np.dtype, *shape: int) -> Sample:
        return _sample(Operand(shape, dtype), dict.fromkeys(given, dtype))

    def in_torch(torch: Any, x: Any, *vectors: Any) -> Any:
        return getattr(torch.nn.functional, name)(x, x.shape[-1:], *vectors, eps=1e-6)

    def after_sum_in_torch(torch: Any, x: Any, residual: Any, *vectors: Any) -> Any:
        total = x + residual
        return in_torch(torch, total, *vectors), total

    alone = Benchmark(sample=functools.partial(timed, parameters), is_tuned=False, torch=in_torch)
    # In a step, a norm's neighbour is the residual sum before it, which fusion hands to the kernel.
    after_sum = Benchmark(
        sample=functools.partial(timed, ["residual", *parameters]), torch=after_sum_in_torch
    )

    return Spec(
        name=name,
        op=functools.partial(_by_name, function),
        plain=functools.partial(_by_name, functools.partial(_plain, centres)),
        oracle=functools.partial(_oracle, centres),
        bound=functools.partial(_bound, centres),
        checked=functools.partial(_checked, parameters),
        subjects={name: Subject(subject, axes, (f"{name}_forward", f"{name}_backward"))},
        timed={name: alone, f"residual+{name}": after_sum},
    )


_SMALL = Operand((8, 6, 64))
SPECS = (
    _spec(
        rms_norm,
        ["scale"],
        _sample(_SMALL, {"scale": BFLOAT16, "residual": BFLOAT16}, scale_offset=1.0),
        "b..,.,b..->b..,b..",
    ),
    _spec(
        layer_norm, ["scale", "bias"], _sample(_SMALL, {"scale": BFLOAT16, "bias": BFLOAT16}), "b..,.,.->b.."
    ),
)
