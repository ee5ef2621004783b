"""Losses and an attention that no op matches, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops

Loss = Callable[[Any, Array], Array]
_HEAD_SIZE, _RANK = 64, 16


def _log_probabilities(logits: Array, labels: Array) -> Array:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def _masked_mean(values: Array, labels: Array) -> Array:
    """The label 0 pads."""
    return (values * (labels != 0)).sum() / (labels != 0).sum()


def clipped(logits: Array, labels: Array) -> Array:
    """As Tunix takes the log-probabilities for DPO and GRPO."""
    safe = jnp.where(jnp.isnan(logits), -1e9, jnp.clip(logits, -1e9, 1e9))
    return -_masked_mean(_log_probabilities(safe, labels), labels)


def grpo(logits: Array, labels: Array) -> Array:
    """With an entropy bonus. The advantages and the reference's log-probabilities are made up."""
    own = _log_probabilities(logits, labels)
    advantages, gap = jnp.cos(labels[:, :1]), -jnp.log(logits.shape[-1]) - own
    ratio = jnp.exp(own - lax.stop_gradient(own))
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
    return _masked_mean(-gain + 0.04 * (jnp.exp(gap) - gap - 1) - 0.01 * entropy, labels)


def dpo(logits: Array, labels: Array) -> Array:
    """The first half of the tokens are preferred to the second. The logits are clipped."""
    own = _log_probabilities(jnp.clip(logits, -1e9, 1e9), labels) * (labels != 0)
    chosen, rejected = own.astype(jnp.float32).reshape(2, -1).mean(1)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected))


@jax.custom_vjp
def _cross_entropy(logits: Array, targets: Array) -> Array:
    return -(targets * jax.nn.log_softmax(logits)).sum(-1)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, None]:
    logits, targets = saved
    return (cotangent[..., None] * (jax.nn.softmax(logits) - targets)).astype(logits.dtype), None


_cross_entropy.defvjp(lambda *inputs: (_cross_entropy(*inputs), inputs), _backward)


def own_rule(logits: Array, labels: Array) -> Array:
    """As in MaxText: a `custom_vjp` that takes a one-hot."""
    return _masked_mean(_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])), labels)


def _of_head(loss: Callable[[Array, Array], Array]) -> Loss:
    return lambda params, labels: loss(params["x"] @ params["w"], labels)


def _low_rank(params: Any, labels: Array) -> Array:
    return grpo(
        params["x"] @ lax.stop_gradient(params["w"]) + params["x"] @ params["a"] @ params["b"], labels
    )


def _distillation(params: Any, labels: Array) -> Array:
    teacher = lax.stop_gradient(params["teacher_x"] @ params["teacher_w"])
    student = jax.nn.log_softmax(params["x"] @ params["w"])
    return _masked_mean(-(jax.nn.softmax(teacher) * student).sum(-1), labels)


def _attention_with_sinks(params: Any, tokens: Array) -> Array:
    q, k, v = (params[name].reshape(*tokens.shape, len(params["sinks"]), -1) for name in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tri(tokens.shape[1], dtype=bool), scores, -1e30)
    sinks = jnp.broadcast_to(params["sinks"][:, None, None], (*scores.shape[:-1], 1))
    weights = jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1]
    # As in a model, what follows is no sum over the tokens alone.
    return jnp.linalg.norm(jnp.einsum("bhqk,bkhd->bqhd", weights, v).astype(jnp.float32).sum(1))


REGIONS: dict[str, tuple[Loss, str]] = {
    "grpo": (_of_head(grpo), "x w"),
    "dpo": (_of_head(dpo), "x w"),
    "clipped": (_of_head(clipped), "x w"),
    "own-rule": (_of_head(own_rule), "x w"),
    "low-rank": (_low_rank, "x w a b"),
    "distillation": (_distillation, "x w teacher_x teacher_w"),
    "sinks": (_attention_with_sinks, "q k v sinks"),
}


def region(
    name: str, batch: int, length: int, width: int, classes: int, as_shapes: bool = False
) -> tuple[Loss, Any, Any]:
    """The loss, its parameters and its tokens."""
    loss, names = REGIONS[name]
    rank = min(_RANK, width // 2)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("x", "teacher_x", "q", "k", "v"), (batch, length, width)
    )
    shapes |= dict.fromkeys(("w", "teacher_w"), (width, classes))
    shapes |= {"a": (width, rank), "b": (rank, classes), "sinks": (max(width // _HEAD_SIZE, 2),)}

    def inputs() -> tuple[Any, Array]:
        *keys, last = jax.random.split(jax.random.key(0), len(names.split()) + 1)
        params = {
            name: jax.random.normal(key, shapes[name]) for name, key in zip(names.split(), keys, strict=True)
        }
        scaled = {name: x * len(x) ** -0.5 if x.ndim == 2 else x for name, x in params.items()}
        return scaled, jax.random.randint(last, (batch, length), -classes // 10, classes).clip(0)

    params, tokens = jax.eval_shape(inputs) if as_shapes else inputs()
    return loss, params, tokens


def in_bfloat16(loss: Loss) -> Loss:
    """Plain code, with its float32 parameters cast."""
    return lambda *inputs: loss(*jaxops.get_policy("bf16").cast_to_compute(inputs))
