"""`quantize_weights`, and how its results are sharded and stored."""

import pickle

import flax.serialization
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops import QuantizedArray, dequantize_weights, quantize_weights
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.frozen.support import NF4, by_the_manual, formats, packed
from tests.support import ROOT, assert_same_tree, normal


@formats
@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.lists(st.sampled_from([0, 1, 3, 64, 65, 80, 300]), max_size=3).filter(lambda x: np.prod(x) < 10**5),
    st.sampled_from([F32, BF16, F16]),
)
def test_any_shape_is_rounded_to_the_nearest_code(format, shape, dtype):
    weight = normal(0, tuple(shape), dtype) * (normal(1, tuple(shape), F32) > -1)
    small = quantize_weights(weight, format, where=True)
    restored, exact = dequantize_weights(small), by_the_manual(small)
    assert (small.shape, small.dtype) == (restored.shape, restored.dtype) == (weight.shape, dtype)
    np.testing.assert_allclose(f64(restored), exact, rtol=max(1e-5, float(jnp.finfo(dtype).eps)), atol=1e-7)
    assert not exact[np.asarray(weight == 0)].any()
    ones = QuantizedArray(
        jnp.full_like(small.codes, 1 if format == "int8" else 255), small.scales, small.packing
    )
    scales, levels = by_the_manual(ones), np.arange(-127, 128) if format == "int8" else NF4
    nearest = np.abs(f64(weight)[..., None] - scales[..., None] * levels).min(-1)
    assert (np.abs(exact - f64(weight)) <= nearest + 1e-4 * scales).all()


@pytest.mark.parametrize(("format", "bits", "error"), [("int8", 8.25, 0.008), ("nf4", 4.5, 0.1)])
def test_sizes_and_channels_of_any_scale(format, bits, error):
    weight = normal(0, (512, 256), F32) * jnp.logspace(-20, 20, 256)
    small = quantize_weights(weight, format)
    assert 8 * small.nbytes == bits * small.size
    errors = np.linalg.norm(by_the_manual(small) - f64(weight), axis=0) / np.linalg.norm(f64(weight), axis=0)
    assert errors.max() < 1.2 * error


def test_the_default_takes_large_matrices_and_works_on_shapes():
    taken = {
        "plain": (256, 300),
        "stack": (4, 512, 256),
        "qkv": (512, 3, 8, 32),
        "out": (4, 8, 64, 512),
        "experts": (2, 8, 256, 256),
    }
    left = {
        "vectors": (32, 4096),
        "router": (32, 512, 8),
        "down": (16, 512, 32),
        "up": (16, 32, 1024),
        "thin": (64, 8, 512),
        "bias": (4096,),
    }
    shapes = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in (taken | left).items()}
    shapes["steps"] = jax.ShapeDtypeStruct((256, 256), np.int32)
    for found in (
        jax.eval_shape(lambda tree: quantize_weights(tree, " NF4"), shapes),
        quantize_weights(shapes, "nf4"),
    ):
        assert {name: x.shape for name, x in found.items() if isinstance(x, QuantizedArray)} == taken
        assert all(8 * found[name].nbytes == 4.5 * found[name].size for name in taken)


@pytest.mark.parametrize("where", ["^A/", ["a/w"], lambda path: path == "a/w", {"a": True, "b": False}])
def test_where_chooses(where):
    found = quantize_weights(
        {"a": {"w": jnp.ones((2, 2)), "n": 3}, "b": jnp.ones((256, 256))}, "int8", where=where
    )
    assert (
        isinstance(found["a"]["w"], QuantizedArray)
        and found["a"]["n"] == 3
        and isinstance(found["b"], jax.Array)
    )
    assert_same_tree(quantize_weights(found["a"]["w"], "nf4", where=True), found["a"]["w"])


