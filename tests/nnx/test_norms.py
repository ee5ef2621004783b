"""jaxops.nnx's norms against Flax's own, and the fusion of those."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, fusing, listed
from tests.support import assert_normwise, assert_same_tree, custom_calls, normal

both = pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
X = normal(0, (3, 5, 8), F32)


def make(package, name, seed=0, **options):
    inits = {"scale_init": nnx.initializers.normal(1)}
    inits |= {"bias_init": nnx.initializers.normal(1)} if name == "LayerNorm" else {}
    return getattr(package, name)(8, rngs=nnx.Rngs(seed), **inits, **options)


@jax.jit
def with_gradients(layer, x):
    out, pullback = jax.vjp(lambda layer, x: layer(x), layer, x)
    return out, *jax.tree.leaves(pullback(jnp.cos(X).astype(BF16).astype(out.dtype)))


@both
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": BF16}, {"use_scale": False, "epsilon": 0.5}, {"reduction_axes": (0, 2)}],
    ids=str,
)
def test_they_load_flaxs_state_and_give_its_results(name, options):
    theirs, ours = make(nnx, name, **options), make(jaxops.nnx, name, seed=1, **options)
    assert_same_tree(nnx.state(make(jaxops.nnx, name, **options)), nnx.state(theirs))
    nnx.update(ours, nnx.state(theirs))
    for got, wanted in zip(with_gradients(ours, X), with_gradients(theirs, X), strict=True):
        assert got.dtype == wanted.dtype
        assert_normwise(got, f64(wanted), options.get("dtype", F32))


@both
@pytest.mark.parametrize("x", [X.astype(BF16), X.astype(int)], ids=["bfloat16", "integers"])
def test_inputs_are_promoted_as_in_flax(name, x):
    assert jax.eval_shape(lambda: make(jaxops.nnx, name)(x)) == jax.eval_shape(lambda: make(nnx, name)(x))


def test_a_policy_and_an_implementation():
    layer = make(jaxops.nnx, "RMSNorm", policy="p=f32,c=bf16", implementation="ffi")
    assert (layer.scale.dtype, layer(X).dtype) == (F32, BF16)
    assert custom_calls(lambda x: layer(x), X) == ["rms_norm_forward"]


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"axis_name": "model"}, {}, "axis_name can't be 'model'"),
        ({"epsilon": -1}, {}, "epsilon must be 0 or more; got -1"),
        ({"reduction_axes": 1}, {}, "feature_axes must be among reduction_axes 1; got -1"),
        ({}, {"mask": X > 0}, r"no mask.*\(3, 5, 8\)"),
    ],
)
def test_what_they_cannot_do_is_refused(options, call, message):
    with pytest.raises(ValueError, match=message):
        make(jaxops.nnx, "LayerNorm", **options)(X, **call)


@pytest.mark.parametrize(("name", "fusion"), [("RMSNorm", "rms_norm"), ("LayerNorm", "layer_norm bias")])
def test_flaxs_own_are_fused(name, fusion):
    for dtype in (BF16, None):
        graph, state = nnx.split(make(nnx, name, dtype=dtype))

        def apply(state, x, graph=graph):
            return nnx.merge(graph, state)(x)

        assert listed(fusing(apply), state, X) == [fusion]
    assert_same_in_float32(apply, state, X)


@pytest.mark.parametrize("name", ["BatchNorm", "GroupNorm", "InstanceNorm"])
def test_the_norms_of_images_fuse_and_update_their_statistics(name):
    def step(wrap):
        layer = getattr(nnx, name)(8, rngs=nnx.Rngs(0), **({"num_groups": 2} if name == "GroupNorm" else {}))
        out = nnx.jit(wrap(lambda layer, x: layer(x)))(layer, X + 1)
        return layer, jax.tree.leaves((out, nnx.state(layer)))

    (layer, results), (_, wanted) = step(lambda fn: fusing(fn, policy="f32")), step(lambda fn: fn)
    for got, exact in zip(results, wanted, strict=True):
        assert_normwise(got, f64(exact))
    kind = "batch_norm" if name == "BatchNorm" else "group_norm"
    assert listed(fusing(lambda layer, x: layer(x)), layer, X) == [f"{kind} bias"]
