"""The tiling of other cards than the interpreter's own, against float64."""

import functools

import jax
import pytest

import jaxops
from jaxops.base import compat
from jaxops.ops.arithmetic import oracle as arithmetic_oracle
from jaxops.ops.gated import oracle as gated_oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import assert_normwise, assert_rounded_once, assert_summed_once, layer_inputs, normal

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.skipif(bool(compat.why_no_mosaic_gpu()), reason="the GPU kernels need JAX 0.11.2"),
]


def interpreted_on(fn, *arguments, **card):
    """The last of the function's kernels, interpreted in this process, where the card can be chosen."""
    from jaxops.backends.pallas_gpu import DEVICE, launch
    from jaxops.backends.pallas_gpu.card import Card
    from jaxops.backends.table import _table
    from jaxops.tuning.trial import kernel_calls

    *_, eqn = kernel_calls(jax.make_jaxpr(fn)(*arguments).jaxpr)
    stage = eqn.params["call"].stage
    kernel = _table(stage.family, "pallas")[type(stage)][0].on(DEVICE)
    return launch.interpreting(Card(**card))(jax.jit(functools.partial(kernel.run, stage)))


def test_one_slot_where_two_do_not_fit():
    x, y, dout = normal(0, (150, 136), F32), 2 + abs(normal(1, (1, 136), F32)), normal(2, (150, 136), F32)
    run = interpreted_on(
        lambda x, y: jax.vjp(jaxops.divide, x, y)[1](dout), x, y, multiprocessors=1, shared_bytes=99 * 2**10
    )
    found = run({"dout": dout, "x": x, "y": y})
    _, exact, terms = arithmetic_oracle.arithmetic("divide", x, y, dout)
    assert_rounded_once(found["dx"], exact)
    assert_summed_once(found["dy"], terms)


@pytest.mark.parametrize(("m", "transpose_x"), [(136, False), (131, False), (192, True)])
def test_half_tiles_where_whole_ones_would_not_fill_the_card(m, transpose_x):
    x, w, bias, _ = layer_inputs((m,), 256, 128, BF16, transpose_x=transpose_x)
    run = interpreted_on(
        functools.partial(jaxops.linear, activation="gelu", transpose_x=transpose_x), x, w, bias
    )
    exact = (f64(x).T if transpose_x else f64(x)) @ f64(w) + f64(bias)
    assert_normwise(
        run({"x": x, "w": w, "bias": bias})["out"], gated_oracle.gated(exact, 1.0, 1.0, "gelu")[0]
    )
