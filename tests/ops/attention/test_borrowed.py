"""When the default takes cuDNN or splash attention, and what it asks of them. No device is needed."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend.mlir import ir
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters import mlir

import jaxops
from tests.backends.pallas import targets
from tests.constants import BF16, F16, F32
from tests.ops.attention.support import Case, booleans, dropping, packed

PLAIN = Case(256, 256, heads=(4, 2), sizes=(64, 64), dtype=BF16, batch=1)


def like(options=None, **fields):
    return dataclasses.replace(PLAIN, options=options or {}, **fields)


def chosen(case, platform):
    rows = jaxops.explain(case.step(), platform=platform)(*case.inputs).kernels
    ((implementation, why),) = {(row.implementation, row.why) for row in rows}
    return implementation, why


@pytest.fixture
def gpu():
    with targets.with_cudnn() as card:
        yield card


def test_without_cudnn_the_default_is_xla():
    if jax.default_backend() != "gpu":
        implementation, why = chosen(PLAIN, "gpu")
        assert implementation == "xla" and why.startswith(
            "cuDNN can't be loaded, or no NVIDIA GPU is attached"
        )
    assert (
        "custom_call"
        not in targets.lowered(targets.H100, like(dtype=F32).step(), like(dtype=F32).inputs).as_text()
    )


@pytest.mark.parametrize(
    ("case", "why"),
    [
        (PLAIN, ""),
        (like({"is_causal": True, "local_window_size": 9}, dtype=F16, sizes=(256, 8), queries=77), ""),
        (like(dtype=F32), "needs 16 bits"),
        (like({"policy": "c=bf16"}, sizes=(60, 64)), "multiples of 8, at most 256; got 60 and 64"),
        (like(sizes=(264, 64)), "at most 256"),
        (like({"local_window_size": 9}), ""),
        (like({"soft_cap": 9}), "a soft cap in cuDNN needs Hopper, cuDNN 9.13"),
        (like({"soft_cap": 9}, bias=(1, 4, 256, 256)), "no bias or added mask after a soft cap"),
        (like(bias=(1, 4, 256, 256)), ""),
        (like({"mask": booleans(256, 0.5)}), ""),
        (like({"key_value_seq_lengths": np.array([0])}), ""),
        (like({"segment_ids": packed(1, 256, 2)}), ""),
        (like(dropping(0.1)), "can't be given a dropout mask"),
    ],
)
def test_the_choice_on_a_gpu(gpu, case, why):
    implementation, given = chosen(case, "gpu")
    assert (implementation, bool(given)) == ("xla" if why else "cudnn", bool(why)) and why in given
    if why:
        with pytest.raises(ValueError, match=re.escape(why)):
            targets.lowered(targets.H100, case.step(), case.inputs, "cudnn")


@pytest.mark.parametrize(
    ("capability", "version", "sizes", "why"),
    [
        ((7, 5), 91000, (64, 64), "needs compute capability 8.0"),
        ((8, 0), 91002, (256, 256), "at most 128"),
        ((9, 0), 90800, (64, 32), "need Hopper and cuDNN 9.10"),
        ((10, 3), 91002, (64, 64), "needs cuDNN 9.11"),
        ((9, 0), 91000, (64, 64), "9.10.0 and 9.10.1 refuse"),
        ((8, 0), 91001, (64, 64), "9.10.0 and 9.10.1 refuse"),
        ((9, 0), 91200, (160, 96), "9.11 and 9.12 have no backward"),
        ((9, 0), 91300, (160, 96), ""),
        ((10, 0), 91500, (256, 256), "at most 128"),
        ((10, 0), 91500, (192, 192), "at most 128"),
        ((10, 0), 91002, (192, 128), "at most 128"),
        ((10, 3), 91100, (192, 128), ""),
        ((12, 0), 91500, (192, 128), "at most 128"),
        ((12, 0), 91500, (128, 128), ""),
    ],
)
def test_other_cards_and_libraries(gpu, capability, version, sizes, why):
    gpu.capability, gpu.version = capability, version
    implementation, given = chosen(like(sizes=sizes), "gpu")
    assert implementation == ("xla" if why else "cudnn") and why in given


def test_a_mesh_that_describes_a_card_needs_none_attached(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
    mesh = jax.sharding.AbstractMesh(
        (2,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=targets.H100[1]
    )
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in like(batch=2).inputs]
    rows = jaxops.explain(PLAIN.step(), platform="gpu")(*inputs).kernels
    text = jax.jit(PLAIN.step()).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert [row.implementation for row in rows] == ["cudnn"] * 2
    assert (
        len(re.findall(r"__cudnn\$fmha.*\(tensor<1x256x4x64xbf16>", targets.with_device_programs(text, 2)))
        == 2
    )
    if jax.default_backend() != "gpu":
        with targets.pretending(targets.H100):
            assert "JAX requires that a Hopper GPU" in chosen(like(sizes=(256, 256)), "gpu")[1]


def cudnn_calls(fn, *inputs):
    """Each one's mask type, operands and results."""
    text = targets.lowered(targets.H100, fn, inputs).as_text()
    calls = re.findall(r"__cudnn\$.*mask_type\\22: \\22(\w+).* : \((.*)\) -> \((.*)\)", text)
    return [(kind, *(re.findall(r"tensor<(\w+)>", each) for each in types)) for kind, *types in calls]


