"""A whole op in one file, with no edit to jaxops: its stages, its rule, its spec and its pattern.

`overlap` scores each query against each key. It gives the sum of a query's positive scores times a gain, and
its highest score. It has only an XLA kernel, which takes the keys in blocks.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxops
from bench import contest, limits, suites
from jaxops.__main__ import main
from jaxops.backends.stage import Stage
from jaxops.backends.xla import rounded, widened
from jaxops.base.settings import current_settings
from jaxops.dispatch import Op, apply, by_operand, gradient_dtypes
from jaxops.fusion import patterns
from jaxops.fusion.pattern import Match, Miss, Pattern
from jaxops.ir.graph import fits_our_ops
from jaxops.ops.registry import SPECS
from jaxops.ops.specs.bounds import product
from jaxops.ops.specs.samples import Operand, sample
from jaxops.ops.specs.spec import Benchmark, Spec, Subject
from tests.constants import BF16, F16, F32
from tests.fusion.support import assert_same_in_float32, fusing, listed
from tests.ops import subjects, test_sharding, test_specs, test_transformations
from tests.support import normal

BLOCK = 4


def scores_of(q, k):
    return jnp.einsum("...td,...sd->...ts", q, k)


def plain(q, k, gain):
    scores = scores_of(q, k)
    return jax.nn.relu(scores).sum(-1) * gain, scores.max(-1)


# The stages, the rule and the public function.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OverlapForward(Stage):
    name = "overlap_forward"

    def reference(self, operands):
        return rounded(self, dict(zip(("total", "peak"), plain(**widened(self, operands)), strict=True)))

    def xla(self, operands):
        wide = widened(self, operands)
        q, k, total, peak = wide["q"], wide["k"], 0, -np.inf
        for start in range(0, k.shape[-2], BLOCK):
            # No derivative passes this, so the tests show that only the reference is differentiated.
            scores = lax.stop_gradient(scores_of(q, k[..., start : start + BLOCK, :]))
            total, peak = total + jax.nn.relu(scores).sum(-1), jnp.maximum(peak, scores.max(-1))
        return rounded(self, {"total": total * wide["gain"], "peak": peak})


@dataclasses.dataclass(frozen=True, kw_only=True)
class OverlapBackward(Stage):
    name = "overlap_backward"

    def reference(self, operands):
        wide = widened(self, operands)
        scores = scores_of(wide["q"], wide["k"])
        is_peak = scores == scores.max(-1, keepdims=True)
        dscores = jnp.where(scores > 0, (wide["dtotal"] * wide["gain"])[..., None], 0)
        dscores += jnp.where(is_peak, wide["dpeak"][..., None], 0)
        gradients = {
            "dq": jnp.matmul(dscores, wide["k"], precision="highest"),
            "dk": jnp.matmul(dscores.mT, wide["q"], precision="highest"),
            "dgain": wide["dtotal"] * jax.nn.relu(scores).sum(-1),
        }
        return rounded(self, gradients)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Overlap(Op):
    name = "overlap"
    results: tuple[str, ...] = ("total", "peak")

    def forward(self, run, operands, perturbed):
        return run(
            OverlapForward(result_dtypes=tuple((name, self.out_dtype) for name in self.results)), operands
        ), operands

    def backward(self, run, saved, cotangents, wanted):
        given = {f"d{name}": cotangents.get(name, jnp.zeros_like(saved["gain"])) for name in self.results}
        return by_operand(
            run(OverlapBackward(result_dtypes=gradient_dtypes(wanted, tuple(saved))), saved | given)
        )

    def labels(self, shapes):
        batch = tuple(range(len(shapes["q"]) - 2))
        rows = dict.fromkeys(("gain", *self.results), (*batch, "t"))
        return {"q": (*batch, "t", None), "k": (*batch, None, None), **rows}


def overlap(q, k, gain, *, implementation=None):
    results = apply(
        current_settings(implementation), Overlap(out_dtype=q.dtype), {"q": q, "k": k, "gain": gain}
    )
    return results["total"], results["peak"]


# The spec.


def oracle(sample, q, k, gain, dtotal, dpeak):
    scores = q @ k.swapaxes(-1, -2)
    positive, is_peak = np.maximum(scores, 0).sum(-1), np.arange(k.shape[-2]) == scores.argmax(-1)[..., None]
    dscores = (scores > 0) * (dtotal * gain)[..., None] + is_peak * dpeak[..., None]
    results = {"total": positive * gain, "peak": scores.max(-1)}
    return results | {"dq": dscores @ k, "dk": dscores.swapaxes(-1, -2) @ q, "dgain": dtotal * positive}


def sized(dtype, queries, size, keys, batch=8):
    return sample(*(Operand((batch, *shape), dtype) for shape in [(queries, size), (keys, size), (queries,)]))


SPEC = Spec(
    name="overlap",
    op=overlap,
    plain=plain,
    oracle=oracle,
    bound=lambda expected: product(expected.exact, expected.dtype, expected.dtype),
    checked=lambda dtype, shapes: [sized(dtype, 19, 16, 10), sized(dtype, 5, 7, 3)],
    subjects={"overlap": Subject(sized(BF16, 3, 16, 6), "b..,b..,b.->b.,b.", native_calls=None)},
    timed={"overlap": Benchmark(sample=sized, rank=3, torch=None)},
    products=lambda q, k, gain: [math.prod(q) * k[-2]],
)


# The pattern.


def run_match(dtype, autocast, operands):
    return autocast.apply(
        Overlap(out_dtype=autocast.dtype("overlap", *operands) if autocast.casts else dtype), operands
    )


def find(graph, end):
    if not (end.primitive.name == "mul" and (total := graph.maker(end.invars[0], "reduce_sum"))):
        return
    relu = graph.maker(total.invars[0], "max")
    rule = relu and graph.rule_around(relu)
    if not (rule and rule.function is jax.nn.relu and (dot := graph.maker(relu.invars[0], "dot_general"))):
        return
    q, k, gain = map(graph.unwidened, (*dot.invars, end.invars[1]))
    if dot.params["dimension_numbers"] != (((2,), (2,)), ((0,), (0,))) or total.params["axes"] != (2,):
        yield Miss(dot, "its axes are in another order")
    elif fits_our_ops(q, k, gain) and gain.aval.shape == q.aval.shape[:2]:
        peaks = [eqn for eqn in graph.users(dot.outvars[0], "reduce_max") if eqn.params["axes"] == (2,)][:1]
        yield Match(
            steps=[dot, *peaks, relu, total, end],
            operands={"q": q, "k": k, "gain": gain},
            results={
                name: eqn.outvars[0] for name, eqn in zip(("total", "peak"), [end, *peaks], strict=False)
            },
            run=functools.partial(run_match, end.outvars[0].aval.dtype),
        )


@pytest.fixture(autouse=True)
def a_line_in_each_list(monkeypatch):
    monkeypatch.setitem(SPECS, "overlap", SPEC)
    monkeypatch.setattr(patterns, "PATTERNS", [Pattern("overlap", find, (jax.nn.relu,)), *patterns.PATTERNS])


# The tests that every op shares.


@pytest.fixture
def subject():
    return subjects.Subject(SPEC, "overlap")


test_the_plain_twin_is_the_oracle = test_specs.test_the_plain_twin_is_the_oracle
test_the_default_lowers_for_accelerators = test_specs.test_the_default_lowers_for_accelerators
test_vmap = test_transformations.test_vmap
test_transformation = test_transformations.test_transformation
test_eager_calls_compile_once = test_transformations.test_eager_calls_compile_once
test_donation_and_disabled_jit = test_transformations.test_donation_and_disabled_jit
test_debug_nans = test_transformations.test_debug_nans
test_on_four_devices = test_sharding.test_sharding


@pytest.mark.long
def test_export(subject, tmp_path):
    test_transformations.assert_exports_with_a_symbolic_batch([subject], tmp_path)


def test_the_device_check_passes_it_and_skips_what_it_lacks(capsys):
    assert main(["check", "--ops", "overlap", "--implementations", "xla", "ffi"]) == 0
    printed = capsys.readouterr().out
    assert "pass 6/6" in printed and "skipped: it has no ffi kernel for cpu" in printed


def test_the_benchmark_enters_it():
    case = suites.case("overlap", "float32", (4, 8, 6))
    rules = contest.Rules(seconds=0, rounds=1, calls=1, implementations=("ffi",), torch_modes=())
    row = contest.hold(case, rules, limits.Limits({}, 1e9))
    assert (list(row.results), row.failed, list(row.skipped)) == (["jaxops", "jax"], {}, ["ffi"])
    assert case.flops == 6 * 8 * 4 * 8 * 6


# Dispatch.

INPUTS = Q, K, GAIN = normal(0, (2, 3, 5), F32), normal(1, (2, 10, 5), F32), normal(2, (2, 3), F32)


@pytest.mark.parametrize(
    ("platform", "named"), [("cpu", "ffi"), ("cuda", "ffi"), ("cuda", "pallas_gpu"), ("tpu", "pallas_tpu")]
)
def test_without_a_kernel_the_default_says_so_and_a_name_raises(platform, named):
    (row,) = jaxops.explain(overlap, platform=platform)(*INPUTS).kernels
    assert row.implementation == "xla" and row.why.endswith(f"kernel for {platform}")
    with pytest.raises(
        ValueError, match=f"can't run overlap_forward: it has no {named} kernel for {platform}"
    ):
        jax.jit(functools.partial(overlap, implementation=named)).trace(*INPUTS).lower(
            lowering_platforms=(platform,)
        )


def test_the_xla_kernel_runs_and_the_reference_does_not():
    text = jax.jit(overlap).lower(*INPUTS).as_text()
    assert f"tensor<2x3x{BLOCK}xf32>" in text and "tensor<2x3x10xf32>" not in text


def test_autocast_lists_it_by_its_name():
    def dtypes(**options):
        (row,) = jaxops.explain(jaxops.autocast(overlap, "c=bf16", **options))(*INPUTS).kernels
        return row.bfloat16, row.float32

    assert (dtypes(), dtypes(low=["overlap"])) == ((0, 1), (1, 0))


# Fusion.


def total_of(scores, gain):
    return jax.nn.relu(scores).sum(-1) * gain


def late_gain(gain_of):
    """The peak is used before the gain is made."""

    def fn(q, k, gain):
        scores = scores_of(q, k)
        used = jnp.sin(scores.max(-1))
        return total_of(scores, gain_of(gain, used)), used

    return fn


def crossed(q, k, gain):
    """Neither needs its own peak, but each needs the other's."""
    first, second = scores_of(q, k), scores_of(-q, k)
    first_peak, second_peak = first.max(-1), second.max(-1)
    return total_of(first, second_peak), total_of(second, first_peak)


