"""Which ops are timed at which sizes: MxKxN for products, BxTxNxH for attention, and MxN for the others."""

import math
from collections.abc import Sequence

from jaxops.backends.stage import Shape
from jaxops.ops.registry import SPECS
from jaxops.ops.specs.spec import Spec
from jaxops.tuning.case import Case

TABLE_OPS = ("linear+gelu", "swiglu", "geglu", "multiply-row", "dropout")
TABLE_SHAPES = [(2048, 768, 3072), (8192, 128, 512), (64, 4096, 4096), (1000, 333, 777), (4096, 4096)]
TABLE_SHAPES += [(1, 2048, 9, 64), (8, 512, 12, 64)]
# An accelerator is done with most of those before Python has dispatched the next call.
ACCELERATOR_SHAPES = [(16384, 768, 3072), (8192, 4096, 14336), (2048, 768, 3072), (16384, 8192), (4096, 4096)]
ACCELERATOR_SHAPES += [(8, 2048, 9, 64), (4, 4096, 16, 128)]
QUICK_SHAPES = [(512, 256, 512), (1024, 1024), (1, 512, 4, 64)]
SWEEP_SHAPES = [
    *[(8, 4, 128), (64, 128, 128), (2, 2048, 2048), (16384, 16, 64), (4096, 512, 10), (257, 129, 515)],
    *[(1024, 512, 1024), (20480, 768, 3072)],
    *[(32, 128), (316, 317), (65536, 3), (3, 100003), (2048, 1024), (40960, 4096)],
    *[(1, 16, 2, 16), (64, 8, 4, 32), (32, 32, 4, 16), (8, 64, 8, 64), (4, 197, 6, 64), (1, 1024, 1, 256)],
]


def specs() -> dict[str, Spec]:
    """By the name of each benchmark."""
    return {name: spec for spec in SPECS.values() for name in spec.timed}


def case(op: str, dtype: str, shape: Shape) -> Case:
    return Case.of(specs()[op], op, dtype, shape)


def cases(ops: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Case]:
    return [
        case(op, dtype, shape)
        for dtype in dtypes
        for op in ops
        for shape in shapes
        if len(shape) == specs()[op].timed[op].rank
    ]


def swept(ops: Sequence[str], dtypes: Sequence[str]) -> list[Case]:
    """Only the table's ops go up to the largest size. The others stop at the table's."""
    largest = {len(shape): shape for shape in sorted(TABLE_SHAPES, key=math.prod)}
    return [
        found
        if found.group in TABLE_OPS or math.prod(found.shape) <= math.prod(largest[len(found.shape)])
        else case(found.group, found.dtype, largest[len(found.shape)])
        for found in cases(ops, dtypes, SWEEP_SHAPES)
    ]
