"""`explain`: what a function computes in which dtype, and which implementation runs each of our ops."""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxops import compat, validate
from jaxops.amp import lists
from jaxops.amp.verdicts import reason_in
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.site import Site
from jaxops.flops import flops_of
from jaxops.fusion.scopes import Fusion, NearMiss, fusions, near_misses
from jaxops.tracing import trace

_DTYPES = ("float16", "bfloat16", "float32")
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "rocm": "rocm", "tpu": "tpu"}


@dataclasses.dataclass(frozen=True)
class Row:
    """The calls of one op, by the dtype that they compute in. Only our ops have an implementation.

    `why` gives the reason for a fallback to XLA, or for a product that autocast treats specially.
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


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclasses.dataclass(frozen=True)
class Report:
    """Prints as a table, with our ops first. Above it are what autocast fused and nearly fused, if any.

    Attributes:
        platform: The one that the implementations were chosen for.
        rows: A `Row` for each kind of op.
        fused: A `Fusion` for each kind of layer that `fuse=True` replaced.
        near_misses: A `NearMiss` for each line and reason that kept something from fusing.
        flops: Two for each multiply-add of a product, and one for each element of any other arithmetic.
            Unlike XLA's `cost_analysis`, it counts our kernels. Inside `shard_map`, it counts one device's
            share.
    """

    platform: str
    rows: tuple[Row, ...]
    fused: tuple[Fusion, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()
    flops: int = 0

    @property
    def kernels(self) -> tuple[Row, ...]:
        """The rows of our own ops."""
        return tuple(row for row in self.rows if row.implementation)

    def __repr__(self) -> str:
        ops = _table([field.name for field in dataclasses.fields(Row)], map(dataclasses.astuple, self.rows))
        fused = [(f.op, f.activation or "-", "yes" if f.bias else "no", f.calls) for f in self.fused]
        missed = [(miss.op, os.path.basename(miss.source), miss.why) for miss in self.near_misses]
        above: list[tuple[list[str], list[Any]]] = [
            (["fused", "activation", "bias", "calls"], fused),
            (["near miss", "source", "why"], missed),
        ]
        return "\n\n".join(
            [*(_table(header, rows) for header, rows in above if rows), ops, f"{self.flops:,} FLOPs"]
        )


class _Step(NamedTuple):
    eqn: JaxprEqn
    repeats: int
    mesh: Any  # Of a shard_map around it.
    scopes: tuple[str, ...]


def _walk(jaxpr: Any, repeats: int = 1, mesh: Any = None, outer: tuple[str, ...] = ()) -> Iterator[_Step]:
    for eqn in jaxpr.eqns:
        scopes = (*outer, *compat.scope_names(eqn))
        yield _Step(eqn, repeats, mesh, scopes)
        inner_repeats = repeats * eqn.params["length"] if eqn.primitive.name == "scan" else repeats
        for inner in _bodies(eqn):
            is_map = eqn.primitive.name == "shard_map" and inner.outvars
            yield from _walk(
                inner, inner_repeats, inner.outvars[0].aval.sharding.mesh if is_map else mesh, scopes
            )


def _bodies(eqn: JaxprEqn) -> list[Any]:
    # The jaxpr of a scatter or reduction only says how elements combine.
    if eqn.primitive.name.startswith(("scatter", "reduce")):
        return []
    return list(jaxprs_in_params(eqn.params))


def _devices(eqn: JaxprEqn) -> int:
    values = [
        value for param in eqn.params.values() for value in (param if type(param) is tuple else [param])
    ]
    values += [getattr(var.aval, "sharding", None) for var in eqn.invars]
    return max([1, *(value.mesh.size for value in values if isinstance(value, jax.sharding.NamedSharding))])


def _dtype(eqn: JaxprEqn) -> str:
    if eqn.primitive is kernel_p:
        return eqn.params["call"].stage.compute_dtype.name
    dtypes = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars) if hasattr(var.aval, "dtype")]
    return next((dtype.name for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)), "other")


def _rows(steps: Sequence[_Step], platform: str) -> tuple[Row, ...]:
    devices = max((_devices(step.eqn) for step in steps), default=1)
    counts: dict[tuple[str, str, str], collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )
    for eqn, repeats, mesh, scopes in steps:
        if _bodies(eqn):
            continue
        key = (eqn.primitive.name, "", reason_in(scopes) if eqn.primitive.name in lists.PRODUCTS else "")
        if eqn.primitive is kernel_p:
            shards = devices
            if mesh is not None:
                shards = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
            call = eqn.params["call"]
            choice = call.choose([var.aval for var in eqn.invars], Site(platform, shards))
            request = reason_in(scopes) if call.stage.listed_as else ""
            whys = filter(None, [request, choice.why, call.stage.remark(shards)])
            key = (call.stage.name, choice.implementation, "; ".join(whys))
        dtype = _dtype(eqn)
        counts[key][dtype if dtype in _DTYPES else "other"] += repeats
    rows = [Row(op, **count, implementation=name, why=why) for (op, name, why), count in counts.items()]
    return tuple(sorted(rows, key=lambda row: not row.implementation))


def explain(fn: Callable[..., Any], *, platform: str | None = None) -> Callable[..., Report]:
    """Returns a function that traces `fn` on its arguments, without running it, and reports on its ops.

    A scan's body counts once for each step. A while loop's body, and each branch of a cond, counts once.
    The report's `fused` lists what `autocast(..., fuse=True)` replaced. Its `near_misses` lists what nearly
    matched, each with your line and the reason.

    Args:
        fn: Any JAX function. Arguments that aren't arrays or `jax.ShapeDtypeStruct`s stay static.
        platform: "cpu", "gpu" (or "cuda"), "rocm" or "tpu". By default, JAX's default back end.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x = jnp.ones((8, 8), jnp.bfloat16)
        >>> jaxops.explain(jaxops.linear, platform="rocm")(x, x)
        op              float16  bfloat16  float32  other  implementation  why
        linear_forward  0        1         0        0      xla             there are no kernels for rocm
        <BLANKLINE>
        1,024 FLOPs
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {fn!r}")
    if platform is not None:
        platform = validate.one_of("platform", platform, _PLATFORMS)

    def report(*args: Any, **kwargs: Any) -> Report:
        jaxpr = trace(fn, args, kwargs).jaxpr.jaxpr
        live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        steps = list(_walk(live))
        flops = sum(step.repeats * flops_of(step.eqn) for step in steps if not _bodies(step.eqn))
        platform_here = _PLATFORMS[platform or jax.default_backend()]
        return Report(platform_here, _rows(steps, platform_here), fusions(live), near_misses(jaxpr), flops)

    return report
