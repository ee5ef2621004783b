"""The models, as shapes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import llama
from jax import Array, P, lax

import jaxops
from bench.zoo import experts, post_training
from bench.zoo.llama_variants import Llama, fully_sharded

Loss = Callable[[Any, Any], Array]
OURS, PLAIN, EXPERT, IN_16_BITS = "jaxops", "plain", "expert", "16 bits"
# The sizes of Llama 3.2 1B, with three of its sixteen layers.
_LLAMA = llama.Config(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=3,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=64,
    tie_word_embeddings=False,
)


@dataclasses.dataclass(frozen=True)
class Model:
    loss: Loss
    params: Any  # In float32.
    batch: jax.ShapeDtypeStruct
    loss_with_cudnn: Loss | None = None
    cards: tuple[int, int] = (1, 1)  # Along "data" and "model".
    spec_of: Callable[[Any, Any], P] = lambda path, parameter: P()
    quantize: str | None = None  # Then its one rival is the same call without it.

    def variants(self) -> dict[str, Loss]:
        """All take float32 parameters, as training does."""
        to_bfloat16 = jaxops.get_policy("bf16").cast_to_compute

        def cast(loss: Loss) -> Loss:
            return lambda *inputs: loss(*to_bfloat16(inputs))

        ours = functools.partial(jaxops.autocast, self.loss, "c=bf16", fuse=True)
        if self.quantize:
            return {OURS: ours(quantize=self.quantize), IN_16_BITS: ours()}
        found = {OURS: ours(), PLAIN: cast(self.loss)}
        return found | ({EXPERT: cast(self.loss_with_cudnn)} if self.loss_with_cudnn else {})


def _tokens(batch: int, length: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, length + 1), jnp.int32)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _mean_square(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean()


def gated_mlps(residual: bool) -> Model:
    def loss(layers: Any, x: Array) -> Array:
        for layer in layers:
            x = x + llama.mlp(layer, x) if residual else llama.mlp(layer, x)
        return _mean_square(x)

    layer = {
        "gate_proj": _floats(1024, 2816),
        "up_proj": _floats(1024, 2816),
        "down_proj": _floats(2816, 1024),
    }
    return Model(loss, [layer] * 3, _floats(32768, 1024))


def residual_blocks() -> Model:
    def normalised_convolution(x: Array, kernel: Array, scale: Array, bias: Array) -> Array:
        layouts = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts).astype(jnp.float32)
        return ((y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5) * scale + bias).astype(x.dtype)

    def loss(blocks: Any, x: Array) -> Array:
        for first, second in blocks:
            x = jax.nn.relu(
                x + normalised_convolution(jax.nn.relu(normalised_convolution(x, *first)), *second)
            )
        return _mean_square(x)

    layer = _floats(3, 3, 64, 64), _floats(64), _floats(64)
    return Model(loss, [(layer, layer)] * 4, _floats(128, 56, 56, 64))


def llama_model(batch: int = 4, vocab_size: int = _LLAMA.vocab_size, **options: Any) -> Model:
    model = Llama(dataclasses.replace(_LLAMA, vocab_size=vocab_size), **options)
    expert = dataclasses.replace(model, calls_cudnn=True)
    return Model(model.loss, jax.eval_shape(model.init, jax.random.key(0)), _tokens(batch, 2048), expert.loss)


def sharded_llama(data: int, model: int, shards_weights: bool = True, **options: Any) -> Model:
    whole = dataclasses.replace(llama_model(4 * data, **options), cards=(data, model))
    return dataclasses.replace(whole, spec_of=fully_sharded) if shards_weights else whole


def wide_llama(quantize: str, data: int = 1) -> Model:
    """The layers of Llama 3 8B, with 32,000 classes."""
    sizes = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
    model = Llama(dataclasses.replace(_LLAMA, **sizes))  # type: ignore[arg-type]
    params = jax.eval_shape(model.init, jax.random.key(0))
    return Model(model.loss, params, _tokens(4 * data, 2048), None, (data, 1), fully_sharded, quantize)


def linen_model(batch: int, length: int, **options: Any) -> Model:
    from bench.zoo.linen_transformer import Transformer

    module, tokens = Transformer(layers=3, **options), _tokens(batch, length)

    def loss(module: Transformer, params: Any, tokens: Array) -> Array:
        return module.apply(params, tokens, rngs={"dropout": jax.random.key(tokens[0, 0])})  # type: ignore[return-value]

    expert = None if module.dropout else functools.partial(loss, module.clone(calls_cudnn=True))
    params = jax.eval_shape(module.init, jax.random.key(0), tokens)
    return Model(functools.partial(loss, module), params, tokens, expert)


def mixture() -> Model:
    """Each token takes two experts, so they get 32,768 rows."""
    params = jax.eval_shape(lambda: experts.init(jax.random.key(0), 1, 64, 2048, 768))
    return Model(experts.loss, params, _floats(16384, 2048))


def tiled_region(name: str, length: int = 2048, width: int = 512, classes: int = 32000) -> Model:
    return Model(*post_training.region(name, 1, length, width, classes, as_shapes=True))


MODELS: dict[str, Callable[[], Model]] = {
    "llama": llama_model,
    "llama-padded": functools.partial(llama_model, masks="padded"),
    "llama-packed": functools.partial(llama_model, masks="packed"),
    "llama-scanned": functools.partial(llama_model, masks="packed", is_scanned=True),
    "gpt": functools.partial(linen_model, 16, 1024, is_causal=True),
    "encoder": functools.partial(linen_model, 32, 512, is_causal=False),
    "short-encoder": functools.partial(linen_model, 128, 128, is_causal=False),
    "gpt-dropout": functools.partial(linen_model, 16, 1024, is_causal=True, dropout=0.1),
    "encoder-dropout": functools.partial(linen_model, 32, 512, is_causal=False, dropout=0.1),
    "data-parallel": functools.partial(sharded_llama, 8, 1, shards_weights=False),
    "fsdp": functools.partial(sharded_llama, 8, 1),
    "fsdp-tensor": functools.partial(sharded_llama, 2, 4),
    "fsdp-tensor-32k": functools.partial(sharded_llama, 2, 4, vocab_size=32000),
    "fsdp-scanned": functools.partial(sharded_llama, 8, 1, masks="packed", is_scanned=True),
    "fp8": functools.partial(wide_llama, "fp8"),
    "fp8-fsdp": functools.partial(wide_llama, "fp8", 8),
    "int8": functools.partial(wide_llama, "int8"),
    "mlps": functools.partial(gated_mlps, False),
    "residual-mlps": functools.partial(gated_mlps, True),
    "convolutions": residual_blocks,
    "experts": mixture,
    **{name: functools.partial(tiled_region, name) for name in post_training.REGIONS},
    **{
        f"{name}-large": functools.partial(tiled_region, name, 8192, 2048, 128256)
        for name in post_training.REGIONS
    },
}