SHARED_BIAS = "1x1x256x256xbf16"


@pytest.mark.parametrize(
    ("options", "kind", "has_bias"),
    [
        ({"key_value_seq_lengths": np.array([9]), "is_causal": True}, "PADDING_CAUSAL", False),
        ({"query_seq_lengths": np.array([9]), "mask": booleans((256, 1), 0.5)}, "PADDING", False),
        ({"mask": booleans(256, 0.5), "is_causal": True}, "CAUSAL", True),
        ({"segment_ids": packed(1, 256, 2), "key_value_seq_lengths": np.array([9])}, "NO_MASK", True),
    ],
)
def test_what_cudnn_is_told_of_the_masks(gpu, options, kind, has_bias):
    calls = cudnn_calls(like(options).step(), *PLAIN.inputs)
    assert [(own, SHARED_BIAS in operands) for own, operands, _ in calls] == [(kind, has_bias)] * 2
    assert SHARED_BIAS not in calls[1][2]  # The gradient of a mask would be costly.


@pytest.mark.parametrize(
    ("is_key", "kind"),
    [
        (lambda n: jnp.arange(256) < n, "PADDING"),
        (lambda n: n > jnp.arange(256), "PADDING"),
        (lambda n: jnp.arange(256) > n, "NO_MASK"),
        (lambda n: jnp.arange(256)[::-1] < n, "NO_MASK"),
        (lambda n: ~(jnp.arange(256) < n), "NO_MASK"),
    ],
)
def test_fusion_passes_lengths_only_for_a_prefix(gpu, is_key, kind):
    def attend(query, key, value, lengths):
        return jax.nn.dot_product_attention(query, key, value, mask=is_key(lengths[:, None, None, None]))

    inputs = *like(batch=2).inputs[:3], np.array([3, 9])
    assert [call[0] for call in cudnn_calls(jaxops.autocast(attend, "c=bf16", fuse=True), *inputs)] == [kind]


@pytest.mark.parametrize("target", [targets.H100, targets.V5E], ids=["h100", "v5e"])
@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"mask": booleans(4096, 0.5)}], ids=["causal", "mask"]
)
def test_without_a_library_every_loop_has_a_fixed_length(target, options):
    x = jax.ShapeDtypeStruct((2, 4096, 8, 64), BF16)
    with targets.pretending(target), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        text = targets.lowered(target, like(dropping(0.1) | options).step(), [x] * 4).as_text()
    conditions = re.findall(r"cond \{(.*?)\} do", text, re.S)
    assert conditions and "stablehlo.case" not in text and "x4096x4096x" not in text
    assert all(
        re.findall(r"stablehlo\.(\w+)", each) == ["constant", "compare", "return"] for each in conditions
    )


