"""`conv_general_dilated`, against float64 and against JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops.ops.conv import oracle
from jaxops.ops.specs.float64 import f64
from tests.backends.pallas import targets
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, compiled_text, custom_calls, normal, with_gradients

only_kernels = pytest.mark.parametrize("implementation", ["xla", "ffi"])
LAST = "NHWC", "HWIO", "NHWC"


def drawn(seed):
    """The shapes of x and w with the channels last, and the other arguments."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    groups, inputs, outputs = [(1, 3, 70), (1, 17, 16), (3, 5, 6), (37, 1, 1), (4, 1, 2)][seed % 5]

    if seed >= 15:  # These are matmuls.
        return (
            (3, *[5] * rank, 40),
            (*[1] * rank, 40, 33),
            {"window_strides": (1,) * rank, "padding": ((0, 0),) * rank},
        )

    def each(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    options = {
        "window_strides": each(1, 3),
        "padding": tuple(zip(each(-1, 3), each(0, 4), strict=True)),
        "lhs_dilation": each(1, 1 + seed % 2),
        "rhs_dilation": each(1, 2),
        "feature_group_count": groups,
    }
    x = int(rng.integers(1, 5)), *each(6, 30 // rank), groups * inputs
    return x, (*each(1, 3), inputs, groups * outputs), options


@only_kernels
@pytest.mark.parametrize("seed", range(19))
def test_random_geometries_in_random_layouts(implementation, seed):
    (x_shape, w_shape, options), dtype = drawn(seed), (BF16, F32, F16)[seed // 3 % 3]
    activation, rng, spatial = (None, "relu", "silu")[seed // 2 % 3], np.random.default_rng(seed), "DHW"
    last = ["N" + spatial[: len(x_shape) - 2] + "C", spatial[: len(x_shape) - 2] + "IO"]
    x_order, w_order, out_order = (rng.permutation(len(x_shape)) for _ in range(3))
    rank = len(x_shape)
    image, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    pairs = (image, x_order), (kernel, w_order), (image, out_order)
    numbers = lax.ConvDimensionNumbers(
        *(tuple(order.tolist().index(axis) for axis in spec) for spec, order in pairs)
    )

    def layer(x, w, bias):
        out = jaxops.conv_general_dilated(
            x.transpose(x_order),
            w.transpose(w_order),
            dimension_numbers=numbers,
            bias=bias,
            activation=activation,
            policy=f"c={dtype}",
            precision="highest" if dtype == F32 else None,
            implementation=implementation,
            **options,
        )
        return out.transpose(np.argsort(out_order))

    inputs = normal(0, x_shape, dtype), normal(1, w_shape, F32, 0.3), normal(2, w_shape[-1:], F32)
    plain = functools.partial(lax.conv_general_dilated, dimension_numbers=(*last, last[0]), **options)
    dout = normal(3, jax.eval_shape(plain, inputs[0].astype(F32), inputs[1]).shape, dtype)
    results = jax.jit(functools.partial(with_gradients, layer))(*inputs, dout)
    assert [each.dtype for each in results] == [dtype, dtype, F32, F32]
    exact = oracle.convolution(*inputs, dout, activation=activation, compute=dtype, **options)
    for got, wanted in zip(results, exact, strict=True):
        assert_normwise(got, wanted, dtype)


def same(x, w, **options):
    return jaxops.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAST, **options)


def test_the_gradient_of_a_float32_kernel_is_not_rounded():
    x, w, dout = normal(0, (4, 9, 9, 8), BF16), normal(1, (3, 3, 8, 8), F32), normal(2, (4, 9, 9, 8), BF16)
    dw = with_gradients(functools.partial(same, policy="c=bf16"), x, w, dout)[2]
    assert_normwise(dw, oracle.convolution(x, w, None, dout, (1, 1), [(1, 1)] * 2)[2])


@pytest.mark.parametrize("place", range(3))
def test_one_gradient_of_a_pointwise_layer(place):
    inputs = normal(0, (2, 5, 5, 40), F32), normal(1, (1, 1, 40, 33), F32), normal(2, (33,), F32)
    dout = normal(3, (2, 5, 5, 33), F32)
    got = jax.jit(jax.grad(lambda x, w, b: jnp.vdot(same(x, w, bias=b, activation="silu"), dout), place))(
        *inputs
    )
    assert_normwise(
        got, oracle.convolution(*inputs, dout, (1, 1), [(0, 0)] * 2, activation="silu")[1 + place]
    )


def test_single_images_under_vmap_are_one_call():
    def step(x, w):
        images = jax.vmap(
            lambda w, image: jaxops.conv_general_dilated(image[None], w, (1, 1), "SAME"), (None, 0)
        )
        return jax.value_and_grad(lambda w: jnp.square(images(w, x)).sum())(w)

    inputs = jnp.ones((5, 4, 6, 6), BF16), jnp.ones((8, 4, 3, 3), BF16)
    assert sorted(custom_calls(step, *inputs)) == ["conv_backward", "conv_forward"]
    assert " while(" not in compiled_text(step, *inputs)


LEFT_TO_XLA = {
    "batch groups": ((4, 3, 8), (6, 3, 2), {"batch_group_count": 2}),
    "spatial axes; got 4": ((2, 3, 3, 3, 3, 3), (4, 3, 2, 2, 2, 2), {}),
    "empty": ((0, 3, 8), (6, 3, 2), {}),
}


@pytest.mark.parametrize("reason", LEFT_TO_XLA)
def test_what_the_kernels_leave_is_right_and_explained(reason):
    x_shape, w_shape, options = LEFT_TO_XLA[reason]
    options = options | {"window_strides": (1,) * (len(x_shape) - 2), "padding": "VALID"}
    x, w = normal(0, x_shape, F32), normal(1, w_shape, F32)
    ours, plain = (functools.partial(each.conv_general_dilated, **options) for each in (jaxops, lax))
    dout = normal(2, plain(x, w).shape, F32)
    for got, wanted in zip(*(with_gradients(each, x, w, dout) for each in (ours, plain)), strict=True):
        assert_normwise(got, f64(wanted))
    (row,) = jaxops.explain(ours)(x, w).kernels
    assert row.implementation == "xla" and reason in row.why
    with pytest.raises(ValueError, match=reason):
        ours(x, w, implementation="ffi")


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("target", [targets.H100, targets.V5E], ids=["h100", "v5e"])
def test_autocast_uses_our_kernels_only_on_a_cpu(target, fuse):
    def loss(x, w):
        return jnp.tanh(lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=LAST)).sum()

    step = jax.grad(jaxops.autocast(loss, "c=bf16", fuse=fuse), (0, 1))
    inputs = jax.ShapeDtypeStruct((2, 8, 8, 4), F32), jax.ShapeDtypeStruct((3, 3, 4, 8), F32)
    assert "convolution(" not in compiled_text(step, *inputs)
    text = targets.lowered(target, step, inputs).as_text()
    assert text.count("stablehlo.convolution") == 3 and "custom_call" not in text


def test_bad_arguments():
    x, w = jnp.ones((2, 5, 5, 3)), jnp.ones((3, 3, 3, 4))
    with pytest.raises(ValueError, match=r"bias must have .*\(4,\).*got \(3,\)"):
        same(x, w, bias=jnp.ones(3))
    with pytest.raises(ValueError, match="got 'relu7'"):
        same(x, w, activation="relu7")
    with pytest.raises(ValueError, match="3 // 1 != 2"):
        same(x, w[:, :, :2])
    with pytest.raises(TypeError, match=r"lhs .*int32"):
        same(x.astype(int), w)
