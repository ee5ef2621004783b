"""The Llama of examples/, as production code runs it: packed or padded, scanned, and on a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import llama
from jax import Array, P

SEPARATOR = 0  # The token that ends a document, or pads it.
_BY_ROWS = ("o_proj", "down_proj")


@dataclasses.dataclass(frozen=True)
class Llama:
    config: llama.Config
    # A padding mask is added to the scores, as in Transformers.
    masks: Literal["padded", "packed"] | None = None
    is_scanned: bool = False  # With each layer in a checkpoint.
    calls_cudnn: bool = False
    # From the logits and the labels, in place of the mean cross-entropy.
    head_loss: Callable[[Array, Array], Array] | None = None

    def init(self, key: Array) -> llama.Params:
        params = llama.init(self.config, key)
        if self.is_scanned:
            params["layers"] = jax.tree.map(lambda *layers: jnp.stack(layers), *params["layers"])
        return params

    def _mask(self, tokens: Array) -> Array | None:
        if self.masks == "packed":
            documents = (tokens == SEPARATOR).cumsum(1)
            return documents[:, None, :, None] == documents[:, None, None, :]
        return (tokens != SEPARATOR)[:, None, None, :] if self.masks else None

    def _attend(self, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        length = q.shape[1]
        if self.calls_cudnn:
            mask = None if mask is None else jnp.broadcast_to(mask, (len(q), 1, length, length))
            return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")
        k, v = (jnp.repeat(shared, q.shape[2] // shared.shape[2], axis=2) for shared in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        causal, lowest = jnp.tri(length, dtype=bool)[None, None], jnp.finfo(jnp.float32).min
        seen = causal if mask is None else causal & mask
        is_added = self.masks == "padded"
        scores = scores + jnp.where(seen, 0, lowest) if is_added else jnp.where(seen, scores, lowest)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)

    def loss(self, params: llama.Params, tokens: Array) -> Array:
        config, mask = self.config, self._mask(tokens[:, :-1])

        def block(x: Array, layer: llama.Params) -> Array:
            weights, normalised = layer["self_attn"], llama.rms_norm(config, layer["input_layernorm"], x)
            q, k, v = (
                (normalised @ weights[f"{name}_proj"]).reshape(*x.shape[:2], -1, config.head_dim)
                for name in "qkv"
            )
            mixed = self._attend(llama.rotate(config, q), llama.rotate(config, k), v, mask)
            x = _by_batch(x + mixed.reshape(*x.shape[:2], -1) @ weights["o_proj"])
            normalised = llama.rms_norm(config, layer["post_attention_layernorm"], x)
            return _by_batch(x + llama.mlp(layer["mlp"], normalised))

        x = _by_batch(params["embed_tokens"][tokens[:, :-1]])
        if self.is_scanned:
            x, _ = jax.lax.scan(jax.checkpoint(lambda x, layer: (block(x, layer), None)), x, params["layers"])
        else:
            for layer in params["layers"]:
                x = block(x, layer)
        logits = (llama.rms_norm(config, params["norm"], x) @ params["lm_head"]).astype(jnp.float32)
        if self.head_loss:
            return self.head_loss(logits, tokens[:, 1:])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()


def _by_batch(x: Array) -> Array:
    return x if jax.sharding.get_abstract_mesh().size <= 1 else jax.lax.with_sharding_constraint(x, P("data"))


def fully_sharded(path: Any, parameter: Any) -> P:
    """FSDP over "data", and Megatron's tensor parallelism over "model"."""
    name, stacked = path[-1].key, [None] * (parameter.ndim - 2)
    if "norm" in name:
        return P()
    if name == "embed_tokens":
        return P(("model", "data"))
    return P(*stacked, "model", "data") if name in _BY_ROWS else P(*stacked, "data", "model")
