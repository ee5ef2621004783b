"""`dot_product_attention`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype, working_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.attention import arguments
from jaxops.ops.attention.call import completed
from jaxops.ops.attention.scores import Scores
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.linear.xla import rounded_to
from jaxops.policy import compute_dtype


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    policy: Any = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Any:
    """Computes `softmax(scale * query @ key.T + bias) @ value` for each head, without storing the scores.

    It drops in for `jax.nn.dot_product_attention`. Scores and sums are float32. On a CPU, blocks that are
    wholly masked cost no work. A query that sees no key gets the mean of the values, or zeros if there are
    none.

    The usual backward loses the gradients of the query and the key when one key has most of the weight, as an
    attention sink does, or when the keys or the values share a large offset. This one meets its bounds for
    any weights, and whatever finite values the masked keys hold. It saves the three inputs in the compute
    dtype, the output and its rounding error in 16 bits each, and four numbers for each row. Where the
    hardware multiplies 16-bit matrices, the weights and their gradients are rounded as a matmul's operands.

    A bias of -2**29 or less counts as a mask, which is exact for scores up to about 1e8. A NaN in a masked
    value may or may not spread. Forward mode and second derivatives hold all the scores.

    cuDNN and splash attention keep only a rounded output. Around them, a sink at the first key that any query
    sees is handled unless there is a window, and a sink elsewhere is not. An offset of the keys is taken away
    unless there is a soft cap, and an offset of the values only if every query sees every key. A mask
    beside a bias that heads share, or that fusion sees a mask in, doubles the work of cuDNN's backward. If
    any other bias hides all of a row's keys, by different amounts, the keys get no gradient from that row,
    whose output doesn't depend on them.

    The default doesn't use either of them with dropout, with a bias after a soft cap, or where they would
    need a mask of more than 2**30 elements for one example. The other conditions are:

    - cuDNN needs an Ampere GPU or newer, 16 bits, and a release other than 9.10.0 and 9.10.1. Head sizes are
      multiples of 8 up to 128, or 256 on Hopper. Blackwell also takes keys of 192 with values of 128. A soft
      cap needs Hopper, cuDNN 9.13 and JAX 0.12.1. With a soft cap or a bias, a causal mask saves no work.
    - Splash attention needs a TPU v5 or newer, bfloat16, lengths that are multiples of 128, and head sizes up
      to 256. It takes no bias.

    Args:
        query: `[..., T, N, H]`: T queries, each with N heads of size H.
        key: `[..., S, K, H]`. N is a multiple of K, and each group of N / K query heads shares one.
        value: `[..., S, K, Hv]`.
        bias: Added to the scores, unrounded. It broadcasts to `[..., N, T, S]`.
        mask: Booleans that broadcast likewise. A query sees the keys where it is true.
        scale: By default, `H ** -0.5`. If it is traced, the matmuls are in float32.
        is_causal: Whether query i sees only the keys up to i.
        query_seq_lengths: `[...]`, integers. The queries from there on get zeros.
        key_value_seq_lengths: `[...]`, integers. The keys from there on are masked.
        local_window_size: How many keys before and after its own position a query sees: a pair, or one
            number for both.
        return_residual: Whether to return each query's logsumexp too, `[..., T, N]`. It has no gradient.
        segment_ids: `[..., T]`, integers, for packed sequences. A query sees the keys of its own id. If the
            keys have other ids, pass a tuple: the queries', and the keys'.
        soft_cap: Replaces each scaled product z with `soft_cap * tanh(z / soft_cap)`, before the bias.
        dropout_rate: The share of the weights to drop, which is static. The rest are scaled up.
        dropout_key: A JAX key. The mask is that of `dropout_mask(dropout_key, (..., N, T, S), dropout_rate)`.
        policy: A `Policy`, its string or a `jmp.Policy`. The query, key and value are rounded to its compute
            dtype. Without one, they promote as in `jax.numpy`.
        precision: For float32 matmuls, as in `jnp.matmul`.
        implementation: "xla", "ffi", "cudnn", "pallas_tpu", or None for the best. A named one raises if it
            can't run.

    Returns:
        `[..., T, N, Hv]`, in the compute dtype. With `return_residual`, a pair.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x = jnp.ones((4, 1, 8), jnp.bfloat16)
        >>> values = jnp.arange(4, dtype=jnp.bfloat16).reshape(4, 1, 1)
        >>> jaxops.dot_product_attention(x, x, values, is_causal=True).ravel()
        Array([0, 0.5, 1, 1.5], dtype=bfloat16)
    """
    q, k, v = (validate.float_array(*each) for each in (("query", query), ("key", key), ("value", value)))
    operands = arguments.factors(q, k, v)
    shape = arguments.scores_shape(operands)
    for name, given in (("bias", bias), ("mask", mask)):
        if given is not None:
            operands[name] = arguments.plane(name, given, shape)
    for name, argument, given in (
        ("query_lengths", "query_seq_lengths", query_seq_lengths),
        ("key_lengths", "key_value_seq_lengths", key_value_seq_lengths),
    ):
        if given is not None:
            operands[name] = arguments.integers(argument, given, shape[:-3])
    if segment_ids is not None:
        operands |= arguments.segments(segment_ids, shape)
    dropping, random_operands = arguments.dropout(dropout_rate, dropout_key, shape)

    dtype = out_dtype = result_dtype(q, k, v) if policy is None else compute_dtype(policy)
    if arguments.is_traced(scale):  # The scaled query must not be rounded again.
        operands |= {name: rounded_to(operands[name], dtype) for name in ("query", "key", "value")}
        dtype = working_dtype(dtype)
        operands["query"] *= jnp.asarray(scale).astype(dtype).reshape(())
        scale = 1
    scores = Scores(
        layer=make_layer(dtype, precision),
        scale=q.shape[-1] ** -0.5 if scale is None else validate.number("scale", scale),
        cap=validate.soft_cap(soft_cap),
        band=arguments.band(is_causal, local_window_size),
        **dropping,
    )
    results = ("out", "lse") if validate.flag("return_residual", return_residual) else ("out",)
    if shape[-1] == 0:
        out = jnp.zeros_like(q, out_dtype, (*q.shape[:-1], v.shape[-1]))
        return (out, jnp.full_like(out[..., 0], -jnp.inf)) if return_residual else out
    call = completed(scores, operands | random_operands, results=results, out_dtype=out_dtype)
    found = apply(current_settings(implementation), *call)
    out = found["out"].reshape(*q.shape[:-1], v.shape[-1])
    if not return_residual:
        return out
    return out, lax.stop_gradient(found["lse"]).swapaxes(-1, -2).reshape(q.shape[:-1]).astype(out_dtype)
