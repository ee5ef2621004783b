"""What `explain` returns, and how it prints."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

from jaxops.fusion.scopes import Fusion, NearMiss, TiledFusion


@dataclasses.dataclass(frozen=True)
class Row:
    """The calls of one op, by the dtype that they compute in. Only our ops have an implementation.

    `why` gives the reason for a fallback to XLA, or for a matmul that autocast treats specially.
    """

    op: str
    float16: int = 0
    bfloat16: int = 0
    float32: int = 0
    other: int = 0
    implementation: str = ""
    why: str = ""

    @property
    def calls(self) -> int:
        """In any dtype."""
        return self.float16 + self.bfloat16 + self.float32 + self.other


@dataclasses.dataclass(frozen=True)
class Coverage:
    """How many `fuse=True` replaced of the "attention", "losses", "norms", "matmuls" or "other softmaxes"."""

    kind: str
    fused: int
    total: int


def aligned(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclasses.dataclass(frozen=True)
class Report:
    """Prints as a table, with our ops first. Above it is what `fuse=True` replaced, and what it left.

    Attributes:
        platform: The one that the implementations were chosen for.
        rows: A `Row` for each kind of op.
        fused: A `Fusion` for each kind of layer that `fuse=True` replaced, and a `TiledFusion` for each
            region that it runs in blocks.
        near_misses: A `NearMiss` for each line and reason that kept something from fusing.
        flops: Two for each multiply-add of a matmul, and one for each element of any other arithmetic.
            Unlike XLA's `cost_analysis`, it counts our kernels. Inside `shard_map`, it counts one device's
            share.
        coverage: A `Coverage` for each kind of thing that `fuse=True` looks for.
    """

    platform: str
    rows: tuple[Row, ...]
    fused: tuple[Fusion, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()
    flops: int = 0
    coverage: tuple[Coverage, ...] = ()

    @property
    def summary(self) -> str:
        """Such as "attention 2 of 2, losses 0 of 1, norms 5 of 5, matmuls 8 of 9". Empty without fusion."""
        return ", ".join(f"{each.kind} {each.fused} of {each.total}" for each in self.coverage)

    @property
    def kernels(self) -> tuple[Row, ...]:
        """The rows of our own ops."""
        return tuple(row for row in self.rows if row.implementation)

    def __repr__(self) -> str:
        ops = aligned([field.name for field in dataclasses.fields(Row)], map(dataclasses.astuple, self.rows))
        regions = [f for f in self.fused if isinstance(f, TiledFusion)]
        fused = [
            (f.op, f.activation or "-", "yes" if f.bias else "no", f.calls)
            for f in self.fused
            if f not in regions
        ]
        tiled = [(os.path.basename(f.source), f.calls, f"{f.saved_bytes / 2**20:,.0f}") for f in regions]
        missed = [(miss.op, os.path.basename(miss.source), miss.why) for miss in self.near_misses]
        above: list[tuple[list[str], list[Any]]] = [
            (["fused", "activation", "bias", "calls"], fused),
            (["tiled", "calls", "MiB saved"], tiled),
            (["near miss", "source", "why"], missed),
        ]
        return "\n\n".join(
            [
                *filter(None, [self.summary]),
                *(aligned(header, rows) for header, rows in above if rows),
                ops,
                f"{self.flops:,} FLOPs",
            ]
        )
