"""Every op under every transformation, and on every layout of four devices."""

import collections
import contextlib
import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.oracles import BF16, F32, f64
from tests.subjects import SUBJECTS, assert_matches, differentiated, in_float64
from tests.support import compiled_text, kernels_in, run_python

pytestmark = pytest.mark.usefixtures("quick_compilation")
each_op = pytest.mark.parametrize("name", SUBJECTS)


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
@each_op
@pytest.mark.parametrize("layout", VMAPS)
@pytest.mark.parametrize("per_example", [False, True], ids=["summed", "per example"])
def test_vmap(name, layout, per_example):
    subject = SUBJECTS[name]
    axes, folds = VMAPS[layout][0](len(subject.roles)), VMAPS[layout][1] and not per_example

    def transform(fn):
        fn = differentiated(fn) if per_example else fn
        for in_axes in reversed(axes):
            fn = jax.vmap(fn, in_axes)
        return fn if per_example else differentiated(fn)

    inputs = stacked(subject, axes)
    with jaxops.config(implementation="ffi"):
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
    return lambda *inputs: sum(jnp.square(result).sum() for result in differentiated(fn)(*inputs))


def hessian_along_scalings(fn):
    def run(*inputs):
        def loss(gains):
            return jnp.square(fn(*(gain * array for gain, array in zip(gains, inputs, strict=True)))).sum()

        return jax.hessian(loss)(jnp.ones(len(inputs), inputs[0].dtype))

    return run


def forward(fn):
    return lambda *inputs: jax.jvp(fn, inputs, tuple(jnp.flip(array, -1) for array in inputs))


def jacobian_along_scalings(differentiate):
    def transform(fn):
        return lambda first, *rest: differentiate(lambda gains: fn(gains * first, *rest)[0, 0, :4])(
            jnp.ones_like(first[:1, :1])
        )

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
            lambda *inputs: lax.cond(inputs[0].sum() < 1e9, fn, lambda *inputs: -fn(*inputs), *inputs)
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


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] if name == "gated_mlp" else []) for name in SUBJECTS]
)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformation(name, transformation):
    subject, (transform, context, dtype) = SUBJECTS[name], TRANSFORMATIONS[transformation]
    inputs = subject.inputs(dtype=dtype)
    expected = in_float64(transform(subject.plain), inputs)
    for implementation in ("ffi", "xla"):
        with (
            jaxops.config(implementation=implementation),
            context() if context is not None else contextlib.nullcontext(),
        ):
            results = jax.jit(transform(subject.ours))(*inputs)
        assert_matches(results, expected, BF16 if subject.float32 else dtype or BF16)


@each_op
def test_eager_calls_compile_once(name, caplog):
    subject = SUBJECTS[name]
    step, first, second = differentiated(subject.ours), subject.inputs(), subject.inputs(seed=1)
    step(*first), subject.ours(*first)
    with jax.log_compiles():
        results = step(*second)
        subject.ours(*second)
    assert "Compiling" not in caplog.text
    assert_matches(results, in_float64(differentiated(subject.plain), second))


@each_op
def test_donation_and_disabled_jit(name):
    subject = SUBJECTS[name]
    step, inputs = differentiated(subject.ours), subject.inputs()
    expected = in_float64(differentiated(subject.plain), inputs)
    with jaxops.config(implementation="ffi"):
        with jax.disable_jit():
            assert_matches(step(*inputs), expected)
        assert_matches(jax.jit(step, donate_argnums=0, keep_unused=True)(*inputs), expected)
    assert inputs[0].is_deleted()


@each_op
def test_debug_nans(name):
    subject = SUBJECTS[name]
    first, *rest = subject.inputs()
    bad = first * np.nan
    with jax.debug_nans(), jaxops.config(implementation="ffi"):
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


def test_export_with_a_symbolic_batch_runs_without_jaxops(tmp_path):
    def step(fn):
        def run(*inputs):
            out, pullback = jax.vjp(fn, *inputs)
            return out, *pullback(jnp.ones_like(out))

        return run

    (batch,), expected = jax.export.symbolic_shape("batch"), {}
    for name, subject in SUBJECTS.items():
        inputs = jax.device_get(subject.inputs())
        types = [
            jax.ShapeDtypeStruct((batch, *x.shape[1:]) if x.ndim == 3 else x.shape, x.dtype) for x in inputs
        ]
        with jaxops.config(implementation="xla"):
            artifact = jax.export.export(jax.jit(step(subject.ours)))(*types).serialize()
        calls = [[x[:size] if x.ndim == 3 else x for x in inputs] for size in (1, 5)]
        (tmp_path / f"{name}.in").write_bytes(pickle.dumps((artifact, calls)))
        expected[name] = [in_float64(step(subject.plain), inputs) for inputs in calls]
    result = run_python("-c", RUN_EXPORTED, str(tmp_path))
    assert result.returncode == 0, result.stderr
    for name in SUBJECTS:
        assert_matches(pickle.loads((tmp_path / f"{name}.out").read_bytes()), expected[name])


