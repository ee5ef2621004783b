"""Every op under every transformation."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.constants import BF16, F32
from tests.ops.subjects import SUBJECTS, assert_matches, differentiated, in_float64
from tests.support import kernels_in, run_python


def stacked(subject, axes, dtype=None):
    """Inputs with batch axes of 2 and 3, outermost first, where `axes` puts them."""
    inputs = []
    for index, positions in enumerate(zip(*axes, strict=True)):
        batch = [size for size, axis in zip((2, 3), positions, strict=False) if axis is not None]
        array = subject.inputs(batch=batch, dtype=dtype)[index]
        inputs.append(array if positions[0] in (0, None) else jnp.moveaxis(array, 0, positions[0]))
    return inputs


def only(index, count, axis=0):
    return tuple(axis if i == index % count else None for i in range(count))


# For each vmap, outermost first: its in_axes, given the number of arguments. And whether it must be one call.
VMAPS = {
    "first argument": (lambda n: [only(0, n)], True),
    "first argument, last axis": (lambda n: [only(0, n, -1)], True),
    "first argument, nested": (lambda n: [only(0, n)] * 2, True),
    "last argument": (lambda n: [only(-1, n, 1)], False),
    "every argument": (lambda n: [(0,) * n], False),
    "examples, then an ensemble": (lambda n: [only(0, n), only(1, n)], False),
    "an ensemble, then examples": (lambda n: [only(1, n), only(0, n)], False),
}


@pytest.mark.long
@pytest.mark.parametrize("layout", VMAPS)
@pytest.mark.parametrize("per_example", [False, True], ids=["summed", "per example"])
def test_vmap(subject, layout, per_example):
    axes, folds = VMAPS[layout][0](len(subject.axes)), VMAPS[layout][1] and not per_example

    def transform(fn):
        fn = differentiated(fn) if per_example else fn
        for in_axes in reversed(axes):
            fn = jax.vmap(fn, in_axes)
        return fn if per_example else differentiated(fn)

    inputs = stacked(subject, axes)
    with jaxops.config(implementation=subject.implementation):
        compiled = jax.jit(transform(subject.ours)).lower(*inputs).compile()
    assert_matches(compiled(*inputs), in_float64(transform(subject.plain), inputs))
    assert sorted(kernels_in(compiled.as_text())) == sorted(subject.kernels)
    if folds and subject.kernels:
        assert " while(" not in compiled.as_text()


def scanned(fn):
    def run(first, *rest):
        return lax.scan(lambda _, x: (None, fn(x, *rest)), None, jnp.stack([first, -first]))[1]

    return run


def gradient_norm(fn):
    return lambda *inputs: sum(
        jnp.square(result).sum() for result in jax.tree.leaves(differentiated(fn)(*inputs))
    )


def hessian_along_scalings(fn):
    def run(*inputs):
        def loss(gains):
            out = fn(*(gain * array for gain, array in zip(gains, inputs, strict=True)))
            return sum(jnp.square(result).sum() for result in jax.tree.leaves(out))

        return jax.hessian(loss)(jnp.ones(len(inputs), inputs[0].dtype))

    return run


def forward(fn):
    return lambda *inputs: jax.jvp(fn, inputs, tuple(jnp.flip(array, -1) for array in inputs))


def jacobian_along_scalings(differentiate):
    def transform(fn):
        return lambda first, *rest: differentiate(
            lambda gains: jax.tree.map(lambda out: out.ravel()[:4], fn(gains * first, *rest))
        )(jnp.ones_like(first[:1, :1]))

    return transform


forward_mode = functools.partial(jaxops.config, forward_mode=True)
# The transformation, the context that it needs, and float32 where JAX's own steps would round in between.
TRANSFORMATIONS = {
    "scan": (lambda fn: differentiated(scanned(fn)), None, F32),
    "checkpoint": (lambda fn: differentiated(jax.checkpoint(fn)), None, None),
    "checkpoint with our policy": (
        lambda fn: differentiated(jax.checkpoint(fn, policy=jaxops.checkpoint_policies.linear_saveable)),
        None,
        None,
    ),
    "cond": (
        lambda fn: differentiated(
            lambda *inputs: lax.cond(
                inputs[0].sum() < 1e9, fn, lambda *inputs: jax.tree.map(jnp.negative, fn(*inputs)), *inputs
            )
        ),
        None,
        None,
    ),
    "gradient of a gradient through scan": (lambda fn: differentiated(gradient_norm(scanned(fn))), None, F32),
    "hessian": (hessian_along_scalings, None, F32),
    "jacrev": (jacobian_along_scalings(jax.jacrev), None, F32),
    "jacfwd": (jacobian_along_scalings(jax.jacfwd), forward_mode, F32),
    "jvp": (forward, forward_mode, None),
    "grad in forward mode": (differentiated, forward_mode, None),
    "x64": (differentiated, jax.enable_x64, None),
    "strict dtypes": (differentiated, functools.partial(jax.numpy_dtype_promotion, "strict"), None),
    "strict ranks": (differentiated, functools.partial(jax.numpy_rank_promotion, "raise"), None),
}


@pytest.mark.long
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformation(subject, transformation):
    transform, context, dtype = TRANSFORMATIONS[transformation]
    inputs = subject.inputs(dtype=dtype)
    expected = in_float64(transform(subject.plain), inputs)
    for implementation in (subject.implementation, "xla"):
        with (
            jaxops.config(implementation=implementation),
            context() if context is not None else contextlib.nullcontext(),
        ):
            results = jax.jit(transform(subject.ours))(*inputs)
        assert_matches(results, expected, BF16 if subject.has_float32 else dtype or BF16)


def test_eager_calls_compile_once(subject, caplog):
    step, first, second = differentiated(subject.ours), subject.inputs(), subject.inputs(seed=1)
    step(*first), subject.ours(*first)
    with jax.log_compiles():
        results = step(*second)
        subject.ours(*second)
    assert "Compiling" not in caplog.text
    assert_matches(results, in_float64(differentiated(subject.plain), second))


@pytest.mark.long
def test_donation_and_disabled_jit(subject):
    step, inputs = differentiated(subject.ours), subject.inputs()
    expected = in_float64(differentiated(subject.plain), inputs)
    with jaxops.config(implementation=subject.implementation):
        with jax.disable_jit():
            assert_matches(step(*inputs), expected)
        assert_matches(jax.jit(step, donate_argnums=0, keep_unused=True)(*inputs), expected)
    assert inputs[0].is_deleted()


def test_debug_nans(subject):
    first, *rest = subject.inputs()
    bad = first * np.nan
    with jax.debug_nans(), jaxops.config(implementation=subject.implementation):
        differentiated(subject.ours)(first, *rest)
        with pytest.raises(FloatingPointError, match="nan"):
            jax.jit(subject.ours)(bad, *rest)


RUN_EXPORTED = """
import pathlib, pickle, sys, jax
for path in pathlib.Path(sys.argv[1]).glob("*.in"):
    artifact, calls = pickle.loads(path.read_bytes())
    results = [jax.device_get(jax.export.deserialize(artifact).call(*inputs)) for inputs in calls]
    path.with_suffix(".out").write_bytes(pickle.dumps(results))
