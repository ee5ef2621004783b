"""The ops on quantised weights, against the same ops on the arrays that those stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.constants import BF16, F16, F32
from tests.frozen.support import assert_close_trees, formats, packed
from tests.support import NORMWISE, custom_calls, normal

LABELS, SIZES = np.arange(40) % 67, np.array([13, 0, 22])
# Each takes x of [40, 131], with its weights' shapes.
OPS = {
    "linear": (functools.partial(jaxops.linear, activation="gelu"), [(131, 67)]),
    "transposed": (functools.partial(jaxops.linear, transpose_w=True), [(67, 131)]),
    "gated_mlp": (jaxops.gated_mlp, [(131, 96), (131, 96), (96, 33)]),
    "ragged_dot": (lambda x, w, **options: jaxops.ragged_dot(x, w, SIZES, **options), [(3, 131, 40)]),
    "loss": (lambda x, w, **options: jaxops.linear_cross_entropy(x, w, LABELS, **options), [(131, 600)]),
    "tied loss": (
        lambda x, w, **options: jaxops.linear_cross_entropy(x, w, LABELS, transpose_w=True, **options),
        [(601, 131)],
    ),
}


def step(op, **options):
    def loss(x, *weights):
        out = op(x, *weights, **options)
        return jnp.sin(out.astype(F32)).sum(), out

    return jax.jit(jax.grad(loss, has_aux=True))


@formats
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    ("stored", "compute"), [(F32, BF16), (BF16, BF16), (F32, F32), (BF16, F32), (F32, F16)]
)
def test_an_op_gives_what_the_unpacked_weights_give(implementation, format, name, stored, compute):
    if implementation.startswith("pallas") and name not in ("linear", "gated_mlp"):
        pytest.skip("it has no Pallas kernel")
    op, shapes = OPS[name]
    inputs = (
        normal(9, (40, 131), F32),
        *(packed(format, seed, shape, stored) for seed, shape in enumerate(shapes)),
    )
    run = step(op, policy=f"c={compute}", implementation=implementation)
    assert_close_trees(run(*inputs), run(*jaxops.dequantize_weights(inputs)), NORMWISE[F32])


@formats
@pytest.mark.parametrize("name", OPS)
def test_the_cpu_unpacks_inside_its_kernels(format, name):
    op, shapes = OPS[name]
    inputs = normal(9, (40, 131), BF16), *(packed(format, seed, shape) for seed, shape in enumerate(shapes))
    run = step(op, policy="c=bf16")
    calls, text = custom_calls(run, *inputs), run.lower(*inputs).compile().as_text()
    assert calls and "unpack" not in calls
    assert not any(
        f"{dtype}[{','.join(map(str, shape))}]" in text for shape in shapes for dtype in ("f32", "bf16")
    )
    assert f"an operand in {format} is unpacked inside the kernel" in str(jaxops.explain(run)(*inputs))


@formats
def test_8_bit_matmuls_vmap_and_second_derivatives(format):
    def results(x, w, stack):
        def loss(x):
            return jaxops.linear(x, w, activation="silu").sum()

        in_int8 = step(jaxops.linear, quantize="int8")(x[0], w)
        return (
            in_int8,
            jax.vmap(jax.grad(loss))(x),
            jax.vmap(jaxops.linear)(x, stack),
            jax.grad(lambda x: jax.grad(loss)(x).std())(x),
        )

    inputs = normal(0, (3, 8, 64), F32), packed(format, 1, (64, 80)), packed(format, 2, (3, 64, 80))
    assert_close_trees(jax.jit(results)(*inputs), jax.jit(results)(*jaxops.dequantize_weights(inputs)), 1e-4)


@formats
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("width", [256, 192, 100])
def test_sharded_weights(format, kind, width):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    shapes = {
        (16, 128): P("a"),
        (128, width): P("a", "b"),
        (width, 128): P("b", "a"),
        (128, 64): P(None, "b"),
    }
    arrays = [normal(seed, shape, F32, 0.2) for seed, shape in enumerate(shapes)]

    def model(x, up, down, head):
        return jaxops.linear_cross_entropy(jaxops.gated_mlp(x, up, up, down), head, LABELS[:16])

    def inputs(arrays):
        return arrays[0], *jaxops.quantize_weights(arrays[1:], format, where=True)

    wanted = step(model)(*jaxops.dequantize_weights(inputs(arrays)))
    with jax.set_mesh(mesh):
        placed = [
            jax.device_put(x, NamedSharding(mesh, spec))
            for x, spec in zip(arrays, shapes.values(), strict=True)
        ]
        assert_close_trees(step(model)(*inputs(placed)), wanted, NORMWISE[F32])
