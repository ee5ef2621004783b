"""Checks the default attention against float64 on real batches, and prints each case as it ends."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.ops.attention import oracle
from jaxops.ops.specs.float64 import f64, sum_to

BATCH, HEADS, KEY_HEADS = 3, 4, 2
_BOUND = 5e-3  # For bfloat16, from docs/accuracy.md.


def cases(length: int) -> Iterator[tuple[str, int, int, dict[str, Any]]]:
    """Each one's name, length, head size and arguments. Those that might end the process come last."""
    places, rng = np.arange(length), np.random.default_rng(0)
    is_token = np.stack([places >= length // 3, places < length // 2, places < 0])[:, None, None]
    causal, bias = {"is_causal": True}, rng.standard_normal((1, HEADS, length, length), np.float32)
    lengths = {"query_seq_lengths": np.array([length, 9, 0]), "key_value_seq_lengths": np.array([0, 5, 99])}
    options: dict[str, dict[str, Any]] = {
        "no mask": {},
        "causal": causal,
        "padded": {"mask": is_token},
        "causal, padded": {"mask": is_token, **causal},
        "causal, lengths": lengths | causal,
        "causal, packed": {"segment_ids": np.tile(places // 100, (BATCH, 1)), **causal},
        "a window": {"local_window_size": 50, **causal},
        "a window, padded": {"local_window_size": 50, "mask": is_token, **causal},
        "a bias": {"bias": bias},
        "a bias, padded": {"bias": bias, "mask": is_token},
    }
    yield from ((name, length, 64, each) for name, each in options.items())
    yield "heads of 128", length, 128, options["causal, padded"]
    yield "an odd length", length - 1, 64, {"mask": is_token[..., 1:]}
    yield "a soft cap", length, 64, {"soft_cap": 2.0}
    yield "a soft cap, causal", length, 64, {"soft_cap": 2.0, **causal}


def _step(options: dict[str, Any], dout: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
    out, pull_back = jax.vjp(functools.partial(jaxops.dot_product_attention, **options), *operands)
    return out, *pull_back(dout)


def check(name: str, length: int, size: int, arguments: dict[str, Any]) -> bool:
    rng, options = np.random.default_rng(1), dict(arguments)
    dout, *operands = (
        jnp.asarray(rng.standard_normal((BATCH, length, heads, size)), jnp.bfloat16)
        for heads in (HEADS, HEADS, KEY_HEADS, KEY_HEADS)
    )
    operands += [options.pop("bias")] if "bias" in options else []
    step = functools.partial(_step, options)
    ran = {row.implementation for row in jaxops.explain(step)(dout, *operands).kernels}
    print(f"{name:<20} {', '.join(sorted(ran)):<8}", end=" ", flush=True)
    query, key, value, *bias = map(f64, operands)
    exact, errors = oracle.attention(query, key, value, f64(dout), *bias, **options), {}
    for (result, whole), got in zip(exact.items(), jax.jit(step)(dout, *operands), strict=False):
        wanted = sum_to(whole, got.shape)
        errors[result] = np.linalg.norm(f64(got) - wanted) / np.linalg.norm(wanted)
    passed = all(error <= _BOUND for error in errors.values())
    print(
        "pass" if passed else "FAIL",
        *(f"{result} {error:.4f}" for result, error in errors.items()),
        flush=True,
    )
    return passed


def main(length: int = 512) -> int:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Norm-wise errors in bfloat16.")
    failures = 0
    for case in cases(length):
        try:
            failures += not check(*case)
        except Exception as error:  # A library that refuses one case may still take the next.
            failures += 1
            print(f"FAIL {type(error).__name__}: {error}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
