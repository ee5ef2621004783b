"""jaxops.eqx's layers, against Equinox's own and float64."""

import re
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.eqx import Dropout, GatedMLP, Linear
from jaxops.ops import layers
from jaxops.ops.dropout import oracle as dropout_oracle
from jaxops.ops.linear import oracle as linear_oracle
from jaxops.ops.specs.float64 import f64
from jaxops.testing import assert_within_ulps
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, assert_same_tree, custom_calls, normal, run_python

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
X = normal(0, (2, 4), F32)


class PlainMLP(eqx.Module):
    layers: list

    def __init__(self, key):
        self.layers = [eqx.nn.Linear(4, 4, False, key=key) for key in jax.random.split(key, 3)]

    def __call__(self, x, *, key=None):
        gate, up, down = self.layers
        return down(jax.nn.silu(gate(x)) * up(x))


@pytest.mark.parametrize(
    ("arguments", "x"),
    [
        ((4, 3), X[0]),
        ((4, 4, False, F16), jnp.arange(4)),
        (("scalar", "scalar"), 2.0),
    ],
)
def test_linear_has_the_leaves_and_results_of_equinoxs(arguments, x):
    ours, theirs = (cls(*arguments, key=KEY) for cls in (Linear, eqx.nn.Linear))
    assert_same_tree((ours.weight, ours.bias), (theirs.weight, theirs.bias))
    assert ours(x).dtype == theirs(x).dtype
    assert_normwise(ours(x), f64(theirs(x)))


def test_a_vmapped_linear_is_one_kernel_call_that_rounds_once():
    layer = Linear(4, 3, activation="ReLU", policy="c=bf16", key=KEY)
    out, _, dw, dbias = linear_oracle.linear(
        X, layer.weight, layer.bias, 1, "relu", transpose_w=True, compute=BF16
    )
    assert jax.vmap(layer)(X).dtype == BF16
    assert_within_ulps([jax.vmap(layer)(X), layer(X)], [out, out], 0)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda layer: jax.vmap(layer)(X).sum()))(layer)
    assert_within_ulps([gradient.weight, gradient.bias], [dw, dbias], 0)
    assert len(custom_calls(jax.vmap(layer), X)) == 1


def test_checkpoints_go_from_equinox_and_back(tmp_path):
    def plain(key, p):
        return eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=key), eqx.nn.Dropout(p), PlainMLP(key)])

    original = plain(KEY, 0.25)
    blank = eqx.nn.Sequential([Linear(4, 4, key=OTHER_KEY), Dropout(), GatedMLP(4, 4, key=OTHER_KEY)])
    eqx.tree_serialise_leaves(tmp_path / "theirs", original)
    ours = eqx.tree_deserialise_leaves(tmp_path / "theirs", blank)
    eqx.tree_serialise_leaves(tmp_path / "ours", ours)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "ours", plain(OTHER_KEY, 0.5)), original)
    got, wanted = (eqx.nn.inference_mode(model)(X[0]) for model in (ours, original))
    assert_normwise(got, f64(wanted))


@pytest.mark.long
def test_gated_mlp_starts_and_learns_as_three_linears():
    ours, theirs = GatedMLP(4, 4, key=KEY), PlainMLP(KEY)
    assert_same_tree(jax.tree.leaves(ours), jax.tree.leaves(theirs))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda mlp: jax.vmap(mlp)(X).sum()))
    for got, wanted in zip(jax.tree.leaves(gradient(ours)), jax.tree.leaves(gradient(theirs)), strict=True):
        assert_normwise(got, f64(wanted))


def test_gated_mlp_takes_its_options():
    mlp = eqx.filter_eval_shape(GatedMLP, 2, 3, 1, activation="relu", policy="p=f16,c=bf16", key=KEY)
    assert mlp.up_proj.weight.dtype == F16
    assert_same_tree(jax.tree.map(jnp.ones_like, mlp)(jnp.array([1, 2])), jnp.array([3 * 3 * 3], BF16))


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: Linear(4, 4, **options, key=KEY),
        lambda **options: GatedMLP(4, 4, **options, key=KEY),
        Dropout,
    ],
)
def test_a_layer_uses_the_implementation_that_it_names(build):
    layer = build(implementation="FFI")
    with jaxops.config(implementation="xla"):
        assert custom_calls(lambda x: layer(x, key=KEY), X)


def test_dropout_follows_equinoxs_keys_and_modes():
    layer, keys, x = Dropout(0.5), jax.random.split(KEY), jnp.ones((2, 64))
    masks = [dropout_oracle.mask(key, (64,), 0.5) for key in jax.random.key_data(keys)]
    np.testing.assert_array_equal(jax.vmap(layer)(x, key=keys), 2.0 * np.array(masks))
    assert layer(x, inference=True) is x
    assert eqx.nn.inference_mode(layer)(x) is x
    assert Dropout(0)(x) is x
    np.testing.assert_array_equal(Dropout(0.5, True)(x[0], key=keys[0], inference=False), 2.0 * masks[0])


@pytest.mark.long
def test_a_rate_that_is_an_array_is_not_learned():
    loss = eqx.filter_value_and_grad(lambda layer: layer(jnp.ones(64), key=KEY).sum())
    total, gradient = eqx.filter_jit(loss)(Dropout(jnp.array(0.5)))
    assert (total, gradient.p) == (2 * dropout_oracle.mask(jax.random.key_data(KEY), (64,), 0.5).sum(), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Linear(4, 4, activation=jax.nn.relu, key=KEY), ValueError, "must be one of 'relu'"),
        (lambda: GatedMLP(4, 4, dtype=F16, policy="c=f16", key=KEY), ValueError, "dtype=float16 contradicts"),
        (lambda: Linear("scalar", "scalar", key=KEY)(X), ValueError, "got shape (2, 4)"),
        (lambda: Dropout(-1), ValueError, "got -1"),
        (lambda: Dropout()(X), RuntimeError, "needs a key unless inference=True"),
    ],
)
def test_errors_show_what_was_received(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.long
def test_the_frameworks_are_optional():
    program = """
import sys, jaxops, jaxops.testing
print(sorted({"flax", "equinox", "pytest"} & sys.modules.keys()))
sys.modules.update(flax=None, equinox=None)
for name in ("nnx", "eqx"):
    try:
        getattr(jaxops, name)
    except ImportError as error:
        print(error)
"""
    assert run_python("-c", program).stdout.splitlines() == [
        "[]",
        "jaxops.nnx needs flax; install it with: pip install 'jaxops[nnx]'",
        "jaxops.eqx needs equinox; install it with: pip install 'jaxops[eqx]'",
    ]


@pytest.mark.parametrize("fault", ["from jax import gone", "import jax; jax.gone"])
def test_a_framework_that_fails_with_this_jax_is_named_as_the_cause(fault, tmp_path, monkeypatch):
    (tmp_path / "outdated").mkdir()
    (tmp_path / "outdated" / "layers.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "outdated", raising=False)
    message = rf"outdated.layers, which fails to import with JAX {jax.__version__}: .*'gone'.*jaxops\[nnx\]"
    with pytest.raises(ImportError, match=message):
        layers.require("outdated.layers", extra="nnx")