def test_cudnn_is_called_once_each_way(gpu):
    case = like({"is_causal": True, "local_window_size": 9, "scale": 0.25})
    text = targets.lowered(targets.H100, case.step(), case.inputs).as_text()
    calls = re.findall(r'custom_call @"?__cudnn\$(\w+)', text)
    assert calls == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    for setting in ("sliding_window_length\\22: 10", "fmha_scale\\22: 0.25", "mask_type\\22: \\22CAUSAL"):
        assert text.count(setting) == 2


def test_cudnn_runs_on_the_shards_of_an_explicit_mesh(gpu):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        inputs = [jax.device_put(x, jax.P("data", None, "model")) for x in like(batch=2).inputs]
        text = jax.jit(PLAIN.step()).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r"__cudnn\$fmha.*\(tensor<1x256x2x64xbf16>, tensor<1x256x1x64xbf16>", text)) == 2


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(
    "attend", [jax.nn.dot_product_attention, jaxops.dot_product_attention], ids=["fused", "ours"]
)
def test_autocast_reaches_them(gpu, platform, attend):
    def loss(w, x):
        q = jnp.sin(x @ w).reshape(1, 256, 4, 64)
        return (attend(q, q * 2, q + 1, is_causal=True).reshape(x.shape) @ w).sum()

    step = jax.grad(jaxops.autocast(loss, "c=bf16", fuse=True))
    with targets.pretending(targets.H100 if platform == "gpu" else targets.V5E):
        rows = jaxops.explain(step, platform=platform)(jnp.ones((256, 256)), jnp.ones((256, 256))).kernels
    assert [row.implementation for row in rows if "attention" in row.op] == [
        "cudnn" if platform == "gpu" else "pallas_tpu"
    ] * 2


@pytest.mark.parametrize(
    ("case", "why"),
    [
        (like({"segment_ids": packed(1, 256, 2), "soft_cap": 9, "local_window_size": 9}), ""),
        (like(dtype=F16), "no float16"),
        (like(dtype=F32), "at the default precision"),
        (like(keys=200), "multiples of 128; got 256 and 200"),
        (like({"local_window_size": 9}, keys=128), ""),
        (like({"segment_ids": (packed(1, 256, 2), packed(1, 256, 3))}), ""),
        (like({"mask": booleans(256, 0.5)}), ""),
        (like(bias=(1, 1, 1, 256)), "takes no bias"),
    ],
)
def test_the_choice_on_a_tpu(case, why):
    with targets.pretending(targets.V5E):
        implementation, given = chosen(case, "tpu")
    assert (implementation, bool(given)) == ("xla" if why else "pallas_tpu", bool(why)) and why in given


@pytest.mark.parametrize(
    "mask", [None, booleans(256, 0.5), booleans((256, 256), 0.5)], ids=["none", "keys", "dense"]
)
def test_splash_attention_lowers_with_one_forward_and_heads_as_they_are(mask):
    case = like({"is_causal": True, "mask": mask}, sizes=(128, 128))
    text = targets.lowered(targets.V5E, case.step(), case.inputs).as_text()
    assert "x256xbf16" not in text
    # With a dense mask, JAX 0.10 leaves a second forward in, whose results nothing reads.
    module = ir.Module.parse(text, mlir.make_ir_context())
    PassManager.parse("builtin.module(canonicalize)", module.context).run(module.operation)
    text = str(module)
    assert sorted(re.findall(r'kernel_name = "splash_mha_([a-z]+)', text)) == ["dkv", "dq", "fwd"]


@pytest.mark.accelerator
@pytest.mark.parametrize(
    "case",
    [
        like({"is_causal": True}, heads=(2, 1), queries=384, keys=384),
        like(
            {"local_window_size": (100, 3), "soft_cap": 2, "segment_ids": packed(2, 256, 3)},
            batch=2,
            heads=(1, 1),
            sizes=(128, 128),
        ),
    ],
)
def test_splash_attention_interpreted(case):
    with jaxops.config(interpret=jax.default_backend() == "cpu"):
        case.check("pallas_tpu")
