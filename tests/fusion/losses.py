"""Cross-entropies as people spell them. Each takes logits [2, 5, V] and labels [2, 5]."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot

integer = optax.softmax_cross_entropy_with_integer_labels


def pick(z, labels, **options):
    return jnp.take_along_axis(z, labels[..., None], -1, **options)[..., 0]


def hot(z, labels):
    return one_hot(labels, z.shape[-1])


def flat(z, labels, arange=jnp.arange):
    return -log_softmax(z.reshape(labels.size, -1))[arange(labels.size), labels.ravel()].mean()


def by_hand(z, labels, stop=lambda largest: largest):
    z = z - stop(z.max(-1, keepdims=True))
    return (jnp.log(jnp.exp(z).sum(-1)) - pick(z, labels)).mean()


def less_the_maximum(z, labels):
    return integer((z - z.max(-1, keepdims=True)) / 1.5, labels).mean()


def stopped_before_the_maximum(z, labels):
    z = z - lax.stop_gradient(z).max(-1, keepdims=True)
    return jnp.log(jnp.exp(z).sum(-1)).mean() - (hot(z, labels) * z).sum(-1).mean()


def masked(z, labels):
    counts = labels >= 0
    return jnp.where(counts, integer(z, labels), 0).sum() / counts.sum()


def of_each_sequence(z, labels):
    counts = labels != 0
    return ((integer(z, labels) * counts).sum(-1) / counts.sum(-1)).mean()


def smoothed_by_hand(z, labels):
    log_p = log_softmax(z)
    return -(0.9 * pick(log_p, labels) + 0.1 * log_p.mean(-1)).mean()


def soft_targets(z, labels):
    is_label = labels[..., None] == lax.broadcasted_iota(jnp.int32, z.shape, 2)
    return -(jnp.where(is_label, 0.8, 0.02) * log_softmax(z)).sum(-1).mean()


def with_z_loss(z, labels):
    lse = logsumexp(z, -1, keepdims=True)
    losses = -(hot(z, labels) * (z - lse)).sum(-1)
    return (losses + 0.01 * lax.square(lse.squeeze(-1))).mean()


def with_metrics(z, labels):
    losses, penalty = integer(z, labels), 0.01 * (logsumexp(z, -1) ** 2).mean()
    return losses.mean() + penalty, ((z.argmax(-1) == labels).mean(), losses, losses.sum(), penalty)


def shifted_with_accuracy(z, labels):
    loss = integer(z[:, :-1].reshape(8, -1), labels[:, 1:].ravel()).mean()
    return loss, (log_softmax(z)[:, :-1].argmax(-1) == labels[:, 1:]).mean()


def hard_tokens(z, labels):
    return (integer(z, labels) * (z.argmax(-1) != labels)).mean()


def padded(z, fill):
    """The last classes only round the vocabulary's size up."""
    return jnp.where(jnp.arange(z.shape[-1]) < z.shape[-1] - 3, z, fill)


def traced(labels):
    return 1 + 0.1 * jnp.cos(labels.sum())


