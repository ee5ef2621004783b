"""Attention in float64, one head at a time, from its definition."""

from typing import Any

import numpy as np

_FILL = -0.7 * float(np.finfo(np.float32).max)


def _seen(shape: tuple[int, ...], options: dict[str, Any]) -> np.ndarray:
    example, _, query, key = np.indices(shape, sparse=True)
    seen = np.broadcast_to(options.get("mask", True), shape)
    if options.get("is_causal"):
        seen = seen & (key <= query)
    if "local_window_size" in options:
        left, right = np.broadcast_to(options["local_window_size"], 2)
        seen = seen & (query - left <= key) & (key <= query + right)
    for name, position in (("query_seq_lengths", query), ("key_value_seq_lengths", key)):
        if name in options:
            seen = seen & (position < np.asarray(options[name])[example])
    if "segment_ids" in options:
        ids = options["segment_ids"]
        of_queries, of_keys = ids if isinstance(ids, tuple) else (ids, ids)
        seen = seen & (np.asarray(of_queries)[example, query] == np.asarray(of_keys)[example, key])
    return seen


def attention(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, dout: np.ndarray, bias: Any = 0.0, **options: Any
) -> dict[str, np.ndarray]:
    """For arrays of four axes. The option `kept` multiplies the weights. dbias has the scores' shape."""
    batch, queries, heads, size = query.shape
    shape, group = (batch, heads, queries, key.shape[1]), heads // key.shape[2]
    seen, scale, cap = _seen(shape, options), options.get("scale", size**-0.5), options.get("soft_cap")
    bias, kept = np.broadcast_to(bias, shape), np.broadcast_to(options.get("kept", 1.0), shape)
    lengths = np.zeros(batch) + np.asarray(options.get("query_seq_lengths", queries))
    arrays = {"out": dout, "dquery": query, "dkey": key, "dvalue": value, "dbias": seen, "lse": dout[..., 0]}
    found = {name: np.zeros(array.shape) for name, array in arrays.items()}
    for b, n in np.ndindex(batch, heads):
        q, k, v = query[b, :, n], key[b, :, n // group], value[b, :, n // group]
        is_live = np.arange(queries)[:, None] < lengths[b]
        products = scale * q @ k.T
        capped = cap * np.tanh(products / cap) if cap else products
        scores = np.where(seen[b, n], capped + bias[b, n], options.get("fill", _FILL))
        exponentials = np.exp(scores - scores.max(1, keepdims=True))
        weights = exponentials / exponentials.sum(1, keepdims=True)
        found["lse"][b, :, n] = scores.max(1) + np.log(exponentials.sum(1))
        found["out"][b, :, n] = is_live * (weights * kept[b, n]) @ v

        cotangent = is_live * dout[b, :, n]
        dweights = cotangent @ v.T * kept[b, n]
        dscores = seen[b, n] * weights * (dweights - (weights * dweights).sum(1, keepdims=True))
        dproducts = scale * dscores * (1 - (capped / cap) ** 2 if cap else 1)
        found["dbias"][b, n] = dscores
        found["dquery"][b, :, n] = dproducts @ k
        found["dkey"][b, :, n // group] += dproducts.T @ q
        found["dvalue"][b, :, n // group] += (weights * kept[b, n]).T @ cotangent
    return found
