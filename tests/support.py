"""Inputs and assertions that the tests share."""

import functools
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.ops.specs.float64 import f64, rounded, sum_to, ulp
from jaxops.testing import assert_within_ulps
from tests.constants import BF16, F16, F32

ROOT = Path(__file__).parents[1]
NORMWISE = {F32: 2e-5, F16: 7e-4, BF16: 5e-3}


def normal(seed, shape, dtype, scale=1.0):
    return jnp.asarray(np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype))


def layer_inputs(rows, k, n, dtypes, transpose_x=False, transpose_w=False):
    """x, w, bias and dout, in one dtype or four."""
    x, w, bias, dout = dtypes if isinstance(dtypes, tuple) else [dtypes] * 4
    return (
        normal(0, (k, *rows) if transpose_x else (*rows, k), x),
        normal(1, (n, k) if transpose_w else (k, n), w, max(k, 1) ** -0.5),
        normal(2, (n,), bias, 0.5),
        normal(3, (*rows, n), dout),
    )


def with_gradients(fn, *arguments):
    """The output and every gradient. The last argument is the cotangent."""
    out, pullback = jax.vjp(fn, *arguments[:-1])
    return out, *pullback(arguments[-1])


@functools.cache
def jitted_with_gradients(op, **options):
    """Cached, so that the instruction sets share one compilation."""
    return jax.jit(functools.partial(with_gradients, functools.partial(op, **options)))


def assert_normwise(got, exact, *dtypes):
    """Within the bound of the coarsest dtype that the result passed through."""
    assert got.shape == exact.shape
    bound = max(NORMWISE[np.dtype(dtype)] for dtype in (got.dtype, *dtypes))
    error, size = np.linalg.norm(f64(got) - exact), np.linalg.norm(exact)
    assert error <= bound * size, f"the error is {error / (size or 1):.2g}, and the bound {bound}"


def assert_rounded_once(got, exact, slack=0.0):
    """The elementwise promise. `slack` is the absolute error allowed on top of it."""
    assert got.shape == exact.shape
    dtype, got, wanted = got.dtype, f64(got), rounded(exact, got.dtype)
    equal = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    equal |= np.maximum(np.abs(got), np.abs(wanted)) < 2.0**-100
    with np.errstate(invalid="ignore"):
        bound = 3e-5 * np.abs(wanted) if dtype == F32 else ulp(wanted, dtype)
        wrong = ~equal & ~(np.isfinite(wanted) & (np.abs(got - wanted) <= bound + slack))
    assert not wrong.any(), f"at {np.argwhere(wrong)[:3]}: got {got[wrong][:3]}, wanted {wanted[wrong][:3]}"
    if dtype != F32:
        assert (~equal).sum() <= max(equal.size // 100, 1)


def assert_summed_once(got, terms):
    """Half a unit in the last place, plus what adding the terms in float32 may lose."""
    exact, sizes = sum_to(terms, got.shape), sum_to(np.abs(terms), got.shape)
    assert (np.abs(f64(got) - exact) <= ulp(exact, got.dtype) / 2 + 1e-6 * sizes).all()


def assert_same_tree(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
    assert_within_ulps(a, b, 0)


def assert_tracks_float32(got, wanted):
    """For whole models, where bfloat16's 0.4% rounding happens many times over."""
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    for got_part, wanted_part in zip(got, wanted, strict=True):
        ours, theirs = (
            np.concatenate([f64(leaf).ravel() for leaf in jax.tree.leaves(part)])
            for part in (got_part, wanted_part)
        )
        assert np.linalg.norm(ours - theirs) <= 0.03 * np.linalg.norm(theirs)


def product_dtypes(fn, *arguments, platform=None):
    """The operand dtypes of every product and convolution in the lowered program, by StableHLO's names."""
    text = jax.jit(fn).trace(*arguments).lower(lowering_platforms=platform and (platform,)).as_text()
    operands = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", text)
    return [dtype for pair in operands for dtype in re.findall(r"(bf16|f16|f32|f64|i32)>", pair)]


def flushed(x):
    """float32 and bfloat16 subnormals count as zero, but not on a GPU."""
    return f64(x) if jax.default_backend() == "gpu" else np.where(np.abs(f64(x)) < 2.0**-126, 0, f64(x))


def all_values(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def compiled_text(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().as_text()


def kernels_in(text):
    return re.findall(r'custom_call_target="jaxops_(\w+)"', text)


def custom_calls(fn, *arguments):
    return kernels_in(compiled_text(fn, *arguments))


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


def example(name):
    """A module of examples/, where scripts import their neighbours by bare names."""
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        return importlib.import_module(name)


def rounding(fn):
    """Jitted, with every rounding that the program has. XLA otherwise skips some, which hides faults."""
    return jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})


def saved_for_backward(fn, *arguments):
    """The types of the arrays that the forward leaves for the backward."""
    return jax.tree.leaves(jax.eval_shape(lambda *inputs: jax.vjp(fn, *inputs)[1], *arguments))