DATA, BOTH = P("data"), P("data", None, "model")
LAYOUTS = {
    "data": {"x": DATA, "w": P(), "bias": P(), "dout": DATA, "array": DATA, "row": P()},
    "column": {
        "x": DATA,
        "w": P(None, "model"),
        "bias": P("model"),
        "dout": BOTH,
        "array": BOTH,
        "row": P("model"),
    },
    "row": {
        "x": BOTH,
        "w": P("model"),
        "bias": P(),
        "dout": DATA,
        "array": P(None, None, ("data", "model")),
        "row": P(("data", "model")),
    },
    "fsdp": {"x": DATA, "w": DATA, "bias": DATA, "dout": DATA, "array": DATA, "row": DATA},
}
# The hidden axis of a gated MLP is sharded as its users would: by column going in, and by row coming out.
for name, w_in, w_out in [
    ("data", P(), P()),
    ("column", P(None, "model"), P("model")),
    ("row", P(None, "model"), P("model")),
    ("fsdp", DATA, DATA),
]:
    LAYOUTS[name] |= {"tokens": DATA, "w_in": w_in, "w_out": w_out}


def under_shard_map(fn, subject, layout, check_vma, plain):
    specs = [LAYOUTS[layout][role] for role in subject.roles]
    out_role = {"x": "dout", "dout": "x", "array": "array", "tokens": "tokens"}[subject.roles[0]]

    def local(*shards):
        if layout == "fsdp":
            # The gather is the user's own op, and its gradient is summed in the dtype that it gathers.
            shards = [x if x.ndim == 3 else gathered(x) for x in shards]
        if (layout, out_role) in (("row", "dout"), ("row", "tokens"), ("column", "tokens")):
            return fn(*shards, axis_name="model")
        out = fn(*shards)
        # Without check_vma, linear_grad can't know that dx needs a sum.
        return (
            lax.psum(out, "model")
            if layout == "column" and out_role == "x" and (plain or not check_vma)
            else out
        )

    def gathered(x):
        return lax.all_gather(x.astype(jnp.promote_types(x.dtype, F32)), "data", tiled=True)

    return jax.shard_map(
        local, in_specs=tuple(specs), out_specs=LAYOUTS[layout][out_role], check_vma=check_vma
    )


def with_whole_vectors(fn, *inputs):
    """Plain JAX refuses to add a vector that is sharded over the batch's mesh axis."""
    return fn(*(jax.sharding.reshard(x, P()) if x.ndim == 1 else x for x in inputs))


def collectives(text):
    return collections.Counter(re.findall(r" (all-gather|all-to-all)(?:-start)?\(", text))


@pytest.mark.long
@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ["explicit", "auto", "shard_map", "shard_map without check_vma"])
def test_sharding(name, layout, engine):
    subject, specs = SUBJECTS[name], LAYOUTS[layout]
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Explicit if engine == "explicit" else AxisType.Auto,) * 2
    )
    ours, plain, inputs = subject.ours, subject.plain, subject.inputs()
    if engine.startswith("shard_map"):
        ours, plain = (
            under_shard_map(fn, subject, layout, engine == "shard_map", fn is plain) for fn in (ours, plain)
        )
    else:
        expected = in_float64(differentiated(plain), inputs)
        if engine == "explicit" and "w" in subject.roles:
            plain = functools.partial(plain, out_sharding=specs["dout" if subject.roles[0] == "x" else "x"])
        if engine == "explicit" and "tokens" in subject.roles:
            plain = functools.partial(plain, out_sharding=DATA)
        if engine == "explicit" and layout == "fsdp":
            plain = functools.partial(with_whole_vectors, plain)

    inputs = [
        jax.device_put(x, NamedSharding(mesh, specs[role]))
        for x, role in zip(inputs, subject.roles, strict=True)
    ]
    with jax.set_mesh(mesh):
        if engine.startswith("shard_map"):
            expected = in_float64(differentiated(plain), inputs)
        with jaxops.config(implementation=None if engine == "auto" else "ffi"):
            lowered = jax.jit(differentiated(ours)).lower(*inputs)
        compiled = lowered.compile()
        plain_text = compiled_text(differentiated(plain), *inputs)
        results = compiled(*inputs)

    assert_matches(results, expected)
    assert sorted(kernels_in(compiled.as_text())) == ([] if engine == "auto" else sorted(subject.kernels))
    assert collectives(compiled.as_text()) <= collectives(plain_text)
    if engine != "shard_map without check_vma":
        # Read before compiling: XLA's CPU back end widens a 16-bit sum, but its terms stay rounded.
        sums = re.findall(
            r"stablehlo\.(?:all_reduce|reduce_scatter).*?\^bb0\(%\w+: tensor<(\w+)>", lowered.as_text(), re.S
        )
        assert set(sums) <= {"f32"}


@pytest.mark.parametrize("name", ["linear", "add", "multiply", "gated"])
@pytest.mark.parametrize("engine", ["explicit", "auto", "shard_map"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_gradients_are_summed_across_devices_before_rounding(name, engine, dtype):
    op = {
        "linear": functools.partial(jaxops.linear, policy="c=bf16"),
        "gated": functools.partial(jaxops.gated, activation="relu"),
    }.get(name) or getattr(jaxops, name)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit if engine == "explicit" else AxisType.Auto,))
    fn = jax.shard_map(op, in_specs=(DATA, P()), out_specs=DATA) if engine == "shard_map" else op
    # Rounding each device's part, 257 and 1, would give 256.
    weights = np.array([[256], [1], [1], [0]], F32)
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((4, 1), BF16), DATA)
        gradient = jax.jit(jax.grad(lambda w, x: (fn(x, w) * weights).sum()))(jnp.ones((1, 1), dtype), x)
    assert (gradient.dtype, f64(gradient).item()) == (dtype, 258)
