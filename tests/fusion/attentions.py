"""Attention as people spell it, and near misses. Each takes q [B, T, N, H], k, v [B, S, N, H] and a bias."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops

B, T, S, N, H = 2, 7, 9, 6, 5
LEAST = float(np.finfo(np.float32).min)
KEY, GAIN = jax.random.key(0), jnp.sqrt(2.0)


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k)


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def attending(before=lambda s, b: s, softmax=jax.nn.softmax, after=lambda p, b: p):
    return lambda q, k, v, b: mix(after(softmax(before(scores(q, k), b)), b), v)


def causal(s, offset=0):
    return jnp.tri(*s.shape[-2:], offset, dtype=bool)


def ahead(s):
    return jnp.arange(s.shape[-1]) - jnp.arange(s.shape[-2])[:, None]


def padding(b):
    """It hides some keys, and all of them from some queries."""
    return b[:, :1] > jnp.where(jnp.arange(b.shape[-2]) == 2, 99, -0.3)[:, None]


def by_hand(s, axis=-1, stop=lambda x: x):
    e = jnp.exp(s - stop(s.max(axis, keepdims=True)))
    return e / e.sum(axis, keepdims=True)


def heads_first(q, k, v, b):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / np.sqrt(H)) @ v


def one_head(q, k, v, b):
    return jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0, :3]


def mapped(q, k, v, b):
    head = lambda q, k, v: jax.nn.softmax(jnp.where(causal(b), q @ k.T, -1e9)) @ v  # noqa: E731
    return jax.vmap(jax.vmap(head, 1, 1))(q, k, v)


def keys_first(q, k, v, b):
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->kbqh", k, q) + b.transpose(3, 0, 2, 1), 0)
    return jnp.einsum("bkhd,kbqh->dhqb", v, weights)


def grouped(q, k, v, b):
    s = jnp.einsum("btkgh,bskh->btkgs", q.reshape(B, T, 2, 3, H), k[:, :, :2]).reshape(B, T, N, S)
    s = jnp.where(causal(b)[:, None], 5 * jnp.tanh(s / 5) + b.swapaxes(1, 2), -2.3819763e38)
    return jnp.einsum("btkgs,bskh->btkgh", jax.nn.softmax(s).reshape(B, T, 2, 3, S), v[:, :, :2])


def image(q, k, v, b):
    k, v = (x.reshape(B, 3, 3, N, H) for x in (k, v))
    weights = jax.nn.softmax(jnp.einsum("bqhd,bxyhd->bhqxy", q, k), (-2, -1))
    return jnp.einsum("bhqxy,byxhd->bqhd", weights, v)


def repeating(repeat_keys, repeat_values=None):
    return lambda q, k, v, b: attending(lambda s, b: s + b[0])(
        q, repeat_keys(k), (repeat_values or repeat_keys)(v), b
    )


def repeat(x):
    return jnp.repeat(x[:, :, :2], 3, 2)


def tile(x):
    return jnp.tile(x[:, :, :2], (1, 1, 3, 1))


def dropped(p, b):
    return jnp.where(jax.random.bernoulli(KEY, 0.7, p.shape), p / 0.7, 0)


def linen(q, k, v, b):
    mask = nn.combine_masks(
        nn.make_causal_mask(b[:, 0, :, 0]), nn.make_attention_mask(*[b[:, 0, :, 0] > -0.5] * 2)
    )
    return nn.dot_product_attention(
        q, k[:, :T], v[:, :T], b[..., :T], mask, dropout_rate=0.3, dropout_rng=KEY
    )


def jax_nn(**options):
    return lambda q, k, v, b: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], **options)


def dividing_last(before=lambda s, b: s, divide=jnp.divide, after=lambda e, b: e):
    def fn(q, k, v, b):
        s = before(scores(q, k), b)
        e = jnp.exp(s - s.max(-1, keepdims=True))
        return divide(mix(after(e, b), v), jnp.moveaxis(e.sum(-1, keepdims=True), 1, 2))

    return fn


def masked_exponentials(mask, numerator=None):
    def fn(q, k, v, b):
        s = scores(q, k)
        e = jnp.exp(s - s.max(-1, keepdims=True))
        kept = e * mask(b)
        return mix((e * numerator(b) if numerator else kept) / kept.sum(-1, keepdims=True), v)

    return fn


def split_heads(q, k, v, b):
    q, k, v = (x.swapaxes(1, 2).reshape(B * N, -1, H) for x in (q, k, v))
    return jax.nn.softmax(((q @ k.mT).reshape(b.shape) + b).reshape(B * N, T, S)) @ v


def real_keys(b):
    """[B, 1, 1, S]. The first is always real."""
    return (b[:, :1, :1] > -0.3) | (jnp.arange(b.shape[-1]) == 0)


def ids(b):
    """The queries' segments and the keys', [B, 1, T, 1] and [B, 1, 1, S]."""
    return (b[:, :1, :, :1] > 0).astype(int), (b[:, :1, :1] > 0).astype(int)


def outer(b, combine=jnp.multiply, dtype=bool):
    return combine(*(each.astype(dtype) for each in ids(b)))


def twice_filled(s, keep, fill=0.7 * LEAST):
    """The mask is made additive, and then tested."""
    return jnp.where(jnp.where(keep, 0.0, fill) >= fill / 2, s, fill)


def masking(mask, fill=-jnp.inf):
    return attending(lambda s, b: jnp.where(mask(s), s, fill))


# With the band that each must become, so that no mask is stored.
BANDS = {
    "tri": (masking(causal), (None, 0)),
    "tril of floats": (masking(lambda s: jnp.tril(jnp.ones((T, S))), -1e9), (None, 0)),
    "inverted": (attending(lambda s, b: jnp.where(jnp.triu(jnp.ones((T, S)), 3) == 1, LEAST, s)), (None, 2)),
    "NumPy": (masking(lambda s: np.tri(T, S, dtype=bool)), (None, 0)),
    "a slice of a longer one": (
        masking(lambda s: jnp.asarray(np.tri(32))[None, 2 : 2 + T, :S] != 0),
        (None, 2),
    ),
    "a slice of tri": (masking(lambda s: jnp.tri(32, dtype=bool)[:T, 1 : S + 1], -1e4), (None, -1)),
    "iota": (
        masking(lambda s: lax.broadcasted_iota(int, s.shape, 2) >= lax.broadcasted_iota(int, s.shape, 3)),
        (None, 0),
    ),
    "a window": (masking(lambda s: jnp.abs(ahead(s)) <= 2), (-2, 2)),
    "two tests": (masking(lambda s: ~((ahead(s) > 0) | (ahead(s) < -3))), (-3, 0)),
    "two masks": (
        attending(lambda s, b: jnp.where(ahead(s) > -2, jnp.where(causal(s), s, -1e9), -1e9)),
        (-1, 0),
    ),
    "a weak fill": (masking(causal, -2.0), (None, 0)),
    "scaled after the mask": (attending(lambda s, b: jnp.where(causal(s), s, -3.0) / 2), (None, 0)),
    "empty rows": (masking(lambda s: causal(s, -2), LEAST), (None, -2)),
    "added": (attending(lambda s, b: s + jnp.where(causal(s), 0, -jnp.inf)), (None, 0)),
    "subtracted": (attending(lambda s, b: s - 1e10 * (1 - jnp.tri(T, S))), (None, 0)),
    "jax.nn": (jax_nn(is_causal=True, local_window_size=(3, 1)), (-3, 0)),
    "mapped": (mapped, (None, 0)),
    "unmasked": (jax_nn(scale=0.3), (None, None)),
    "divided last": (dividing_last(lambda s, b: jnp.where(causal(s), s, -1e30)), (None, 0)),
    "where=": (attending(softmax=lambda s: jax.nn.softmax(s, where=causal(s))), (None, 0)),
    "made additive, then tested": (attending(lambda s, b: twice_filled(s, causal(s))), (None, 0)),
    "added, then replaced": (
        attending(lambda s, b: jnp.where(ahead(s) > -3, s - 1e9 * (ahead(s) > 0), -jnp.inf)),
        (-2, 0),
    ),
    "zeroed, then subtracted": (
        attending(lambda s, b: s * (m := jnp.tri(T, S)) - 1e10 * (1 - m)),
        (None, 0),
    ),
    "masked exponentials": (masked_exponentials(causal), (None, 0)),
    "ones over the heads": (
        attending(after=lambda p, b: jnp.einsum("bhqk,h->bhqk", p, jnp.ones(N, jnp.int32))),
        (None, None),
    ),
    "ones of another dtype": (attending(after=lambda p, b: p * np.ones((N, 1, 1), np.int8)), (None, None)),
}
# Their masks come from padding or segment ids, so no operand of the op may be as large as the scores.
VECTORS = {
    "real keys": attending(lambda s, b: jnp.where(real_keys(b) & causal(s), s, -1e9)),
    "real keys, broadcast first": attending(
        lambda s, b: jnp.where(jnp.broadcast_to(real_keys(b), s.shape) & causal(s), s, -jnp.inf)
    ),
    "real keys, added": attending(lambda s, b: s + jnp.where(real_keys(b) & causal(s), 0, LEAST)),
    "real keys, as floats": attending(lambda s, b: s - 1e30 * (1 - real_keys(b) * jnp.tri(*s.shape[-2:]))),
    "real keys, where=": lambda q, k, v, b: mix(
        jax.nn.softmax(scores(q, k), where=real_keys(b) & causal(b)), v
    ),
    "real keys, where= after a bias": lambda q, k, v, b: mix(
        jax.nn.softmax(scores(q, k) + b[:1, :, :1], where=real_keys(b) & causal(b)), v
    ),
    "real keys, on the exponentials": masked_exponentials(lambda b: real_keys(b) & causal(b)),
    "real keys, added, then a band": attending(
        lambda s, b: jnp.where(causal(s), s + jnp.where(real_keys(b), 0, -1e9), -1e9)
    ),
    "real keys, by a minimum": attending(
        lambda s, b: s + (1 - jnp.minimum(real_keys(b).astype(int), causal(s)).astype(s.dtype)) * -1e30
    ),
    "real queries and keys": attending(lambda s, b: jnp.where(outer(b), s, -1e9)),
    "a product of integers": attending(lambda s, b: jnp.where(outer(b, dtype=int) > 0, s, LEAST)),
    "a product of floats": attending(lambda s, b: jnp.where(outer(b, dtype=float) * causal(s), s, -3.0)),
    "segments": attending(lambda s, b: jnp.where(jnp.equal(*ids(b)) & causal(s), s, -1e9)),
    "segments, inverted": attending(lambda s, b: jnp.where(jnp.not_equal(*ids(b)) | ~causal(s), -1e9, s)),
    "segments, added": attending(lambda s, b: s + jnp.where(jnp.equal(*ids(b)), 0, -1e30)),
    "segments without padding": attending(
        lambda s, b: jnp.where(jnp.equal(*ids(b)) & (ids(b)[0] > 0) & real_keys(b), s, LEAST)
    ),
    "segments, divided last": dividing_last(lambda s, b: twice_filled(s, jnp.equal(*ids(b)) & causal(s))),
    "lengths": jax_nn(
        is_causal=True, query_seq_lengths=jnp.array([T, 3]), key_value_seq_lengths=jnp.array([4, 2])
    ),
}
# With the heads of keys that the op must get.
REPEATS = {
    "repeat": (repeating(repeat), 2),
    "tile": (repeating(tile), 2),
    "one head": (repeating(lambda x: jnp.broadcast_to(x[:, :, :1], x.shape)), 1),
    "keys repeated, values tiled": (repeating(repeat, tile), N),
    "only the keys": (repeating(repeat, lambda v: v), N),
}
OTHERS = {
    "heads first": heads_first,
    "one head": one_head,
    "keys first": keys_first,
    "grouped, with a cap": grouped,
    "an image": image,
    "one query": lambda q, k, v, b: attending(lambda s, b: s + b[:, :, :1])(q[:, :1], k, v, b),
    "linen": linen,
    "jax.nn with everything": lambda q, k, v, b: jax.nn.dot_product_attention(
        q,
        k[:, :, :3],
        v[:, :, :3],
        b,
        padding(b),
        query_seq_lengths=jnp.array([T, 3]),
        key_value_seq_lengths=jnp.array([4, 0]),
    ),
    "by hand": attending(lambda s, b: s * -0.5, by_hand),
    "by hand, stopped": attending(softmax=lambda s: by_hand(s, stop=lax.stop_gradient)),
    "two biases, scaled": attending(lambda s, b: (s + b[:1, :, :1] - b[:, :1]) * 0.5),
    "a bias for each query": attending(lambda s, b: jnp.where(causal(s), s + b[..., :1], -1.0)),
    "a bias after -inf": attending(lambda s, b: jnp.where(causal(s), s, -jnp.inf) + b),
    "padding": attending(lambda s, b: jnp.where(padding(b) & causal(s), s, LEAST)),
    "padding with a weak fill": attending(lambda s, b: jnp.where(padding(b), s, 0.5)),
    "every other diagonal": masking(lambda s: ahead(s) % 2 == 0),
    "a prefix": masking(lambda s: causal(s) | (jnp.arange(S) < 3)),
    "a stride": masking(lambda s: jnp.tri(2 * T, S, dtype=bool)[::2]),
    "a weak penalty": attending(lambda s, b: s - 2 * (1 - jnp.tri(T, S))),
    "two penalties": attending(
        lambda s, b: s + jnp.where(causal(s), 0, -1e30) + jnp.where(padding(b), 0, -1e30)
    ),
    "a penalty with empty rows": attending(lambda s, b: s + jnp.where(causal(s, -2), 0, -1e30)),
    "constants": attending(
        lambda s, b: jnp.where(True, s + 1.0 - np.abs(np.arange(S, dtype="f4") - 3), -1e9)
    ),
    "computed scales": attending(
        lambda s, b: s * lax.rsqrt(jnp.float32(H)) * jnp.power(H, 0.25) / jnp.sqrt(H) * GAIN
    ),
    "Linen's dropout": attending(
        after=lambda p, b: nn.Dropout(0.2, deterministic=False).apply({}, p, rng=KEY)
    ),
    "the same array": lambda q, k, v, b: attending()(q, q, q, b),
    "dropout": attending(after=dropped),
    "a constant shift": attending(
        softmax=lambda s: (e := jnp.exp(s - jnp.max(np.ones(3, "f4")))) / e.sum(-1, keepdims=True)
    ),
    "no maximum": attending(softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1, keepdims=True)),
    "exp of log_softmax": attending(softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))),
    "the maximum taken off twice": attending(lambda s, b: s - s.max(-1, keepdims=True)),
    "a temperature after the maximum": attending(
        softmax=lambda s: (e := jnp.exp((s - s.max(-1, keepdims=True)) / 0.7)) / e.sum(-1, keepdims=True)
    ),
    "powers of two": attending(
        softmax=lambda s: (e := jnp.exp2(s - s.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)
    ),
    "the sum to the power of -1": dividing_last(divide=lambda out, total: out * total**-1.0),
    "an axis is split": split_heads,
    "times the reciprocal, last": dividing_last(divide=lambda out, total: (1 / total) * out),
    "dropout, divided last": dividing_last(after=dropped),
    "where=, with empty rows": lambda q, k, v, b: mix(jax.nn.softmax(scores(q, k), where=padding(b)), v),
    "a traced scale": attending(lambda s, b: s * b[0, 0, 0, 0]),
    "a traced divisor": attending(lambda s, b: jnp.where(causal(s), s / jnp.exp(b[0, 0, 0, 0]) + b, -1e9)),
    "a scale for each head": attending(lambda s, b: s * b[0, :, :1, :1]),
    "a scale for each query and each key": attending(lambda s, b: s * b[..., :1] * b[:, :, :1]),
    "a scale after the bias and the mask": attending(
        lambda s, b: jnp.where(causal(s), s + b, -3.0) * b[0, :, :1, :1]
    ),
    "a traced scale before the cap": attending(lambda s, b: 3 * jnp.tanh(s * b[0, :, :1, :1])),
    "negated after the mask": attending(lambda s, b: -1 * jnp.where(causal(s), s, -3.0)),
    "a bias after the mask": attending(lambda s, b: jnp.where(causal(s), s, -3.0) + b),
    "two fills": attending(lambda s, b: jnp.where(padding(b), jnp.where(causal(s), s, -3.0), -2.0)),
    "masks and biases by turns": attending(
        lambda s, b: (
            jnp.where(padding(b), jnp.where(causal(s), s + b[:1], -1e4) - b[:, :1], -1e9) + b[..., :1, :]
        )
    ),
    "a mask over the heads": attending(after=lambda p, b: p * (b[0, :, :1, :1] > 0)),
    "integers over the heads": attending(after=lambda p, b: p * (2 * b[:, :, :1, :1]).astype(jnp.int32)),
    "a gate for each head": attending(after=lambda p, b: jnp.einsum("bhqk,h->bhqk", p, b[0, :, 0, 0])),
    "a weight for each key": attending(after=lambda p, b: p * b[:, :, :1]),
    "cleared rows": attending(
        lambda s, b: jnp.where(padding(b), s, -jnp.inf), after=lambda p, b: jnp.where(padding(b), p, 0)
    ),
}
FUSED = (
    OTHERS
    | VECTORS
    | {name: fn for name, (fn, _) in (BANDS | {f"keys: {k}": v for k, v in REPEATS.items()}).items()}
)


@jax.custom_jvp
def straight_softmax(s):
    return jax.nn.softmax(s)


straight_softmax.defjvp(lambda primals, tangents: (straight_softmax(*primals), tangents[0]))


def with_weights(q, k, v, b):
    weights = jax.nn.softmax(scores(q, k))
    return mix(weights, v), weights


# With a part of the reason, if it is listed as a near miss.
NEAR_MISSES = {
    "over the queries": (attending(softmax=lambda s: jax.nn.softmax(s, -2)), "other axes"),
    "over the heads": (attending(softmax=lambda s: by_hand(s, 1)), "not over just the axes"),
    "another row's sum": (
        attending(
            softmax=lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)[::-1]
        ),
        "own sum",
    ),
    "one added to the sum": (
        attending(
            softmax=lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / (1 + e.sum(-1, keepdims=True))
        ),
        "own sum",
    ),
    "a stopped sum": (
        attending(
            softmax=lambda s: (
                (e := jnp.exp(s - s.max(-1, keepdims=True))) / lax.stop_gradient(e.sum(-1, keepdims=True))
            )
        ),
        "own sum",
    ),
    "a mask on the sum alone": (
        masked_exponentials(causal, lambda b: causal(b, 1)),
        "but not their weights",
    ),
    "a user's rule": (attending(softmax=straight_softmax), None),
    "stopped scores": (attending(lambda s, b: lax.stop_gradient(s)), "stop_gradient lies between"),
    "stopped weights": (
        attending(after=lambda p, b: lax.stop_gradient(p)),
        "stop_gradient changes the weights",
    ),
    "a scale for each score": (attending(lambda s, b: s * b), "differs for each query and key"),
    "a reciprocal": (attending(lambda s, b: 1 / (jnp.abs(s) + 1)), "abs lies between"),
    "a cap after the bias": (attending(lambda s, b: jnp.tanh(s + b)), "put biases and masks after the tanh"),
    "a learned fill": (attending(lambda s, b: jnp.where(causal(s), s, b)), "fill is not a constant"),
    "nothing is seen": (masking(lambda s: False, -1e9), "no matmul here makes its input"),
    "weighted weights": (attending(after=lambda p, b: p * b), "differs for each query and key"),
    "divided last by another sum": (dividing_last(divide=lambda out, total: out / total[::-1]), "own sum"),
    "a bias before the division": (dividing_last(divide=lambda out, total: (out + 1) / total), "add changes"),
    "a floor for dropped weights": (
        attending(after=lambda p, b: jnp.where(b > 0, p, 0.1)),
        "select_n changes",
    ),
    "our dropout": (attending(after=lambda p, b: jaxops.dropout(p, 0.5, key=KEY)), "changes the weights"),
    "returned weights": (with_weights, "also returned"),
    "values that the batch shares": (
        lambda q, k, v, b: jax.nn.softmax(scores(q, k)) @ v[0, :, 0],
        "batch axes",
    ),
}
