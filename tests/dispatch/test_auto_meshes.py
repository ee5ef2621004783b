"""Kernels on meshes whose shardings only the compiler knows."""

import functools
import pickle
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import serialize_executable
from jax.sharding import AxisType, NamedSharding

import jaxops
from bench.zoo.llama_variants import Llama, fully_sharded
from jaxops.backends.shards import Shards
from jaxops.dispatch import partition
from jaxops.ops.cross_entropy.stages import CrossEntropyStage
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import (
    assert_normwise,
    compiled_text,
    example,
    kernels_in,
    normal,
    run_python,
    with_gradients,
)

CONFIG = example("llama").Config(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    tie_word_embeddings=False,
)


def auto_mesh(*sizes):
    return jax.make_mesh(
        sizes, ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices()[: np.prod(sizes)]
    )


def placed(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def assert_close(results, expected, dtype=F32):
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_normwise(np.asarray(got), f64(wanted), dtype)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [((2, 1), {}), ((1, 4), {"masks": "padded"}), ((2, 2), {"masks": "packed", "is_scanned": True})],
    ids=["fsdp", "more devices than key heads", "both, scanned"],
)
def test_a_llama_equals_that_on_one_device(sizes, options):
    model, mesh = Llama(CONFIG, **options), auto_mesh(*sizes)
    params, tokens = model.init(jax.random.key(0)), np.random.default_rng(0).integers(0, 20, (4, 33))
    expected = jax.jit(jax.value_and_grad(model.loss))(params, tokens)
    step = jax.value_and_grad(jaxops.autocast(model.loss, "c=f32", fuse=True))
    with jax.set_mesh(mesh):
        inputs = jax.device_put((params, tokens), (jax.tree.map_with_path(fully_sharded, params), P("data")))
        program = jax.jit(step).lower(*inputs).compile()
        explained = {row.op for row in jaxops.explain(step)(*inputs).kernels if row.implementation == "ffi"}
        assert_close(program(*inputs), expected)
    assert {"attention_backward", "cross_entropy_forward", "linear_backward", "rms_norm_forward"} <= explained
    assert explained == set(kernels_in(program.as_text()))


def layer(x, w, bias):
    return jaxops.linear(x, w, bias, activation="gelu", implementation="ffi")


@pytest.mark.parametrize("sizes", [(3, 1), (1, 3), (2, 2)], ids=str)
def test_a_sharding_that_does_not_divide_an_axis(sizes):
    inputs = [normal(seed, shape, F32) for seed, shape in enumerate([(7, 6), (6, 9), (9,), (7, 9)])]

    def step(x, w, *others):
        x, w = jax.lax.with_sharding_constraint((x, w), (P("data", "model"), P("model", "data")))
        return with_gradients(layer, x, w, *others)

    expected = with_gradients(layer, *inputs)
    with jax.set_mesh(auto_mesh(*sizes)):
        assert_close(jax.jit(step)(*map(np.asarray, inputs)), expected)


def test_a_part_of_a_mesh_axis_shards_the_rows():
    """The reshape gives each of its two axes a half of "data"."""
    x, w, bias = placed(
        auto_mesh(4, 1),
        [normal(0, (8, 6), F32), normal(1, (6, 9), F32), np.ones(9, F32)],
        [P("data"), P(), P()],
    )
    text = compiled_text(lambda x, w, bias: layer(x.reshape(2, 4, 6), w, bias), x, w, bias)
    assert re.search(r'f32\[2,9\]\S* custom-call.*"jaxops_linear_forward"', text)


@pytest.mark.parametrize("sizes", [(3, 2), (2, 3), (6, 4), (4, 3, 5)], ids=str)
def test_the_mesh_is_read_from_the_shardings(sizes):
    names = tuple("abc"[: len(sizes)])
    sharding = NamedSharding(jax.sharding.AbstractMesh(sizes, names), P(*names[::-1]))._to_xla_hlo_sharding(
        len(sizes)
    )
    mesh = partition.finest_mesh(int(np.prod(sizes)), [sharding])
    spec = P(*partition._axes_of(sharding, mesh, len(sizes)))
    assert NamedSharding(mesh, spec)._to_xla_hlo_sharding(len(sizes)) == sharding


def test_while_constants_are_evaluated_at_once():
    attend = functools.partial(jaxops.dot_product_attention, is_causal=True)
    inputs = [normal(seed, (1, 64, 1, 8), F32) for seed in range(3)]
    sharded = placed(auto_mesh(2, 1), inputs, [P(None, "data")] * 3)
    with jax.ensure_compile_time_eval():
        assert_close(attend(*sharded), attend(*inputs))


def test_examples_with_their_own_weights():
    inputs = [normal(seed, shape, F32) for seed, shape in enumerate([(4, 2, 6), (4, 6, 8), (8,), (4, 2, 8)])]
    step = jax.jit(functools.partial(with_gradients, jax.vmap(layer, (0, 0, None))))
    specs = P("data", None, "model"), P("data", "model"), P(), P("data")
    assert_close(step(*placed(auto_mesh(2, 2), inputs, specs)), step(*inputs))


def test_an_accumulator_counts_once():
    def accumulated(dout, x, w):
        sums = jaxops.LinearGrads(w=2 * w, bias=w[0])
        return jaxops.linear_grad(dout, x, w, accumulate=sums, implementation="ffi")

    inputs = [normal(seed, shape, F32) for seed, shape in enumerate([(4, 8), (4, 6), (6, 8)])]
    sharded = placed(auto_mesh(2, 2), inputs, [P("data"), P("data", "model"), P("model")])
    assert_close(jax.jit(accumulated)(*sharded), accumulated(*inputs))


