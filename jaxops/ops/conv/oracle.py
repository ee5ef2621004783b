"""A convolution and its gradients in float64, with the channels last, one tap at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.ops.activations.oracle import activate
from jaxops.ops.specs.float64 import f64, rounded


def convolution(
    x: Any,
    w: Any,
    bias: Any,
    dout: Any,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    feature_group_count: int = 1,
    activation: str | None = None,
    compute: Any = None,
) -> tuple[np.ndarray, ...]:
    """out, dx, dw, dbias"""
    x, w = (f64(a) if compute is None else rounded(a, compute) for a in (x, w))
    dout, ones, groups = f64(dout), [1] * (x.ndim - 2), feature_group_count

    def pairs(tap: tuple[int, ...]) -> tuple[Any, Any]:
        """The inputs and outputs that it joins."""
        inputs, outputs = [], []
        for axis, place in enumerate(tap):
            spread = (
                np.arange(dout.shape[1 + axis]) * window_strides[axis]
                + place * (rhs_dilation or ones)[axis]
                - padding[axis][0]
            )
            index, rest = np.divmod(spread, (lhs_dilation or ones)[axis])
            outputs.append(np.flatnonzero((rest == 0) & (index >= 0) & (index < x.shape[1 + axis])))
            inputs.append(index[outputs[-1]])
        return (slice(None), *np.ix_(*inputs)), (slice(None), *np.ix_(*outputs))

    def grouped(array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)

    taps = {tap: pairs(tap) for tap in np.ndindex(w.shape[:-2])}
    xs, ws, z = grouped(x), grouped(w), grouped(np.zeros(dout.shape))
    for tap, (inputs, outputs) in taps.items():
        z[outputs] += np.einsum("...gi,igo->...go", xs[inputs], ws[tap])
    out, slope = activate(activation, z.reshape(dout.shape) + (0 if bias is None else f64(bias)))
    dz, dx, dw = grouped(dout * slope), np.zeros(xs.shape), np.zeros(ws.shape)
    for tap, (inputs, outputs) in taps.items():
        dx[inputs] += np.einsum("...go,igo->...gi", dz[outputs], ws[tap])
        dw[tap] = np.einsum(
            "pgi,pgo->igo", *(each.reshape(-1, *each.shape[-2:]) for each in (xs[inputs], dz[outputs]))
        )
    return out, dx.reshape(x.shape), dw.reshape(w.shape), (dout * slope).reshape(-1, dout.shape[-1]).sum(0)
