"""cuDNN's two calls on a CPU: the usual algorithm, with its roundings and the conditions of cudnn-frontend.

What cuDNN doesn't define is NaN here: a row that its masks or the bias hide wholly, and a padded row's lse.
"""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from jaxops.backends import table
from tests.backends.pallas import targets
from tests.constants import F32


@dataclasses.dataclass
class Call:
    arrays: tuple
    extras: tuple  # The arguments of the `score_mod`.
    params: dict

    def __post_init__(self):
        query, key, value, bias, self.query_lengths, self.key_lengths = self.arrays[:6]
        self.dtype, self.bias = query.dtype, bias if self.params["variadic_args"][0] else None
        self.query = query.astype(F32)
        self.key, self.value = (
            jnp.repeat(x.astype(F32), query.shape[2] // x.shape[2], 2) for x in (key, value)
        )
        self.kind, self.window = self.params["mask_type"].name, self.params["sliding_window_length"]
        self.modifier = self.params.get("score_mod_jaxpr")
        assert self.bias is None or self.bias.dtype == self.dtype
        assert not self.window or ("CAUSAL" in self.kind and query.shape[1] <= key.shape[1])
        assert not self.modifier or (self.kind == "NO_MASK" and self.bias is None)

    def narrowed(self, array):
        return jax.lax.reduce_precision(array, 8, jnp.finfo(self.dtype).nmant)

    def products(self):
        return jnp.einsum("bqhd,bkhd->bhqk", self.query, self.key) * self.params["scale"]

    def is_live(self):
        rows = np.arange(self.query.shape[1])[:, None]
        return rows < self.query_lengths[:, None, None, None] if "PADDING" in self.kind else rows >= 0

    def masked(self, z):
        rows, columns = np.indices(z.shape[2:])
        z = z if self.bias is None else z + self.bias.astype(F32)
        seen = (columns <= rows) | ("CAUSAL" not in self.kind)
        seen &= rows - columns < (self.window or np.inf)
        if "PADDING" in self.kind:
            seen = seen & (columns < self.key_lengths[:, None, None, None]) & self.is_live()
        return jnp.where(seen, z, -np.inf)


def forward(*arrays, **params):
    call = Call(arrays, arrays[10:], params)
    z = call.products()
    z = call.masked(jaxpr_as_fun(call.modifier)(z, *call.extras)[0] if call.modifier else z)
    largest = z.max(-1, keepdims=True)
    weights = jnp.exp(z - jnp.where(largest < -3e4, np.nan, largest))
    total = weights.sum(-1, keepdims=True)
    weights = jnp.where(call.is_live(), call.narrowed(weights) / total, 0)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, call.value)
    return [out.astype(call.dtype), (largest + jnp.log(total))[..., 0]]


def backward(*arrays, **params):
    call, (lse, out, dout) = Call(arrays, arrays[13:], params), (x.astype(F32) for x in arrays[10:13])
    products = call.products()
    z = call.masked(MODIFIERS[-1](products, *call.extras) if call.modifier else products)
    weights = jnp.where(call.is_live(), jnp.exp(z - lse[..., None]), 0)
    along = jnp.einsum("bqhd,bqhd->bhq", dout, out)[..., None]
    dscores = weights * (jnp.einsum("bqhd,bkhd->bhqk", dout, call.value) - along)
    dz = jaxpr_as_fun(call.modifier)(dscores, products, *call.extras)[0] if call.modifier else dscores
    dz = call.narrowed(dz) * params["scale"]

    def for_keys(a, b):
        return jnp.einsum("bhqk,bqhd->bkhd", a, b).reshape(*arrays[1].shape[:3], -1, b.shape[-1]).sum(3)

    found = [jnp.einsum("bhqk,bkhd->bqhd", dz, call.key), for_keys(dz, call.query)]
    found.append(for_keys(call.narrowed(weights), dout))
    if params["variadic_args"][1]:
        found.append(dscores.sum([axis for axis in (0, 1) if call.bias.shape[axis] == 1], keepdims=True))
    return [each.astype(call.dtype) for each in found]


# The backward is given only the derivative of the `score_mod`. XLA keeps the forward's for it, as this does.
MODIFIERS = []
mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(forward), platform="cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(backward), platform="cpu")


@contextlib.contextmanager
def in_place_of_cudnn():
    """`implementation="cudnn"` runs on the CPU."""
    attend = cudnn.dot_product_attention

    def remembering(*arrays, **options):
        MODIFIERS[:] = [options.get("score_mod")]
        return attend(*arrays, **options)

    backends = [dataclasses.replace(each, platform="cpu") for each in table.BACKENDS if each.name == "cudnn"]
    with (
        mock.patch("jaxops.dispatch.choice.BACKENDS", backends),
        mock.patch.object(
            cudnn, "dot_product_attention", mock.create_autospec(attend, side_effect=remembering)
        ),
        targets.with_cudnn() as card,
    ):
        card.version = 91900
        yield card
