"""Whole steps, compiled for H100s. Every figure is the compiler's or an estimate, so nothing is timed."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxops
from bench import attention, frozen
from bench.h100 import card, measure, roofline
from bench.h100.models import EXPERT, MODELS, OURS, PLAIN, Model
from bench.zoo import post_training
from tests.constants import F32

HLO = """
%slicing (p: f32[4,2], i: s32[]) -> f32[1,2] {
  %p = f32[4,2]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %row = f32[1,2]{1,0} dynamic-slice(%p, %i, %i)
}

%turn (x: f32[4,2]) -> f32[4,2] {
  %x = f32[4,2]{1,0} parameter(0)
  %i = s32[] constant(0)
  %row = f32[1,2]{1,0} fusion(%x, %i), kind=kLoop, calls=%slicing
  ROOT %sum = f32[4,2]{1,0} all-reduce(%x)
}

ENTRY %main (x: f32[4,2]) -> f32[4,2] {
  %x = f32[4,2]{1,0} parameter(0), metadata={op_name="x"}
  %a = bf16[9000,3000]{1,0} constant(0)
  %call = (bf16[9000,9000]{1,0}, s8[99]{0}) custom-call(%a, %a), custom_call_target="__cublas", GEMM
  ROOT %loop = f32[4,2]{1,0} while(%x), condition=%test, body=%turn, "known_trip_count":{"n":"5"}
}
""".replace("GEMM", '"lhs_contracting_dimensions":["1"]')


def test_the_estimate():
    cost = roofline.Program(HLO).cost()
    assert (cost.moved, cost.sent, cost.waits) == (2 * 9000 * 15000 + 5 * (8 + 4 + 8), 5 * 32, 0)
    assert cost.seconds == pytest.approx(2 * 9000**2 * 3000 / 798e12 + 6 * 2e-6)
    assert roofline.Program(HLO.replace("known_trip_count", "other")).cost().waits == 1


def test_steps_can_be_timed_on_the_attached_devices():
    table = jax.ShapeDtypeStruct((19000, 4), F32)
    model = Model(
        lambda w, tokens: (w[tokens] @ w.T).sum(), table, jax.ShapeDtypeStruct((2, 3), "int32"), cards=(2, 1)
    )
    figures = measure.timed(model, seconds=0)
    assert list(figures) == [OURS, PLAIN] and all(each.cost.seconds > 0 for each in figures.values())


@pytest.mark.long
def test_the_check_of_attention_passes_cudnns_stand_in(capsys):
    from tests.ops.attention.cudnn_stand_in import in_place_of_cudnn

    with in_place_of_cudnn():
        assert attention.main(length=128) == 0
    assert len(re.findall(r"cudnn +pass", capsys.readouterr().out)) >= 12


@pytest.mark.parametrize(("platform", "kernel_gradient"), [("cuda", "bf16"), ("tpu", "f32")])
def test_convolutions_ask_for_the_dtype_that_is_stored(platform, kernel_gradient):
    def loss(kernel, x):
        return lax.conv(jax.nn.relu(lax.conv(x, kernel, (1,), "SAME")), kernel, (1,), "SAME").sum()

    step = jax.jit(jax.grad(jaxops.autocast(loss, "c=bf16")))
    types = jax.ShapeDtypeStruct((4, 4, 3), F32), jax.ShapeDtypeStruct((2, 4, 9), F32)
    text = step.trace(*types).lower(lowering_platforms=(platform,)).as_text()
    results = re.findall(r"stablehlo.convolution.*xbf16>, tensor<\w+xbf16>\) -> tensor<(\w+)>", text)
    assert sorted(results) == ["2x4x9xbf16"] * 2 + [f"4x4x3x{kernel_gradient}"] * 2


def estimated(name):
    pytest.importorskip("jax_plugins.xla_cuda13")
    figures = measure.estimated(MODELS[name]())
    assert figures[OURS].cost.waits == 0
    return figures


def speed(figures, rival):
    return figures[rival].cost.seconds / figures[OURS].cost.seconds


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("name", "against_expert"), [("llama-padded", 1), ("llama-scanned", 1), ("gpt", 1), ("encoder", 0.85)]
)
def test_one_card_where_cudnn_fits(name, against_expert):
    figures = estimated(name)
    assert speed(figures, PLAIN) >= 1.15 and speed(figures, EXPERT) >= against_expert
    assert figures[OURS].temporary <= figures[PLAIN].temporary


@pytest.mark.accelerator
@pytest.mark.parametrize("name", ["gpt-dropout", "short-encoder"])
def test_one_card_where_cudnn_saves_little_or_does_not_fit(name):
    figures = estimated(name)
    assert speed(figures, PLAIN) >= 1 and figures[OURS].temporary <= figures[PLAIN].temporary


@pytest.mark.accelerator
@pytest.mark.parametrize("name", ["data-parallel", "fsdp", "fsdp-tensor"])
def test_eight_cards(name, capfd):
    figures = estimated(name)
    assert speed(figures, PLAIN) >= 1 and speed(figures, EXPERT) >= 0.9
    # The loss also sends three scalars of its own.
    assert figures[OURS].cost.sent <= 2 * figures[PLAIN].cost.sent + 12
    assert "Involuntary full rematerialization" not in capfd.readouterr().err


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("name", "moved", "temporary"),
    [("encoder-dropout", 1.1, 1.01), ("mlps", 1.1, 1), ("convolutions", 1.25, 1.25)],
)
def test_steps_that_float32_between_matmuls_makes_dearer(name, moved, temporary):
    figures = estimated(name)
    assert figures[OURS].cost.moved <= moved * figures[PLAIN].cost.moved
    assert figures[OURS].temporary <= temporary * figures[PLAIN].temporary


@pytest.mark.accelerator
@pytest.mark.parametrize("name", post_training.REGIONS)
def test_a_tiled_region_takes_a_third_of_the_memory(name):
    figures = estimated(name)
    assert 3 * figures[OURS].temporary <= figures[PLAIN].temporary


@pytest.mark.accelerator
@pytest.mark.parametrize("name", ["grpo", "dpo", "distillation"])
def test_a_tiled_loss_of_a_real_size_takes_at_most_a_quarter_longer(name):
    figures = estimated(f"{name}-large")
    assert speed(figures, PLAIN) >= 0.8 and 3 * figures[OURS].temporary <= figures[PLAIN].temporary


@pytest.mark.accelerator
def test_fp8_reaches_cublaslt_for_every_dense_layer():
    pytest.importorskip("jax_plugins.xla_cuda13")
    model = MODELS["fp8"]()
    with card.with_cudnn():
        ours, half = (
            measure.compiled(model, loss, card.devices(1)).as_text() for loss in model.variants().values()
        )
    # XLA may merge the matmuls of queries, keys and values. Only the loss keeps its three in 16 bits.
    assert ours.count('"__cublas$lt$matmul$f8"') >= 3 * 3 * 5 and ours.count('"__cublas$lt$matmul"') == 3
    assert roofline.Program(half).cost().seconds > 1.2 * roofline.Program(ours).cost().seconds


@pytest.mark.accelerator
def test_a_mixture_of_experts_costs_little_more_than_its_rows():
    pytest.importorskip("jax_plugins.xla_cuda13")
    model, mesh = MODELS["experts"](), jax.sharding.Mesh(np.array(card.devices(1)), ("data",))
    step = jax.jit(
        jax.value_and_grad(model.variants()[OURS], (0, 1)), in_shardings=jax.NamedSharding(mesh, jax.P())
    )
    program = step.trace(model.params, model.batch).lower(lowering_platforms=("cuda",)).compile(card.OPTIONS)
    assert program.memory_analysis().temp_size_in_bytes < 3 * 2**30
    tiles = re.findall(r"= \(\w+\[(\d+),(\d+),(\d+)\].*__cublas", text := program.as_text())
    rows = {int(count) * int(length) for count, length, _ in tiles if int(length) < 768}
    assert len(tiles) == 9 and max(rows) <= 1.6 * 32768 and roofline.Program(text).cost().waits == 0


@pytest.mark.accelerator
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_weight_is_gathered_once_and_in_16_bits(kind):
    pytest.importorskip("jax_plugins.xla_cuda13")
    mesh = jax.sharding.Mesh(np.array(card.devices(8)), ("data",), axis_types=(kind,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    w, x = (jax.ShapeDtypeStruct(shape, F32, sharding=sharding) for shape in [(512, 256), (8, 4096, 512)])
    step = jax.value_and_grad(
        jaxops.autocast(lambda w, x: jax.nn.gelu(x @ w).sum(), "c=bf16", fuse=True), (0, 1)
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = jax.jit(step).trace(w, x).lower(lowering_platforms=("cuda",)).compile(card.OPTIONS).as_text()
    gathers = (cost.sent for each, cost in roofline.Program(text).costs() if "all-gather" in each.opcode)
    assert sum(gathers) == 2 * w.size


@pytest.mark.accelerator
def test_nf4_weights_are_unpacked_one_at_a_time():
    pytest.importorskip("jax_plugins.xla_cuda13")
    config = dataclasses.replace(frozen.LLAMA_3_8B, vocab_size=32000, num_hidden_layers=4)
    wide, small = (
        frozen.mebibytes(frozen.compiled(config, 256, False, each, True)) for each in ("bfloat16", "nf4")
    )
    assert sum(small) < sum(wide) / 2 and small[1] < wide[1] + 300
