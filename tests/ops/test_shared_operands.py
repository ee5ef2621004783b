"""In `shard_map`, each operand of each op may be the same on all devices, or differ between them."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxops
from tests.constants import BF16, F32
from tests.ops.subjects import SUBJECTS, assert_matches, differentiated, in_float64
from tests.support import normal

pytestmark = pytest.mark.long
X = normal(0, (2, 6, 1, 8), F32)
IDS = jnp.array([[0, 1, 1, 2, 2, 2], [3, 3, 0, 0, 1, 1]])


def attend(q, k, v, ids, mask, **options):
    return jaxops.dot_product_attention(q, k, v, segment_ids=ids, mask=mask | (ids[0] == ids), **options)


def plain_attend(q, k, v, ids, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=(mask | (ids[0] == ids)) & (ids[:, None] == ids))


def loss(x, w, labels, weights, **options):
    return jaxops.linear_cross_entropy(x, w, labels, weights=weights, **options)


def plain_loss(x, w, labels, weights):
    return -(jax.nn.log_softmax(x @ w)[jnp.arange(6), labels] * weights).sum() / weights.sum()


# The subjects fix their labels and masks. Each input here has a value for each of two devices.
WITH_INTEGERS = {
    "attention": (attend, plain_attend, [X, X[:, ::-1], -X, IDS, IDS > 1]),
    "loss": (loss, plain_loss, [X[:, :, 0], normal(1, (2, 8, 5), F32), IDS, 1.0 + IDS]),
}


def on_two_devices(fn, varies):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))

    def local(*inputs):
        results = fn(*(x[0] for x in inputs))
        # A shared result stays so, and its cotangent with it.
        return jax.tree.map(
            lambda x: lax.psum(x, "i") if jax.typeof(x).manual_axis_type.varying else x, results
        )

    return jax.shard_map(
        local, mesh=mesh, in_specs=tuple(P("i") if each else P() for each in varies), out_specs=P()
    )


CASES = {
    **{name: (each.ours, each.plain, each.inputs(batch=(2,), dtype=F32)) for name, each in SUBJECTS.items()},
    **WITH_INTEGERS,
}
MIXES = [
    pytest.param(name, varies, id=f"{name}-{''.join('sv'[each] for each in varies)}")
    for name, (_, _, inputs) in CASES.items()
    for varies in itertools.product([False, True], repeat=len(inputs))
]


@pytest.mark.parametrize(("name", "varies"), MIXES)
def test_every_mix(name, varies):
    ours, plain, inputs = CASES[name]
    floats = {place: x for place, x in enumerate(inputs) if x.dtype == F32}

    def step(fn):
        def of_floats(*given):
            given = dict(zip(floats, given, strict=True))
            return on_two_devices(fn, varies)(*(given.get(place, x) for place, x in enumerate(inputs)))

        return differentiated(of_floats)

    has_policy = name in SUBJECTS and "policy" in SUBJECTS[name].sample.options
    expected = in_float64(step(plain), floats.values())
    assert_matches(jax.jit(step(ours))(*floats.values()), expected, BF16 if has_policy else F32)
