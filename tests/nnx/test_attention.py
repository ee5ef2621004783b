"""`fuse=True` on NNX's attention layer."""

import jax
from flax import nnx

from tests.constants import F32
from tests.fusion.support import assert_same_in_float32, fusing
from tests.fusion.test_attention import calls
from tests.support import normal


def test_its_causal_mask_is_never_stored():
    graph, state = nnx.split(nnx.MultiHeadAttention(3, 12, use_bias=False, decode=False, rngs=nnx.Rngs(0)))
    x = normal(0, (2, 20, 12), F32)

    def model(state, x):
        return nnx.merge(graph, state)(x, mask=nnx.make_causal_mask(x[..., 0]))

    ((op, operands),) = calls(fusing(model), state, x)
    assert (op.scores.band, len(operands)) == ((None, 0), 3)
    assert_same_in_float32(
        lambda leaves, x: model(jax.tree.unflatten(jax.tree.structure(state), leaves), x),
        jax.tree.leaves(state),
        x,
    )
