"""A transformer's default step lowers for a TPU and an H100, on each kind of mesh and under each flag."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, use_abstract_mesh

import jaxops
from tests.backends.pallas import targets
from tests.constants import F32

BATCH, TOKENS, HEADS, SIZE, VOCABULARY = 4, 128, 2, 64, 384
WIDTH = HEADS * SIZE
SHAPES = dict.fromkeys(("q", "k", "v", "o", "gate", "up", "down", "dense"), (WIDTH, WIDTH))
SHAPES |= {"bias": (WIDTH,), "head": (WIDTH, VOCABULARY)}
LIBRARIES = {"tpu": ("splash_mha_fwd", "splash_mha_dkv"), "cuda": ("fmhaSoftmax", "fmhaSoftmaxBackward")}
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto


def loss(p, x, labels):
    def norm(h):
        return h * lax.rsqrt((h * h).mean(-1, keepdims=True) + np.float32(1e-6))

    q, k, v = ((norm(x) @ p[name]).reshape(*x.shape[:-1], HEADS, SIZE) for name in "qkv")
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / np.float32(8)
    is_seen = lax.expand_dims(jnp.tri(TOKENS, dtype=bool), range(scores.ndim - 2))
    weights = jax.nn.softmax(jnp.where(is_seen, scores, np.float32(-1e30)))
    x += jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape) @ p["o"]
    x += (jax.nn.silu((h := norm(x)) @ p["gate"]) * (h @ p["up"])) @ p["down"]
    x = jax.nn.gelu(x @ p["dense"] + lax.expand_dims(p["bias"], range(x.ndim - 1)), approximate=False)
    return -(jax.nn.log_softmax(x @ p["head"]) * jax.nn.one_hot(labels, VOCABULARY, dtype=F32)).sum()


def mapped(fn, **options):
    def body(p, x, labels):
        return lax.psum(fn(p, x, labels), "data")

    return jax.shard_map(body, in_specs=(P(), P("data"), P("data")), out_specs=P(), **options)


def over_examples(fn):
    return lambda *arguments: jax.vmap(fn, (None, 0, 0))(*arguments).sum()


# The mesh's axis types, what goes around the loss, and whether the library's attention can run.
MESHES = {
    "none": ((), None, True),
    "Explicit": ((EXPLICIT, EXPLICIT), None, True),
    "Auto": ((AUTO, AUTO), None, True),
    "mixed": ((EXPLICIT, AUTO), None, False),
    "shard_map": ((AUTO, AUTO), mapped, True),
    "shard_map, unchecked": ((AUTO, AUTO), functools.partial(mapped, check_vma=False), True),
    "shard_map, Explicit": ((EXPLICIT, EXPLICIT), mapped, True),
    "partial shard_map": ((EXPLICIT, EXPLICIT), functools.partial(mapped, axis_names={"data"}), True),
    "partial shard_map, Auto": ((AUTO, AUTO), functools.partial(mapped, axis_names={"data"}), False),
    "vmap over shards": ((EXPLICIT, EXPLICIT), over_examples, True),
}
FLAGS = {
    "none": contextlib.nullcontext,
    "x64": lambda: jax.enable_x64(True),
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "tensorfloat32": lambda: jax.default_matmul_precision("tensorfloat32"),
    "bfloat16": lambda: jax.default_matmul_precision("bfloat16"),
    "highest": lambda: jax.default_matmul_precision("highest"),
    "an algorithm": lambda: jax.default_matmul_precision("BF16_BF16_F32_X3"),
}
CASES = [(mesh, "none") for mesh in MESHES] + [("none", flag) for flag in list(FLAGS)[1:]]
CASES += [("Explicit", "x64"), ("shard_map", "tensorfloat32"), ("Auto", "x64"), ("partial shard_map", "x64")]


@pytest.fixture(scope="module", autouse=True)
def cudnn():
    with targets.with_cudnn():
        yield


@pytest.mark.long
@pytest.mark.parametrize("target", [targets.V5E, targets.H100], ids=["tpu", "h100"])
@pytest.mark.parametrize(("kind", "flag"), CASES)
def test_the_default_step_lowers(target, kind, flag):
    axis_types, around, has_library = MESHES[kind]
    names = ("data", "model")[: len(axis_types)]
    mesh = AbstractMesh((2,) * len(names), names, axis_types, abstract_device=target[1])

    def placed(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)) if names else None)

    params = {name: placed(shape, F32) for name, shape in SHAPES.items()}
    batch = placed((BATCH, TOKENS, WIDTH), F32, "data"), placed((BATCH, TOKENS), np.int32, "data")
    # Listing the products overrides a default precision that would keep them in float32.
    fn = jaxops.autocast(loss, "c=bf16", fuse=True, low=["matmul"] * (flag == "highest"))
    with use_abstract_mesh(mesh), FLAGS[flag]():
        step = jax.jit(jax.value_and_grad(around(fn) if around else fn))
        text = step.trace(params, *batch).lower(lowering_platforms=target[:1]).as_text()
    text = targets.with_device_programs(text, mesh.size)
    assert [name in text for name in LIBRARIES[target[0]]] == [has_library and flag != "an algorithm"] * 2
