"""What attention saves, skips and communicates."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.constants import BF16, F32
from tests.ops.attention.support import Case, booleans, dropping, packed
from tests.support import saved_for_backward, with_gradients


def step(**options):
    return jax.jit(
        functools.partial(with_gradients, functools.partial(jaxops.dot_product_attention, **options))
    )


def types(length):
    return [jax.ShapeDtypeStruct((1, length, 4, 64), BF16)] * 4


@pytest.mark.parametrize("implementation", ["xla", "ffi"])
def test_memory_is_in_proportion_to_the_length(implementation):
    programs = [step(is_causal=True, implementation=implementation).lower(*types(n)) for n in (2048, 20480)]
    short, long = (program.compile().memory_analysis().temp_size_in_bytes for program in programs)
    assert long <= 10.1 * short and long < 20480**2
    assert len({program.as_text().count("\n") for program in programs}) == 1


def test_it_saves_its_inputs_its_output_with_a_remainder_and_four_numbers_for_each_row():
    case = Case(30, 50, {"is_causal": True, "policy": "c=bf16", **dropping(0.1)})
    saved = saved_for_backward(case.function(), *case.inputs[:3])
    factors, rows = [x.size * 2 for x in case.inputs], 2 * 2 * 30
    assert (
        sum(x.size * x.dtype.itemsize for x in saved if x.size > 4) == sum(factors) + factors[-1] + 16 * rows
    )


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"local_window_size": 10},
        {"key_value_seq_lengths": np.array([100])},
        {"mask": np.arange(2048) < 100},
        {"bias": np.where(np.arange(2048) < 100, 0, -1e9).astype(F32)},
        {"segment_ids": np.arange(2048)[None] // 512},
    ],
    ids=lambda options: next(iter(options)),
)
def test_masked_blocks_are_skipped(implementation, options):
    """A product with them would spread their NaN."""
    query, key, value, dout = Case(2048, 2048, batch=1, heads=(1, 1)).inputs
    key, value = (x.at[:, -1].set(np.nan) for x in (key, value))
    out, dquery, *_ = step(implementation=implementation, **options)(query, key, value, dout)
    assert np.isfinite(out[:, :1024]).all() and np.isfinite(dquery[:, :1024]).all()


def on_a_mesh(case, specs, axis_type=AxisType.Explicit):
    """Checks the results, and gives the collectives and what `explain` says."""
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        inputs = list(map(jax.device_put, case.inputs, specs))
        compiled = jax.jit(case.step()).lower(*inputs).compile()
        case.assert_right(compiled(*inputs))
        whys = [row.why for row in jaxops.explain(case.step())(*inputs).kernels]
    return set(re.findall(r" (all-\w+|collective-\w+|reduce-scatter)(?:-start)?\(", compiled.as_text())), whys


HEADS, SEQUENCE = P("data", None, "model"), P("data", "model")
SHARDED = Case(600, 600, {"is_causal": True, **dropping(0.2)}, heads=(4, 2))


@pytest.mark.long
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("options", [{}, {"mask": booleans((2, 1, 600, 1), 0.9)}], ids=["", "masked"])
def test_batch_and_heads_shard_with_no_communication(axis_type, options):
    case = dataclasses.replace(SHARDED, options=SHARDED.options | options)
    assert on_a_mesh(case, [HEADS] * 4, axis_type)[0] == set()


@pytest.mark.long
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_sharded_sequence(axis_type):
    options = SHARDED.options | {"segment_ids": packed(2, 600, 3), "query_seq_lengths": np.array([450, 100])}
    case = dataclasses.replace(SHARDED, options=options, bias=(1, 4, 600, 600))
    _, whys = on_a_mesh(case, [SEQUENCE] * 3 + [P(), SEQUENCE], axis_type)
    assert axis_type == AxisType.Auto or "gathers all its keys and values, 76,800 bytes" in whys[0]


@pytest.mark.parametrize("key_heads", [1, 3])
def test_fewer_key_heads_than_shards_can_share(key_heads):
    case = Case(20, 30, heads=(6, key_heads), dtype=BF16)
    assert on_a_mesh(case, [HEADS, P("data"), P("data"), HEADS])[0] == {"all-reduce"} or key_heads == 3