def test_weights_are_sent_in_the_compute_dtype():
    x, w = placed(auto_mesh(4, 1), [jnp.ones((8, 64)), jnp.ones((64, 64))], [P("data")] * 2)
    text = jax.jit(functools.partial(jaxops.linear, policy="c=bf16")).lower(x, w).as_text()
    assert re.search(r"@CustomSPMDPartitioning.*tensor<64x64xbf16>", text)


@pytest.mark.parametrize("spec", [P(), P(None, "model")], ids=["whole vocabulary", "split vocabulary"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_as_an_accelerator_runs_it(monkeypatch, spec, reduction):
    """In several blocks, with a last one and a vocabulary that need padding."""
    labels = np.random.default_rng(0).integers(-1, 50, (2, 300))
    options = {
        "ignore_index": -1,
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "soft_cap": 9,
        "reduction": reduction,
    }

    def loss(x, w, bias):
        return jaxops.linear_cross_entropy(x, w, labels, bias=bias, implementation="xla", **options)

    shapes = [(2, 300, 8), (8, 50), (50,), labels.shape if reduction == "none" else ()]
    inputs = [normal(seed, shape, F32) for seed, shape in enumerate(shapes)]
    expected = with_gradients(loss, *inputs)
    monkeypatch.setattr(CrossEntropyStage, "xla", CrossEntropyStage.xla_on_accelerator)
    monkeypatch.setattr("jaxops.dispatch.partition.Shards", lambda _, *rest: Shards("cuda", *rest))
    monkeypatch.setattr("jaxops.ops.cross_entropy.xla._rows", lambda *_: 128)
    jax.clear_caches()
    sharded = placed(auto_mesh(2, 2), inputs, [P("data"), spec, P(), P()])
    program = jax.jit(functools.partial(with_gradients, loss)).lower(*sharded).compile()
    jax.clear_caches()
    assert_close(program(*sharded), expected)
    assert "[128,56]" in program.as_text() if spec == P() else "[128,32]" in program.as_text()


def test_a_compiled_program_can_be_stored():
    inputs = placed(auto_mesh(4, 1), [jnp.ones((8, 4)), jnp.ones((4, 4)), jnp.ones(4)], [P("data"), P(), P()])
    stored = pickle.dumps(serialize_executable.serialize(jax.jit(layer).lower(*inputs).compile()))
    assert_close(serialize_executable.deserialize_and_load(*pickle.loads(stored))(*inputs), layer(*inputs))


CACHED = """
import sys, jax, jax.numpy as jnp, jaxops
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", sys.argv[2] == "removed")
with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))):
    x = jax.device_put(jnp.ones((2, 2)), jax.P("i"))
    for activation in ("relu", "squared_relu"):
        print(jaxops.linear(x, x, activation=activation, implementation="ffi")[0, 0])
"""


@pytest.mark.long
@pytest.mark.parametrize("address", ["kept", "removed"])
def test_the_compilation_cache_tells_kernels_apart_and_finds_them_again(tmp_path, address):
    runs = [
        (run_python("-c", CACHED, str(tmp_path), address), set(tmp_path.glob("*linear*cache")))
        for _ in range(2)
    ]
    assert [run.stdout.split() for run, _ in runs] == [["2.0", "4.0"]] * 2
    assert len(runs[0][1]) == 2 and runs[0][1] == runs[1][1]


def test_a_mesh_that_is_partly_manual_says_why_it_has_no_kernel():
    by_rows = jax.shard_map(layer, in_specs=(P("data"), P(), P()), out_specs=P("data"), axis_names={"data"})
    with (
        jax.set_mesh(auto_mesh(2, 2)),
        pytest.raises(ValueError, match="only some of a mesh's axes are Auto"),
    ):
        jax.jit(by_rows)(jnp.ones((4, 4)), jnp.ones((4, 4)), jnp.ones(4))


def test_an_explicit_axis_of_size_one_beside_an_auto_one():
    def loss(x, w):
        return jaxops.linear(jaxops.rms_norm(x, w[:, 0]), w, w[0], activation="gelu")

    mesh = jax.make_mesh((1, 2), ("data", "model"), (AxisType.Explicit, AxisType.Auto))
    inputs = [normal(seed, shape, F32) for seed, shape in enumerate([(4, 8), (8, 8), (4, 8)])]
    expected, sharded = (
        with_gradients(loss, *inputs),
        placed(mesh, inputs, [P("data"), P(None, "model"), P("data")]),
    )
    with jax.set_mesh(mesh):
        assert_close(jax.jit(functools.partial(with_gradients, loss))(*sharded), expected)


def test_a_remote_compiler_is_not_asked_to_call_back(monkeypatch):
    monkeypatch.setattr("jaxops.dispatch.site.get_backend", lambda: mock.Mock(runtime_type="proxy/pathways"))
    inputs = placed(auto_mesh(2, 1), [jnp.ones((2, 40, 1, 8))] * 3, [P("data")] * 3)
    (row,) = jaxops.explain(jaxops.dot_product_attention)(*inputs).kernels
    assert row.implementation == "xla" and "in another process" in row.why
    assert "CustomSPMDPartitioning" not in jax.jit(jaxops.dot_product_attention).lower(*inputs).as_text()


@pytest.mark.accelerator
def test_an_interpreted_kernel():
    inputs = [normal(seed, (2, 128, 1, 16), BF16) for seed in range(3)]
    with jaxops.config("pallas_tpu", interpret=True):
        out = jaxops.dot_product_attention(*placed(auto_mesh(2, 1), inputs, [P("data")] * 3))
    assert_close(out, jax.nn.dot_product_attention(*(x.astype(F32) for x in inputs)), BF16)
