"""jaxops.nnx's layers, against Flax's own and float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxops
from jaxops.nnx import Dropout, GatedMLP, Linear
from jaxops.ops.dropout import oracle as dropout_oracle
from jaxops.ops.linear import oracle as linear_oracle
from jaxops.ops.specs.float64 import f64
from jaxops.testing import assert_within_ulps
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, assert_same_tree, custom_calls, normal

X = normal(0, (2, 4), F32)


def seeded(cls, *arguments, seed=0, **options):
    return cls(*arguments, **options, rngs=nnx.Rngs(seed))


class PlainMLP(nnx.Module):
    def __init__(self, rngs):
        self.gate_proj, self.up_proj, self.down_proj = (
            nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in range(3)
        )

    def __call__(self, x):
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize(
    "options",
    [
        {"bias_init": nnx.initializers.ones, "kernel_metadata": {"tag": "a"}},
        {"use_bias": False, "dtype": BF16},
        {"param_dtype": F16},
        {"dtype": BF16, "preferred_element_type": F32},
    ],
)
def test_linear_has_the_parameters_and_dtypes_of_flaxs(options):
    ours, theirs = (seeded(cls, 4, 4, **options) for cls in (Linear, nnx.Linear))
    assert_same_tree(nnx.state(ours), nnx.state(theirs))
    for x in (X, X.astype(F16), jnp.ones((3, 2, 4), int)):
        assert jax.eval_shape(lambda x: ours(x), x) == jax.eval_shape(lambda x: theirs(x), x)


def test_linear_rounds_once_and_its_float32_gradients_not_at_all():
    layer = seeded(Linear, 4, 4, activation=" ReLU", policy="c=bf16", bias_init=nnx.initializers.normal(1))
    out, _, dw, dbias = linear_oracle.linear(X, layer.kernel[...], layer.bias[...], 1, "relu", compute=BF16)
    assert layer(X).dtype == BF16
    assert_within_ulps(layer(X), out, 0)
    gradients = nnx.jit(nnx.grad(lambda layer: layer(X).sum()))(layer)
    assert_within_ulps(nnx.to_pure_dict(gradients), {"kernel": dw, "bias": dbias}, 0)


def through_orbax(source, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, nnx.state(source))
        checkpointer.wait_until_finished()
        nnx.update(target, checkpointer.restore(folder, nnx.state(target)))


def through_msgpack(source, target, _):
    stored = serialization.to_bytes(nnx.to_pure_dict(nnx.state(source)))
    nnx.update(target, jax.device_put(serialization.from_bytes(nnx.to_pure_dict(nnx.state(target)), stored)))


@pytest.mark.parametrize("copy", [through_msgpack, pytest.param(through_orbax, marks=pytest.mark.long)])
def test_checkpoints_go_from_flax_and_back(copy, tmp_path):
    def model(linear, mlp, seed):
        rngs = nnx.Rngs(seed)
        return nnx.Dict(
            first=linear(4, 4, bias_init=nnx.initializers.normal(1), rngs=rngs), mlp=mlp(rngs=rngs)
        )

    original, back = model(nnx.Linear, PlainMLP, 0), model(nnx.Linear, PlainMLP, 1)
    ours = model(Linear, functools.partial(GatedMLP, 4, 4), 2)
    copy(original, ours, tmp_path / "theirs")
    copy(ours, back, tmp_path / "ours")
    assert_same_tree(nnx.state(back), nnx.state(original))
    assert_normwise(ours.mlp(ours.first(X)), f64(original.mlp(original.first(X))))


@pytest.mark.long
def test_gated_mlp_starts_and_learns_as_three_linears():
    ours, theirs = seeded(GatedMLP, 4, 4), seeded(PlainMLP)
    assert_same_tree(nnx.state(ours), nnx.state(theirs))
    gradient = nnx.jit(nnx.grad(lambda mlp: mlp(X).sum()))
    jax.tree.map(lambda got, wanted: assert_normwise(got, f64(wanted)), gradient(ours), gradient(theirs))


def test_gated_mlp_takes_its_options():
    inits = {"kernel_init": nnx.initializers.ones, "out_kernel_init": nnx.initializers.constant(2)}
    mlp = seeded(GatedMLP, 2, 3, 1, activation="relu", policy="p=f16,c=bf16", **inits)
    assert mlp.up_proj.kernel.dtype == F16
    assert_same_tree(mlp(jnp.array([1, 2])), jnp.array([3 * 3 * 3 * 2], BF16))


@pytest.mark.long
def test_metadata_shards_the_hidden_axis():
    expected = f64(seeded(PlainMLP)(X))
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        inward, outward = {"out_sharding": (None, "model")}, {"out_sharding": ("model", None)}
        mlp = seeded(GatedMLP, 4, 4, kernel_metadata=inward, out_kernel_metadata=outward)
        assert mlp.down_proj.kernel[...].sharding.spec == jax.P("model", None)
        out = mlp(np.asarray(X), out_sharding=jax.P("model", None))
    assert out.sharding.spec == jax.P("model", None)
    assert_normwise(out, expected)


@pytest.mark.parametrize("layer", [(Linear, 4, 4), (GatedMLP, 4, 4), (Dropout, 0.5)])
@pytest.mark.long
def test_the_implementation_is_the_layers_or_else_the_configs(layer):
    def calls(**options):
        with jaxops.config(implementation="xla"):
            built = seeded(*layer, **options)
        return custom_calls(lambda layer, x: layer(x), built, X.astype(BF16))

    with jaxops.config(implementation="ffi"):
        assert calls()
        assert not calls(implementation="XLA")


def test_dropout_takes_the_keys_that_flaxs_would():
    ours, theirs = (seeded(cls, 0.5, broadcast_dims=(0,)) for cls in (Dropout, nnx.Dropout))
    x, key = jnp.ones((2, 64)), jax.random.key(7)

    def expected(key):
        return 2.0 * dropout_oracle.mask(jax.random.key_data(key), x.shape, 0.5, (0,))

    for call in (Dropout.__call__, nnx.jit(Dropout.__call__)):
        np.testing.assert_array_equal(call(ours, x), expected(theirs.rngs()))
    np.testing.assert_array_equal(ours(x, rngs=key), expected(key))
    for rngs in (nnx.Rngs(0, dropout=1), nnx.Rngs(dropout=1).dropout):
        np.testing.assert_array_equal(ours(x, rngs=rngs), expected(nnx.Rngs(1)()))
    assert ours.rngs.count[...] == 2


def test_dropout_follows_flaxs_modes():
    layer = seeded(Dropout, 0.5)
    assert layer(X, deterministic=True) is X
    assert nnx.view(layer, deterministic=True)(X) is X
    layer.eval()
    assert layer(X) is X
    assert layer.rngs.count[...] == 0
    assert (layer(X, deterministic=False) != X).all()
    layer.train()
    assert (layer(X) != X).all()
    assert Dropout(0)(X) is X
    assert not Dropout(1)(X).any()


def mlp_with(projection):
    mlp = seeded(GatedMLP, 4, 4)
    mlp.up_proj = projection
    return mlp


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: seeded(Linear, 4, 4, activation="tanh"), "got 'tanh'"),
        (lambda: seeded(GatedMLP, 4, 4, activation=None), "got None"),
        (lambda: seeded(Linear, 4, 4, implementation="cuda"), "got 'cuda'"),
        (lambda: seeded(Linear, 4, 4, dtype=jnp.complex64), "got complex64"),
        (lambda: seeded(Linear, 4, 4, dtype=F16, policy="c=bf16"), "dtype=float16 contradicts"),
        (lambda: seeded(Linear, 4, 4, dot_general=jnp.dot), "dot_general can't be"),
        (lambda: seeded(Linear, 4, 4)(X.T), "got x (4, 2) and w (4, 4)"),
        (lambda: mlp_with(seeded(nnx.Linear, 4, 4))(X), "Linear'> with a bias"),
        (lambda: mlp_with(seeded(nnx.LoRALinear, 4, 4, lora_rank=4, use_bias=False))(X), "LoRALinear"),
        (lambda: Dropout(10), "got 10"),
        (lambda: Dropout(0.5)(X), "needs `rngs`"),
        (lambda: Dropout(0.5)(X, rngs=3), "got 3"),
        (lambda: Dropout(0.5, deterministic=None)(X), "needs `deterministic`"),
    ],
)
def test_errors_show_what_was_received(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()