def with_another_rule(q, k, gain):
    relu = jax.custom_jvp(jax.nn.relu)
    relu.defjvps(lambda dz, out, z: dz)
    return relu(scores_of(q, k)).sum(-1) * gain


CIRCULAR = "one of its operands needs one of its results"
# Each function, how many overlaps fuse in it, and why others nearly do.
PROGRAMS = {
    "both results": (plain, 1, []),
    "one result": (lambda q, k, gain: plain(q, k, gain)[0], 1, []),
    "across nested calls": (
        lambda q, k, gain: (
            jax.jit(total_of)(scores := jax.jit(jax.jit(scores_of))(q, k), gain),
            scores.max(-1),
        ),
        1,
        [],
    ),
    "in a scan": (lambda q, k, gain: lax.scan(lambda g, _: plain(q, k, jnp.tanh(g)), gain, length=3), 3, []),
    "a late operand": (late_gain(lambda gain, used: jnp.cos(gain)), 1, []),
    "an operand that needs a result": (late_gain(lambda gain, used: gain + used), 0, [CIRCULAR]),
    "two that need each other": (crossed, 1, [CIRCULAR]),
    "the scores are returned": (
        lambda q, k, gain: (total_of(scores := scores_of(q, k), gain), scores),
        0,
        ["the result of dot_general is also returned"],
    ),
    "a maximum along another axis": (
        lambda q, k, gain: (total_of(scores := scores_of(q, k), gain), scores.max(1)),
        0,
        ["the result of dot_general is also used by reduce_max"],
    ),
    "a sum along another axis": (
        lambda q, k, gain: jax.nn.relu(scores_of(q, k[:, :3])).sum(1) * gain,
        0,
        ["its axes are in another order"],
    ),
    "another rule": (with_another_rule, 0, []),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_fusion(program):
    fn, count, reasons = PROGRAMS[program]
    assert listed(fusing(fn), *INPUTS).count("overlap") == count
    misses = jaxops.explain(fusing(fn))(*INPUTS).near_misses
    assert [miss.why for miss in misses if miss.op == "overlap"] == reasons
    assert_same_in_float32(fn, *INPUTS)


@pytest.mark.parametrize(("through", "operand"), [(F32, "bf16"), (F16, "f16")], ids=["exact", "rounding"])
def test_fusion_looks_through_a_cast_only_if_it_keeps_every_value(through, operand):
    def fn(q, k, gain):
        return plain(q.astype(through).astype(F32), k, gain)

    inputs = Q.astype(BF16), K, GAIN
    (call,) = (
        eqn for eqn in jax.make_jaxpr(fusing(fn, policy="c=f32"))(*inputs).eqns if eqn.primitive.name == "jit"
    )
    assert call.invars[0].aval.str_short(short_dtypes=True) == f"{operand}[2,3,5]"
    assert_same_in_float32(fn, *inputs)


def test_a_late_operand_does_not_reorder_effects():
    seen = []

    def gain_of(gain, used):
        io_callback(lambda _: seen.append("the peak"), None, used, ordered=True)
        return io_callback(lambda x: seen.append("the gain") or x, jax.typeof(gain), gain, ordered=True)

    fn = fusing(late_gain(gain_of))
    jax.block_until_ready(jax.jit(fn)(*INPUTS))
    assert seen == ["the peak", "the gain"] and listed(fn, *INPUTS) == []
