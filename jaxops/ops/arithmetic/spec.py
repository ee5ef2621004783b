"""The specs of the four arithmetic ops, `concatenate` and `stochastic_round`."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops import arithmetic
from jaxops.ops.arithmetic import oracle
from jaxops.ops.specs.bounds import Bound, require
from jaxops.ops.specs.float64 import f64, rounded
from jaxops.ops.specs.samples import (
    DTYPES,
    MATRIX,
    ROWS,
    Operand,
    Sample,
    SampleSizes,
    Shape,
    sample,
    special,
    turn_of,
)
from jaxops.ops.specs.spec import Benchmark, Expected, Spec, Subject, rounded_once
from jaxops.testing import assert_within_ulps

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
_SMALL = (8, 6, 64)
_KEY: Any = np.array([0x243F6A88, 0x85A308D3], np.uint32)


def _wide(*shape: int) -> Operand:
    return Operand(shape, FLOAT32)


def _checked(name: str, dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    first = turn_of(dtype) + list(_OPERATORS).index(name)
    for turn in (first, first + 2):
        rows, cols = shape = shapes[turn]
        y_dtype = [dtype, *DTYPES.values()][(turn + turn_of(dtype)) % 4]
        y = Operand([(cols,), (rows, 1), shape, ()][turn % 4], y_dtype, least=0.5)
        # One NaN would be all that a scalar's gradient shows.
        yield sample(special(shape, dtype) if y.shape else Operand(shape, dtype), y, out_dtype=dtype)


def _arithmetic(name: str, along: str, compiled: dict[str, Sample]) -> Spec:
    def timed(dtype: np.dtype, rows: int, cols: int) -> Sample:
        y = Operand((cols,) if along == "row" else (rows, 1), dtype, least=0.5 * (name == "divide"))
        return sample(Operand((rows, cols), dtype), y)

    def exact(sample: Sample, *inputs: Any) -> dict[str, np.ndarray]:
        return dict(zip(("out", "dx", "dy"), oracle.arithmetic(name, *inputs), strict=True))

    return Spec(
        name=name,
        op=getattr(arithmetic, name),
        plain=getattr(jnp, name),
        oracle=exact,
        checked=functools.partial(_checked, name),
        subjects={
            name: Subject(sample(_SMALL, Operand((64,), least=0.5)), "b.c,c->b.c", ("arithmetic_backward",))
        },
        compiled={f"{name} {form}": each for form, each in compiled.items()},
        timed={
            f"{name}-{along}": Benchmark(
                sample=timed, joins_stream=True, torch=lambda torch, x, y: _OPERATORS[name](x, y)
            )
        },
        backward_reads_operands=name in ("multiply", "divide"),
    )


_PRODUCTS = {
    "row": sample(MATRIX, _wide(4096)),
    "whole": sample(MATRIX, _wide(*MATRIX)),
    "scalar": sample((3000001,), _wide()),
    "outer": sample((ROWS, 1), (1, 1000)),
    "per example": sample((8, 1000, 768), (8, 1, 768)),
    "channels": sample((8, 64, 56, 56), (64, 1, 1)),
}
_QUOTIENTS = {"column": sample(_wide(*MATRIX), _wide(ROWS, 1)), "row": sample(_wide(*MATRIX), _wide(4096))}


def _joined(sample: Sample, x: np.ndarray, y: np.ndarray, dout: np.ndarray) -> dict[str, np.ndarray]:
    dx, dy = np.split(dout, 2, sample.options["axis"])
    return {"out": np.concatenate([x, y], sample.options["axis"]), "dx": dx, "dy": dy}


def _checked_joins(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    shape = shapes[turn_of(dtype)]
    yield sample(special(shape, dtype), special(shape, FLOAT32), axis=0, out_dtype=dtype)


CONCATENATE = Spec(
    name="concatenate",
    op=lambda *parts, **options: arithmetic.concatenate(parts, **options),
    plain=lambda *parts, axis: jnp.concatenate(parts, axis),
    oracle=_joined,
    checked=_checked_joins,
    subjects={"concatenate": Subject(sample(_SMALL, _SMALL, axis=1), "b.c,b.c->b.c", ())},
    timed={
        "concatenate": Benchmark(
            sample=lambda dtype, rows, cols: sample(*[Operand((rows, -(-cols // 2)), dtype)] * 2, axis=1),
            torch=lambda torch, *parts: torch.cat(parts, 1),
        )
    },
    backward_reads_operands=False,
)


def _unbiased(expected: Expected) -> Bound:
    def bound(got: np.ndarray) -> None:
        require(got.dtype == expected.dtype, f"is {got.dtype}, not {expected.dtype}")
        assert_within_ulps(got, expected.exact, ulps=1)
        # Rounding to nearest would undo every one of these offsets.
        nearest = rounded(expected.exact, expected.dtype)
        offsets, moves = expected.exact - nearest, f64(got) - nearest
        slope = np.mean(moves * np.sign(offsets)) / np.mean(np.abs(offsets))
        require(abs(slope - 1) < 12 / math.sqrt(got.size), f"moves {slope:.2f} times as far as it should")

    return bound if expected.name == "out" else rounded_once(expected)


def _rounding(shape: Shape, dtype: np.dtype) -> Sample:
    return Sample((_wide(*shape),), {"dtype": dtype}, result_dtypes=(dtype,))


STOCHASTIC_ROUND = Spec(
    name="stochastic_round",
    op=functools.partial(arithmetic.stochastic_round, key=_KEY),
    plain=lambda x, dtype: +x,  # A subject's values are those that bfloat16 holds.
    oracle=lambda sample, x, dout: {"out": x, "dx": dout},
    bound=_unbiased,
    checked=lambda dtype, shapes: [] if dtype == FLOAT32 else [_rounding(shapes.tidy, dtype)],
    subjects={"stochastic_round": Subject(_rounding(_SMALL, BFLOAT16), "b.c->b.c", ())},
)
SPECS = (
    _arithmetic("add", "row", {"row": _PRODUCTS["row"]}),
    _arithmetic("subtract", "column", {}),
    _arithmetic("multiply", "row", _PRODUCTS),
    _arithmetic("divide", "row", _QUOTIENTS),
    CONCATENATE,
    STOCHASTIC_ROUND,
)
