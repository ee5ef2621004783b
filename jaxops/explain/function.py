"""`explain`: what a function computes in which dtype, and which implementation runs each of our ops."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from jaxops.amp import lists
from jaxops.amp.eight_bits import spared_in
from jaxops.amp.verdicts import reason_in
from jaxops.backends import devices
from jaxops.backends.stage import Avals, Kernel
from jaxops.base import validate
from jaxops.base.packed import is_packed
from jaxops.dispatch.kernel_call import kernel_p, reference_jaxpr
from jaxops.dispatch.packed import is_read_packed
from jaxops.dispatch.site import Site
from jaxops.explain.flops import flops_of
from jaxops.explain.fusions import coverage, fusions, listed, near_misses
from jaxops.explain.report import Report, Row
from jaxops.ir.calls import Call, body_of, inner_jaxprs, is_call
from jaxops.ir.tracing import trace
from jaxops.ir.walk import Visit, walk

_DTYPES = ("float16", "bfloat16", "float32")
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "rocm": "rocm", "tpu": "tpu"}


def _site(visit: Visit, platform: str, count: int) -> Site:
    """In a program for so many devices."""
    maps = [call for call in visit.callers if is_call(call, Call.SHARD_MAP) and body_of(call).outvars]
    if not maps:
        return Site(platform, count)
    mesh = body_of(maps[-1]).outvars[0].aval.sharding.mesh
    shards = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return Site(platform, shards, is_in_shard_map=True)


def _devices(eqn: JaxprEqn) -> int:
    values = [
        value for param in eqn.params.values() for value in (param if type(param) is tuple else [param])
    ]
    values += [getattr(var.aval, "sharding", None) for var in eqn.invars]
    return max([1, *(value.mesh.size for value in values if isinstance(value, jax.sharding.NamedSharding))])


def _dtype(eqn: JaxprEqn) -> str:
    if eqn.primitive is kernel_p:
        stage = eqn.params["call"].stage
        return stage.eight_bits or stage.compute_dtype.name
    dtypes = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars) if hasattr(var.aval, "dtype")]
    return next((dtype.name for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)), "other")


def _with_inner_kernels(visits: Iterable[Visit]) -> Iterator[Visit]:
    """Those that a kernel runs in each block count once."""
    for visit in visits:
        yield visit
        if (eqn := visit.eqn).primitive is kernel_p and eqn.params["call"].stage.calls_ops:
            with eqn.ctx.manager:
                jaxpr = reference_jaxpr(eqn.params["call"], *(var.aval for var in eqn.invars)).jaxpr
            live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
            yield from walk(live, callers=visit.path)


def _reasons(visit: Visit) -> str:
    """Why autocast keeps more of a matmul's digits than it might."""
    return "; ".join(filter(None, [reason_in(visit.scopes), spared_in(visit.scopes)]))


def _unpackings(kernel: Kernel, operands: Avals) -> Iterator[str]:
    for name, operand in operands.items():
        if is_packed(operand):
            when = "inside the kernel" if is_read_packed(kernel, name, operand) else "first"
            yield f"an operand in {operand.format} is unpacked {when}"


def _rows(visits: Sequence[Visit], platform: str) -> tuple[Row, ...]:
    device_count = max((_devices(visit.eqn) for visit in visits), default=1)
    counts: dict[tuple[str, str, str], collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )
    for visit in _with_inner_kernels(visits):
        if inner_jaxprs(eqn := visit.eqn):
            continue
        key = (
            eqn.primitive.name,
            "",
            _reasons(visit) if eqn.primitive.name in lists.PRODUCTS else "",
        )
        if eqn.primitive is kernel_p:
            call, avals = eqn.params["call"], [var.aval for var in eqn.invars]
            site = _site(visit, platform, device_count)
            with devices.on_mesh_of(avals):
                choice = call.choose(avals, site)
            request = _reasons(visit) if call.stage.listed_as else ""
            request = f"in {call.stage.eight_bits}" if call.stage.eight_bits else request
            remark = call.stage.remark(1 if choice.is_partitioned else site.shards)
            whys = filter(
                None, [request, choice.why, remark, *_unpackings(choice.kernel, call.example(avals))]
            )
            key = (call.stage.name, choice.implementation, "; ".join(whys))
        dtype = _dtype(eqn)
        counts[key][dtype if dtype in _DTYPES else "other"] += visit.repeats
    rows = [Row(op, **count, implementation=name, why=why) for (op, name, why), count in counts.items()]
    return tuple(sorted(rows, key=lambda row: not row.implementation))


def explain(fn: Callable[..., Any], *, platform: str | None = None) -> Callable[..., Report]:
    """Returns a function that traces `fn` on its arguments, without running it, and reports on its ops.

    A scan's body counts once for each step. A while loop's body, and each branch of a cond, counts once.
    Under `autocast(..., fuse=True)`, the report opens with how many of the softmaxes, norms and matmuls were
    fused. Its `fused` lists the ops that replaced them, and its `near_misses` the rest, each with your line
    and the reason.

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
        visits = list(walk(live))
        flops = sum(each.repeats * flops_of(each.eqn) for each in visits if not inner_jaxprs(each.eqn))
        platform_here = _PLATFORMS[platform or jax.default_backend()]
        rows, calls = _rows(visits, platform_here), fusions(visits)
        return Report(platform_here, rows, listed(calls), near_misses(jaxpr), flops, coverage(jaxpr, calls))

    return report