# A sum follows each of these, so they take three products.
SUMMED = {
    "optax": lambda z, labels: integer(z, labels).mean(),
    "optax, one-hot": lambda z, labels: optax.softmax_cross_entropy(z, hot(z, labels)).mean(),
    "optax, smoothed": lambda z, labels: optax.softmax_cross_entropy(
        z, optax.smooth_labels(hot(z, labels), 0.1)
    ).sum(),
    "log_softmax": lambda z, labels: -pick(log_softmax(z), labels).mean(),
    "negated first": lambda z, labels: pick(-log_softmax(z), labels, mode="clip").sum(),
    "filled with 0": lambda z, labels: pick(logsumexp(z, -1)[..., None] - z, labels, fill_value=0).sum(),
    "logsumexp": lambda z, labels: (logsumexp(z, -1) - pick(z, labels)).mean(),
    "indexed": flat,
    "indexed by NumPy": lambda z, labels: flat(z, labels, np.arange),
    "indexed on two axes": lambda z, labels: (
        -log_softmax(z)[jnp.arange(2)[:, None], jnp.arange(5), labels].mean()
    ),
    "one sum": lambda z, labels: -jnp.sum(hot(z, labels) * log_softmax(z)) / labels.size,
    "one masked sum": lambda z, labels: jnp.mean(-hot(z, labels) * log_softmax(z) * (labels > 1)[..., None]),
    "a masked one-hot": lambda z, labels: (
        -jnp.sum(log_softmax(z) * (hot(z, labels) * (labels > 1).astype(z.dtype)[..., None]))
        / (labels > 1).sum()
    ),
    "a weighted one-hot": lambda z, labels: (
        -jnp.sum(jnp.cos(labels)[..., None] * hot(z, labels) * log_softmax(z))
    ),
    "a one-hot masked by where": lambda z, labels: (
        -(jnp.where(labels[..., None] > 1, hot(z, labels), 0) * log_softmax(z)).sum()
    ),
    "a one-hot of integers": lambda z, labels: (
        -(log_softmax(z) * (one_hot(labels, z.shape[-1], dtype=int) * (labels % 3)[..., None])).sum()
    ),
    "one einsum": lambda z, labels: (
        -jnp.einsum("btv,btv,bt->", log_softmax(z), hot(z, labels), jnp.cos(labels))
    ),
    "vdot": lambda z, labels: -jnp.vdot(hot(z, labels), log_softmax(z)),
    "flattened whole": lambda z, labels: -(hot(z, labels).ravel() * log_softmax(z).ravel()).sum(),
    "class weights": lambda z, labels: (
        -(hot(z, labels) * jnp.linspace(1, 2, z.shape[-1]) * log_softmax(z)).sum()
    ),
    "the first classes": lambda z, labels: integer(z[..., :-3], labels // 2).mean(),
    "classes by index": lambda z, labels: integer(z[..., np.arange(1, 33, 2)], labels // 4).mean(),
    "some classes of some tokens": lambda z, labels: integer(z[:, 1:, 2:30], labels[:, 1:] // 2).mean(),
    "padding at -inf": lambda z, labels: -pick(log_softmax(padded(z, -jnp.inf)), labels % 30).mean(),
    "padding at -inf, picked by masked tokens": lambda z, labels: (
        -jnp.where(labels % 2, pick(log_softmax(padded(z, -jnp.inf)), jnp.where(labels % 2, 3, -1)), 0).sum()
    ),
    "padding at -1e9": lambda z, labels: integer(padded(z, -1e9), labels).mean(),
    "padding at a weak fill": lambda z, labels: integer(padded(z, 0.5), labels).mean(),
    "padding, added": lambda z, labels: integer(z + padded(jnp.zeros(z.shape[-1]), -1e9), labels // 2).mean(),
    "padding, set": lambda z, labels: integer(z.at[..., -3:].set(-1e9), labels // 2).mean(),
    "a class raised twice": lambda z, labels: integer(z.at[..., np.array([1, 4, 1])].add(0.5), labels).mean(),
    "padding, where=": lambda z, labels: (
        -pick(log_softmax(z, where=jnp.arange(z.shape[-1]) < 30), labels % 30).mean()
    ),
    "padding after a cap": lambda z, labels: integer(padded(jnp.tanh(z), -jnp.inf), labels // 2).mean(),
    "a traced temperature": lambda z, labels: integer(z / traced(labels), labels).mean(),
    "a traced temperature, then a cap": lambda z, labels: integer(
        jnp.tanh(z * traced(labels)), labels
    ).mean(),
    "one-hot, reshaped": lambda z, labels: (
        -(log_softmax(z.reshape(10, -1)) * hot(z, labels).reshape(10, -1)).sum()
    ),
    "where": lambda z, labels: -jnp.where(hot(z, labels).astype(bool), log_softmax(z), 0).sum(-1).mean(),
    "by hand": lambda z, labels: by_hand(z, labels, lax.stop_gradient),
    "stopped before the maximum": stopped_before_the_maximum,
    "no maximum": lambda z, labels: (jnp.log(jnp.exp(z).sum(-1)) - pick(z, labels)).mean(),
    "masked": masked,
    "of each sequence": of_each_sequence,
    "average": lambda z, labels: jnp.average(integer(z, labels), weights=1.0 + (labels > 2)),
    "mean where": lambda z, labels: integer(z, labels).mean(where=labels >= 0),
    "dot": lambda z, labels: integer(z, labels).ravel() @ jnp.arange(10.0),
    "shifted": lambda z, labels: integer(z[:, :-1], labels[:, 1:]).mean(),
    "shifted later": lambda z, labels: -pick(log_softmax(z)[:, :-1], labels[:, 1:]).mean(),
    "sliced last": lambda z, labels: integer(z, labels)[:, 2:].mean(),
    "last token": lambda z, labels: integer(z[:, -1], labels[:, 0]).mean(),
    "time first": lambda z, labels: integer(z.swapaxes(0, 1), labels.T).mean(),
    "classes first": lambda z, labels: -(log_softmax(z.T, 0) * one_hot(labels.T, z.shape[-1], axis=0)).sum(),
    "soft cap": lambda z, labels: integer(2 * jnp.tanh(z / 2), labels).mean(),
    "temperature": lambda z, labels: integer(z / jnp.sqrt(3.0), labels).mean(),
    "smoothed by hand": smoothed_by_hand,
    "soft targets": soft_targets,
    "z-loss": with_z_loss,
    "metrics": with_metrics,
    "shifted, with accuracy": shifted_with_accuracy,
    "jitted": jax.jit(lambda z, labels: integer(z, labels).mean()),
    "vmapped": lambda z, labels: jax.vmap(jax.vmap(lambda z, i: -log_softmax(z)[i]))(z, labels).mean(),
}
# Each token has a cotangent of its own, so they take four.
UNSUMMED = {
    "each token": integer,
    "focal": lambda z, labels: ((1 - jnp.exp(-(losses := integer(z, labels)))) ** 2 * losses).mean(),
    "hard tokens": hard_tokens,
    "largest": lambda z, labels: integer(z, labels).max(),
}


def with_custom_rule(z, labels):
    doubled = jax.custom_jvp(lambda z: logsumexp(z, -1))
    doubled.defjvp(lambda zs, dzs: (doubled(*zs), 2 * (jax.nn.softmax(*zs) * dzs[0]).sum(-1)))
    return (doubled(z) - pick(z, labels)).mean()


# With a part of the reason that `explain` gives, if it looks enough like a cross-entropy to get one.
NEAR_MISSES = {
    "returned logits": (lambda z, labels: (integer(z, labels).mean(), z), "also returns the logits"),
    "penalised logits": (
        lambda z, labels: integer(z, labels).mean() + (z**2).mean(),
        "also needs the logits",
    ),
    "top-k": (
        lambda z, labels: (integer(z, labels).mean(), lax.top_k(z, 2)[0]),
        "top_k also needs the logits",
    ),
    "entropy": (
        lambda z, labels: -pick(log_p := log_softmax(z), labels).mean() + (jnp.exp(log_p) * log_p).sum(),
        "also needs the exponentials",
    ),
    "soft labels": (
        lambda z, labels: optax.softmax_cross_entropy(z, jnp.cos(hot(z, labels))).mean(),
        "nothing picks one integer label",
    ),
    "two labels": (
        lambda z, labels: (integer(z, labels) + integer(z, labels[::-1])).mean(),
        "also needs the logits, for other labels",
    ),
    "softmax over tokens": (lambda z, labels: -pick(log_softmax(z, 1), labels).mean(), None),
    "one label for each sequence": (lambda z, labels: -pick(log_softmax(z), labels[:, :1]).mean(), "gather"),
    "other rows": (
        lambda z, labels: -log_softmax(z)[0][jnp.arange(5)[::-1], labels[0]].mean(),
        "nothing picks one integer label",
    ),
    "other tokens' sums": (lambda z, labels: (logsumexp(z[::-1], -1) - pick(z, labels)).mean(), None),
    "shifted sums": (
        lambda z, labels: (logsumexp(z, -1)[:, 1:] - pick(z[:, :-1], labels[:, 1:])).mean(),
        "other tokens",
    ),
    "classes counted from 1": (
        lambda z, labels: -((labels[..., None] == jnp.arange(1, z.shape[-1] + 1)) * log_softmax(z)).sum(),
        "nothing picks one integer label",
    ),
    "filled with 1": (lambda z, labels: -pick(log_softmax(z), labels, fill_value=1).mean(), "gather"),
    "masked logits": (
        lambda z, labels: integer(jnp.where(labels[..., None] > 1, z, 0), labels).mean(),
        "differs from token to token",
    ),
    "a masked logsumexp": (
        lambda z, labels: (logsumexp(z, -1, where=jnp.arange(z.shape[-1]) < 30) - pick(z, labels)).mean(),
        "mask",
    ),
    "shuffled classes": (
        lambda z, labels: integer(z[..., np.array([0, 2, 1, 3])], labels % 4).mean(),
        "gather changes the shape",
    ),
    "classes past the end": (
        lambda z, labels: integer(z.take(2 + np.arange(z.shape[-1]), -1, mode="clip"), labels).mean(),
        "gather lies between",
    ),
    "an activation": (lambda z, labels: integer(jnp.sin(z), labels).mean(), "sin lies between"),
    "the cap of the sum alone": (
        lambda z, labels: (logsumexp(jnp.tanh(z), -1) - pick(z, labels)).mean(),
        "gather",
    ),
    "a stopped label": (
        lambda z, labels: (logsumexp(z, -1) - pick(lax.stop_gradient(z), labels)).mean(),
        "gather",
    ),
    "a stopped sum": (
        lambda z, labels: -pick(z - lax.stop_gradient(logsumexp(z, -1, keepdims=True)), labels).mean(),
        None,
    ),
    "a differentiated maximum": (
        lambda z, labels: integer(z, labels).mean() + z.max(-1).mean(),
        "also needs the largest logit",
    ),
    "a maximum that doesn't cancel": (
        lambda z, labels: (logsumexp(z, -1) - pick(z - z.max(-1, keepdims=True), labels)).mean(),
        "the largest logit",
    ),
    "a custom rule": (with_custom_rule, None),
    "rounded logits": (
        lambda z, labels: integer(z.astype(jnp.bfloat16).astype(z.dtype), labels).mean(),
        "rounds to 16 bits",
    ),
}