assert "jaxops" not in sys.modules
"""


def assert_exports_with_a_symbolic_batch(subjects, folder):
    def step(fn):
        def run(*inputs):
            out, pullback = jax.vjp(fn, *inputs)
            return out, *pullback(jax.tree.map(jnp.ones_like, out))

        return run

    (batch,), expected = jax.export.symbolic_shape("batch"), {}
    for subject in subjects:
        inputs = [
            (x, "b" in axes) for x, axes in zip(jax.device_get(subject.inputs()), subject.axes, strict=True)
        ]
        types = [
            jax.ShapeDtypeStruct((batch, *x.shape[1:]) if cut else x.shape, x.dtype) for x, cut in inputs
        ]
        with jaxops.config(implementation="xla"):
            artifact = jax.export.export(jax.jit(step(subject.ours)))(*types).serialize()
        calls = [[x[:size] if cut else x for x, cut in inputs] for size in (1, 5)]
        (folder / f"{subject.name}.in").write_bytes(pickle.dumps((artifact, calls)))
        expected[subject.name] = [in_float64(step(subject.plain), inputs) for inputs in calls]
    result = run_python("-c", RUN_EXPORTED, str(folder))
    assert result.returncode == 0, result.stderr
    for name in expected:
        assert_matches(pickle.loads((folder / f"{name}.out").read_bytes()), expected[name])


@pytest.mark.long
def test_export_with_a_symbolic_batch_runs_without_jaxops(tmp_path):
    assert_exports_with_a_symbolic_batch(SUBJECTS.values(), tmp_path)