def test_errors_name_the_leaf():
    params = {"layer": {"w": jnp.ones((256, 256))}}
    with pytest.raises(ValueError, match="got 'fp4'"):
        quantize_weights(params, "fp4")
    with pytest.raises(ValueError, match="where='mlp' matches no"):
        quantize_weights(params, "nf4", where="mlp")
    for value in (np.nan, -np.inf):
        bad = jax.tree.map(lambda x, value=value: x.at[3, 4].set(value), params)
        with pytest.raises(ValueError, match="'layer/w' can't be quantised"):
            quantize_weights(bad, "int8")
    small, x = quantize_weights(params, "nf4"), jnp.ones((2, 256))
    loss = jaxops.autocast(lambda params, x: (x @ params["layer"]["w"]).sum(), "c=bf16")
    for derive in (
        jax.grad(loss),
        jax.jit(jax.value_and_grad(loss, (0, 1))),
        lambda *x: jax.vjp(loss, *x),
    ):
        with pytest.raises(TypeError, match="layer/w' is a QuantizedArray, which is frozen"):
            derive(small, x)
    with pytest.raises(TypeError, match=r"'layer/w' .* have been cast"):
        loss(jax.tree.map(lambda x: x.astype(BF16), small), x)
    with pytest.raises(TypeError, match="Pass it as an argument"):
        x @ small["layer"]["w"]
    assert_same_tree(jaxops.get_policy("bf16").cast_to_compute(small), small)
    assert jaxops.diagnose(loss, "c=bf16", argnums=(0, 1))(small, x).is_healthy
    with pytest.raises(TypeError, match="can't be cast to int8"):
        small["layer"]["w"].astype("int8")


@formats
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a", "b"), P(("a", "b")), P(None, "a")], ids=str)
@pytest.mark.parametrize("rows", [512, 576])
def test_they_shard_like_their_weights(format, kind, spec, rows):
    sharding, weight = (
        NamedSharding(jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2), spec),
        normal(0, (rows, 256), F32),
    )
    small, whole = (
        quantize_weights(jax.device_put(weight, sharding), format),
        quantize_weights(weight, format),
    )
    assert small.codes.sharding.is_equivalent_to(sharding, 2)
    assert_same_tree(jax.device_get(small), jax.device_get(whole))
    assert dequantize_weights(small).sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(dequantize_weights(small), dequantize_weights(whole))
    if rows == 512:
        assert small.scales.sharding.is_equivalent_to(sharding, 2)
        assert_same_tree(jax.device_get(jax.device_put(whole, sharding)), jax.device_get(whole))


@formats
def test_they_are_stored_and_restored(format, tmp_path):
    params = {"w": packed(format, 0, (2, 67, 5), BF16), "b": jnp.ones(3)}
    like = jax.tree.map(jnp.zeros_like, params)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "saved", params)
        orbax.wait_until_finished()
        copies = [orbax.restore(tmp_path / "saved", like), pickle.loads(pickle.dumps(params))]
    copies.append(flax.serialization.from_bytes(like, flax.serialization.to_bytes(params)))
    for copy in copies:
        assert_same_tree(dequantize_weights(copy), dequantize_weights(params))
    state = flax.serialization.to_state_dict(params)
    state["w"]["version"] = 2
    with pytest.raises(ValueError, match="of format 1; got 2"):
        flax.serialization.from_state_dict(like, state)


def test_format_1_opens():
    """The same weights as a pickle and as Flax stores them, with what they stood for."""
    stored = pickle.loads((ROOT / "tests/data/quantized_weights_1.pkl").read_bytes())
    again = jax.tree.map(
        lambda x: x,
        {format: quantize_weights(stored["original"], format, where=True) for format in ("int8", "nf4")},
    )
    # Orbax stores only the arrays, so the same shapes must always be packed in the same way.
    assert jax.tree.structure(again) == jax.tree.structure(stored["packed"])
    for weights in (stored["packed"], flax.serialization.from_bytes(again, stored["flax"])):
        assert_same_tree(jax.device_get(dequantize_weights(weights)), stored["values"])


@formats
def test_the_largest_floats_survive(format):
    mask = jnp.where(np.tri(256, dtype=bool), 0, np.finfo(np.float32).min)
    np.testing.assert_allclose(
        jaxops.dequantize_weights(jaxops.quantize_weights(mask, format)), mask, rtol=1e-6
    )


def test_bytes_that_an_explicit_mesh_does_not_divide():
    def total(x, w):
        return jnp.einsum("td,vd->tv", x, w, out_sharding=jax.P()).sum()

    x, w = normal(0, (8, 256), F32), normal(1, (322, 256), F32)
    wanted = jax.grad(lambda x: (x @ jaxops.dequantize_weights(jaxops.quantize_weights(w, "nf4")).T).sum())(x)
    with jax.set_mesh(jax.make_mesh((2,), ("m",))):
        small = jaxops.quantize_weights(jax.device_put(w, jax.P("m")), "nf4")
        got = jax.jit(jax.grad(jaxops.autocast(total, "f32")))(jax.device_put(x, jax.P()), small)
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_shapes_keep_their_sharding():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("m",), (jax.sharding.AxisType.Auto,)), jax.P(None, "m"))
    small = jaxops.quantize_weights(jax.ShapeDtypeStruct((256, 256), F32, sharding=sharding), "int8")
    assert small.codes.sharding == small.scales.sharding == sharding
