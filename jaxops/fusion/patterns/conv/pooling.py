"""A max pool. Its op gains only on a CPU."""

import functools
import math
from collections.abc import Iterator

from jaxops.backends.stage import Arrays
from jaxops.fusion.pattern import Autocast, Match, Pattern
from jaxops.ir.graph import Graph, fits_our_ops
from jaxops.ir.jaxprs import Equation
from jaxops.ops.pool.rule import MaxPool
from jaxops.ops.pool.stages import PoolAxis

_NAME = "reduce_window_max"
_PARAMS = "window_dimensions", "window_strides", "padding", "window_dilation"


def _run(axes: tuple[PoolAxis, ...], autocast: Autocast, operands: Arrays) -> Arrays:
    x = operands["x"].astype(autocast.dtype(_NAME, "x")) if autocast.casts else operands["x"]
    return autocast.apply(MaxPool(axes=axes, out_dtype=x.dtype, out_dtype_is_explicit=True), {"x": x})


def _find(graph: Graph, pool: Equation) -> Iterator[Match]:
    (x,), params = pool.invars, pool.params
    if (
        fits_our_ops(x)
        and math.prod(params["window_dimensions"]) != 1
        and set(params["base_dilation"]) == {1}
    ):
        run = functools.partial(_run, tuple(map(PoolAxis, *(params[name] for name in _PARAMS))))
        yield Match(
            steps=[pool],
            operands={"x": x},
            results={"out": pool.outvars[0]},
            run=run,
            absorbs=(MaxPool.name,),
            is_optional=True,
        )


PATTERN = Pattern("max_pool", _find, primitives=(_NAME,))
