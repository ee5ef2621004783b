"""In `shard_map`, each operand of each op may be the same on all devices, or differ between them."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxops
from tests.constants import F32
from tests.ops.subjects import SUBJECTS, assert_matches, differentiated, in_float64
from tests.support import normal

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.long]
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


def mixes(count):
    return list(itertools.product([False, True], repeat=count))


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


def assert_every_mix_matches(ours, plain, inputs, *dtype):
    floats = [place for place, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating)]

    def step(fn, varies):
        def of_floats(*given):
            given = dict(zip(floats, given, strict=True))
            arrays = [given.get(place, x) for place, x in enumerate(inputs)]
            return on_two_devices(fn, varies)(*arrays)

        return differentiated(of_floats)

    given = [inputs[place] for place in floats]
    for varies in mixes(len(inputs)):
        assert_matches(jax.jit(step(ours, varies))(*given), in_float64(step(plain, varies), given), *dtype)


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_mix(name):
    subject = SUBJECTS[name]
    assert_every_mix_matches(subject.ours, subject.plain, subject.inputs(batch=(2,), dtype=F32), F32)


@pytest.mark.parametrize("name", WITH_INTEGERS)
def test_every_mix_with_labels_and_masks(name):
    assert_every_mix_matches(*WITH_INTEGERS[name], F32)
