"""Other libraries' language models, unmodified. `make test-outside` installs them and runs this."""

import collections
import dataclasses
import functools
import importlib

import jax
import numpy as np
import pytest
from jax.extend import core
from jax.flatten_util import ravel_pytree

from jaxops import explain
from jaxops.fusion import patterns
from tests.fusion.support import fusing
from tests.outside.batch import IS_REAL, TOKENS
from tests.support import ROOT

LIBRARIES = {"Transformers": "transformers", "keras-hub": "keras", "Tunix": "tunix", "Haiku": "haiku"}
MODELS = {
    (library, name): build
    for library, module in LIBRARIES.items()
    for name, build in importlib.import_module(f"tests.outside.{module}_models").MODELS.items()
}
each_model = pytest.mark.parametrize("key", MODELS, ids=" ".join)
# No op takes a sink column, or a floor in epsilon's place.
LEFT = {
    ("keras-hub", "GptOss"): {"attention": 2},
    ("keras-hub", "Gemma3n"): {"norms": 6},
    ("keras-hub", "RWKV7"): {"norms": 2},
}
IN_BFLOAT16 = "Tunix", "Qwen3 in bfloat16"
COLUMNS = ("attention", "losses", "norms", "matmuls")


@functools.cache
def report(key):
    loss, params = MODELS[key]()
    return explain(fusing(loss))(params, TOKENS, IS_REAL)


def live_products(jaxpr):
    """Counted without jaxops. An einsum that sums nothing is no matmul."""

    def count(eqn):
        inner = sum(map(live_products, core.jaxprs_in_params(eqn.params))) * eqn.params.get("length", 1)
        sums = eqn.primitive.name == "dot_general" and bool(eqn.params["dimension_numbers"][0][0])
        return inner + (sums or eqn.primitive.name in ("conv_general_dilated", "ragged_dot_general"))

    return sum(map(count, jaxpr.eqns))


@each_model
def test_all_that_an_op_can_take_is_fused(key):
    left = {each.kind: each.total - each.fused for each in report(key).coverage}
    assert {kind: left[kind] for kind in COLUMNS[:3] if left[kind]} == LEFT.get(key, {})
    reasons = {miss.why for miss in report(key).near_misses if miss.op == "linear"}
    assert all("batch axes" in why for why in reasons)
    assert bool(reasons) == bool(left["matmuls"])


@each_model
def test_every_matmul_is_counted(key):
    loss, params = MODELS[key]()
    jaxpr = jax.make_jaxpr(loss)(params, TOKENS, IS_REAL).jaxpr
    live, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True])
    assert {each.kind: each.total for each in report(key).coverage}["matmuls"] == live_products(live)


def step(loss, params):
    results = jax.jit(jax.value_and_grad(loss))(params, TOKENS, IS_REAL)
    return np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(results)])


@pytest.mark.parametrize("key", [key for key in MODELS if key != IN_BFLOAT16], ids=" ".join)
def test_the_loss_and_its_gradient_are_kept(key):
    loss, params = MODELS[key]()

    def error(**options):
        return np.linalg.norm(step(fusing(loss, **options), params) - exact) / np.linalg.norm(exact)

    exact = step(loss, params)
    assert error(policy="c=f32") < 1e-4
    # At these sizes one rounding can decide which expert or which side of a ReLU a token takes.
    assert error() < max(1.5 * error(fuse=False), 0.02)


def test_a_model_in_bfloat16_gets_no_further_from_its_gradient_in_float32():
    exact, (loss, params) = step(*MODELS["Tunix", "Qwen3"]()), MODELS[IN_BFLOAT16]()
    own, ours = (np.linalg.norm(step(each, params) - exact) for each in (loss, fusing(loss)))
    assert ours <= own


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_table_in_the_docs_is_current(library):
    keys, fused, total = [key for key in MODELS if key[0] == library], *map(collections.Counter, ((), ()))
    for each in (each for key in keys for each in report(key).coverage):
        fused[each.kind] += each.fused
        total[each.kind] += each.total
    cells = (f"{fused[kind]:,} of {total[kind]:,}" for kind in COLUMNS)
    row = f"| {len(keys)} | {' | '.join(cells)} |"
    assert row in (ROOT / "docs/fusion.md").read_text(encoding="utf-8")


def test_tunixs_grpo_loss_is_tiled_and_kept(monkeypatch):
    monkeypatch.setattr(patterns, "TILING", dataclasses.replace(patterns.TILING, least_elements=1))
    loss, params = importlib.import_module("tests.outside.tunix_models").with_grpo("Qwen3")
    found = explain(fusing(loss))(params, TOKENS, IS_REAL)
    assert "tiled" in [fusion.op for fusion in found.fused] and not found.near_misses
    exact, tiled = (
        ravel_pytree(jax.jit(jax.value_and_grad(each, has_aux=True))(params, TOKENS, IS_REAL))[0]
        for each in (loss, fusing(loss, policy="c=f32"))
    )
    assert np.linalg.norm(tiled - exact) < 1e-4 * np.linalg.norm(exact)
