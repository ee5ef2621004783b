"""Whole steps, compiled for an H100. Bytes and memory are the compiler's figures, so nothing is timed."""

import math
import re

import jax
import pytest
from jax import lax

import jaxops
from bench import h100
from tests.constants import F32

HLO = """
%fused (p: f32[8]) -> f32[8] {
  ROOT %inner = f32[8]{0} negate(%p)
}

ENTRY %main (x: f32[4,2]) -> bf16[8] {
  %x = f32[4,2]{1,0} parameter(0), metadata={op_name="x"}
  %flat = f32[8]{0} bitcast(%x)
  %call = (bf16[8]{0}, pred[3]{0}) custom-call(%flat, %x), custom_call_target="gemm"
  %first = bf16[8]{0} get-tuple-element(%call), index=0
  ROOT %sum = f32[] fusion(%first), kind=kInput, calls=%fused
}
"""


def test_bytes_moved():
    assert h100.bytes_moved(HLO) == (32 + 32 + 16 + 3) + (16 + 4)
    assert math.isnan(h100.bytes_moved(HLO.replace(" fusion(", " while(")))


@pytest.mark.parametrize(("platform", "kernel_gradient"), [("cuda", "bf16"), ("tpu", "f32"), ("cpu", "f32")])
def test_convolutions_ask_for_the_dtype_that_is_stored(platform, kernel_gradient):
    def loss(kernel, x):
        return lax.conv(jax.nn.relu(lax.conv(x, kernel, (1,), "SAME")), kernel, (1,), "SAME").sum()

    step = jax.jit(jax.grad(jaxops.autocast(loss, "c=bf16")))
    types = jax.ShapeDtypeStruct((4, 4, 3), F32), jax.ShapeDtypeStruct((2, 4, 9), F32)
    text = step.trace(*types).lower(lowering_platforms=(platform,)).as_text()
    results = re.findall(r"stablehlo.convolution.*xbf16>, tensor<\w+xbf16>\) -> tensor<(\w+)>", text)
    assert sorted(results) == ["2x4x9xbf16"] * 2 + [f"4x4x3x{kernel_gradient}"] * 2


@pytest.mark.accelerator
@pytest.mark.parametrize(("name", "moved", "temporary"), [("mlps", 1.1, 1), ("blocks", 1.25, 1.25)])
def test_a_step_costs_about_what_plain_bfloat16_does(name, moved, temporary):
    pytest.importorskip("jax_plugins.xla_cuda13")
    model = h100.MODELS[name]()
    plain, *ours = (h100.cost(loss, model) for loss in h100.variants(model).values())
    for cost in ours:
        assert cost.moved <= moved * plain.moved
        # In the MiB that the benchmark reports. The partial sums of the loss differ by a few hundred bytes.
        assert round(cost.temporary / 2**20) <= temporary * round(plain.temporary / 2**20)


@pytest.mark.accelerator
def test_a_language_model_stores_neither_scores_nor_logits():
    pytest.importorskip("jax_plugins.xla_cuda13")
    model = h100.smollm2(layers=1)
    (batch, window), heads = model.batch.shape, 9
    fused = h100.cost(h100.variants(model)["autocast, fuse=True"], model)
    assert fused.temporary < 4 * batch * heads * (window - 1) ** 2
