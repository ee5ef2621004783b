"""jaxops.eqx's norms, against Equinox's own."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jaxops.eqx
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import assert_normwise, assert_same_tree, compiled_text, kernels_in, normal

both = pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])


def with_gradients(layer, x):
    out, pullback = jax.vjp(lambda layer, x: jax.vmap(layer)(x), layer, x)
    return out, *jax.tree.leaves(pullback(jnp.cos(x)))


@both
@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [((8,), {}, BF16), ((3, 4), {"eps": 0.5, "use_bias": False}, F32), ((8,), {"use_weight": False}, F32)],
    ids=str,
)
def test_they_load_equinoxs_checkpoints_and_give_its_results(name, shape, options, dtype):
    theirs, ours = (getattr(package, name)(shape, **options) for package in (eqx.nn, jaxops.eqx))
    assert_same_tree(jax.tree.leaves(ours), jax.tree.leaves(theirs))
    theirs, file = jax.tree.map(lambda leaf: leaf + normal(1, shape, F32), theirs), io.BytesIO()
    eqx.tree_serialise_leaves(file, theirs)
    ours = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), ours)
    x = normal(0, (5, *shape), dtype)
    for got, wanted in zip(*(jax.jit(with_gradients)(layer, x) for layer in (ours, theirs)), strict=True):
        assert got.dtype == wanted.dtype
        assert_normwise(got, f64(wanted), dtype)


def test_a_batch_is_one_call_each_way():
    text = compiled_text(with_gradients, jaxops.eqx.RMSNorm(8, implementation="ffi"), jnp.ones((5, 8)))
    assert sorted(kernels_in(text)) == ["rms_norm_backward", "rms_norm_forward"] and " while(" not in text


@both
def test_a_state_passes_through_and_a_policy_gives_the_dtypes(name):
    layer = getattr(jaxops.eqx, name)(4, policy="p=f32,c=bf16")
    out, state = layer(jnp.arange(4.0), None)
    assert (layer.weight.dtype, out.dtype, state) == (F32, BF16, None)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"must end in the layer's, \(3, 4\); got \(4, 3\)"):
        jaxops.eqx.LayerNorm((3, 4))(jnp.ones((4, 3)))
    with pytest.raises(ValueError, match="eps must be 0 or more; got -1"):
        jaxops.eqx.RMSNorm(4, -1)
