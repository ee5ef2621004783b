"""Every op on every layout of four devices."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.ops.subjects import assert_matches, differentiated, in_float64
from tests.support import compiled_text, kernels_in

DATA = P("data")
# The mesh axes of each letter in a subject's axes. "fsdp" also shards each parameter's first axis.
LAYOUTS = {
    "data": {"b": "data"},
    "column": {"b": "data", "n": "model", "h": "model", "c": "model"},
    "row": {"b": "data", "k": "model", "h": "model", "c": ("data", "model")},
    "fsdp": {"b": "data"},
}


def placement(layout, axes):
    if layout == "fsdp" and "b" not in axes:
        return DATA
    letters = LAYOUTS[layout] | ({"b": None} if layout == "row" and "c" in axes else {})
    return P(*map(letters.get, axes))


def result_placement(layout, subject):
    specs = tuple(placement(layout, axes) for axes in subject.result_axes)
    return specs if len(specs) > 1 else specs[0]


def summed_letters(subject):
    return set("".join(subject.axes)) - set("".join(subject.result_axes)) - {"."}


def under_shard_map(fn, subject, layout, check_vma):
    def local(*shards):
        if layout == "fsdp":
            # The gather is the user's own op, and its gradient is summed in the dtype that it gathers.
            shards = [x if "b" in axes else gathered(x) for x, axes in zip(shards, subject.axes, strict=True)]
        return (
            fn(*shards, axis_name="model") if summed_letters(subject) & set(LAYOUTS[layout]) else fn(*shards)
        )

    def gathered(x):
        return lax.all_gather(x.astype(jnp.promote_types(x.dtype, F32)), "data", tiled=True)

    specs = tuple(placement(layout, axes) for axes in subject.axes)
    return jax.shard_map(
        local, in_specs=specs, out_specs=result_placement(layout, subject), check_vma=check_vma
    )


def with_whole_vectors(fn, *inputs):
    """Plain JAX refuses to add a vector that is sharded over the batch's mesh axis."""
    return fn(*(jax.sharding.reshard(x, P()) if x.ndim == 1 else x for x in inputs))


def collectives(text):
    return collections.Counter(re.findall(r" (all-gather|all-to-all)(?:-start)?\(", text))


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ["explicit", "auto", "shard_map", "shard_map without check_vma"])
def test_sharding(subject, layout, engine):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Explicit if engine == "explicit" else AxisType.Auto,) * 2
    )
    ours, plain, inputs = subject.ours, subject.plain, subject.inputs()
    if engine.startswith("shard_map"):
        ours, plain = (under_shard_map(fn, subject, layout, engine == "shard_map") for fn in (ours, plain))
    else:
        expected = in_float64(differentiated(plain), inputs)
        if engine == "explicit" and summed_letters(subject):
            plain = functools.partial(plain, out_sharding=result_placement(layout, subject))
        if engine == "explicit" and layout == "fsdp":
            plain = functools.partial(with_whole_vectors, plain)

    inputs = [
        jax.device_put(x, NamedSharding(mesh, placement(layout, axes)))
        for x, axes in zip(inputs, subject.axes, strict=True)
    ]
    with jax.set_mesh(mesh):
        if engine.startswith("shard_map"):
            expected = in_float64(differentiated(plain), inputs)
        with jaxops.config(implementation=subject.implementation):
            lowered = jax.jit(differentiated(ours)).lower(*inputs)
        compiled = lowered.compile()
        plain_text = compiled_text(differentiated(plain), *inputs)
        results = compiled(*inputs)

    assert_matches(results, expected)
    assert sorted(kernels_in(compiled.as_text())) == sorted(subject.kernels)
    # The loss computes its logits again in the backward, where XLA gathers a sharded bias again.
    again = {"all-gather": (subject.name, engine, layout) == ("linear_cross_entropy", "auto", "fsdp")}
    assert collectives(compiled.as_text()) <= collectives(plain_text) + collections.Counter(again)
    if engine != "shard_map without check_vma":
        # Read before compiling: XLA's CPU back end widens a 16-bit sum, but its terms stay rounded.
        sums = re.findall(
            r"stablehlo\.(?:all_reduce|reduce_scatter).*?\^bb0\(%\w+: tensor<(\w+)>", lowered.as_text(), re.S
        )
        assert set(sums) <= {"f32"}


@pytest.mark.parametrize("name", ["linear", "add", "multiply", "gated"])
@pytest.mark.parametrize("engine", ["explicit", "auto", "shard_map"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_gradients_are_summed_across_devices_before_rounding(name, engine, dtype):
    op = {
        "linear": functools.partial(jaxops.linear, policy="c=bf16"),
        "gated": functools.partial(jaxops.gated, activation="relu"),
    }.get(name) or getattr(jaxops, name)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit if engine == "explicit" else AxisType.Auto,))
    fn = jax.shard_map(op, in_specs=(DATA, P()), out_specs=DATA) if engine == "shard_map" else op
    # Rounding each device's part, 257 and 1, would give 256.
    weights = np.array([[256], [1], [1], [0]], F32)
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((4, 1), BF16), DATA)
        gradient = jax.jit(jax.grad(lambda w, x: (fn(x, w) * weights).sum()))(jnp.ones((1, 1), dtype), x)
    assert (gradient.dtype, f64(gradient).item()) == (dtype, 258)
