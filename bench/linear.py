"""The ops that multiply matrices."""

import functools
from collections.abc import Iterator

import jax

import jaxops
from bench.case import Case, Shape, torch_module


def cases(dtype: str, shape: Shape) -> Iterator[Case]:
    m, k, n = shape
    x, w, bias = ((m, k), 1.0), ((k, n), k**-0.5), ((n,), 0.1)
    case = functools.partial(Case, shape=shape, dtype=dtype, arguments=[x, w, bias], products=1)
    yield case(
        "linear+gelu",
        ours=functools.partial(jaxops.linear, activation="gelu"),
        plain=lambda x, w, bias: jax.nn.gelu(x @ w + bias, approximate=False),
        torch=lambda x, w, bias: torch_module().nn.functional.gelu(bias.addmm(x, w)),
    )
    yield case(
        "linear",
        ours=jaxops.linear,
        plain=lambda x, w, bias: x @ w + bias,
        torch=lambda x, w, bias: bias.addmm(x, w),
    )
    yield case(
        "gated_mlp",
        arguments=[x, w, w, ((n, k), n**-0.5)],
        ours=jaxops.gated_mlp,
        plain=lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down,
        torch=lambda x, gate, up, down: (torch_module().nn.functional.silu(x @ gate) * (x @ up)) @ down,
        products=3,
    )
