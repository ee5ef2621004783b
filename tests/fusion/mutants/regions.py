"""Random steps from a wide product to small results. Most treat rows apart, and some only seem to."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _with_rule(draw, z):
    """Its derivative is not the function's, so a rule that is dropped shows."""
    rows = np.arange(z.shape[-2], dtype=np.float32)[:, None]
    backward = draw.pick(
        lambda z, scale, g: (2 * g * jnp.cos(z), (g * z).sum()),
        lambda z, scale, g: (jnp.clip(g, -0.3, 0.3), None),
        lambda z, scale, g: (g / jnp.sqrt(1 + (g * g).sum(-1, keepdims=True)), None),
        lambda z, scale, g: (g / jnp.sqrt(1 + (g * g).sum()), None),
        lambda z, scale, g: (g / z.size + jax.nn.softmax(z), (g * z).mean()),
        lambda z, scale, g: (g * lax.broadcasted_iota(g.dtype, g.shape, g.ndim - 2), None),
        lambda z, scale, g: (g * rows, None),
        lambda z, scale, g: (g, 0.1 * scale),
        lambda z, scale, g: (g, jnp.tanh(g.sum())),
        lambda z, scale, g: (g - g.mean(-2, keepdims=True), None),
    )
    scale = draw.array()
    if jax.typeof(z).manual_axis_type != jax.typeof(scale).manual_axis_type:
        z, scale = z + 0 * scale, scale + 0 * lax.stop_gradient(z.sum())
    function = jax.custom_vjp(lambda z, scale: jnp.tanh(z) * scale)
    function.defvjp(lambda z, scale: (function(z, scale), (z, scale)), lambda saved, g: backward(*saved, g))
    return function(z, scale)


def _with_tangent_rule(draw, z):
    tangent = draw.pick(
        lambda z, t: 3 * t, lambda z, t: t * jnp.cos(z), lambda z, t: t - t.mean(-2, keepdims=True)
    )
    function = jax.custom_jvp(jnp.tanh)
    function.defjvp(lambda primals, tangents: (function(*primals), tangent(*primals, *tangents)))
    return function(z)


def _sliced(draw, z, axis):
    size = z.shape[axis]
    start, stop, step = draw.pick((0, -1, 1), (1, None, 1), (1, -1, 1), (0, None, 2))
    return z[(slice(None),) * axis + (slice(start, stop, step),)] if size > 3 else z


def _step(draw, z):
    axis = draw.pick(*range(z.ndim), *[z.ndim - 1] * 2)
    thin = (*z.shape[:axis], 1, *z.shape[axis + 1 :])

    def edges(value):
        return [value if each == axis else (0, 0) for each in range(z.ndim)]

    return draw.pick(
        lambda: jnp.clip(z, -1, 1),
        lambda: draw.pick(jax.nn.relu, jax.nn.softplus, jax.nn.gelu, jnp.tanh, jax.nn.sigmoid)(z),
        lambda: draw.either_way(
            draw.pick(jnp.add, jnp.multiply, jnp.maximum), z, draw.operand(z.shape, False)
        ),
        lambda: jnp.where(draw.mask(z.shape, widen=False), z, -3.0),
        lambda: draw.pick(jax.nn.softmax, jax.nn.log_softmax, jax.nn.standardize)(z, axis),
        lambda: z - jax.nn.logsumexp(z, axis, keepdims=True) * z,
        lambda: z + 0.1 * lax.broadcasted_iota(z.dtype, z.shape, axis),
        lambda: z * jnp.sin(jnp.arange(z.size, dtype=z.dtype).reshape(z.shape)),
        lambda: jnp.where(jnp.tri(*z.shape[-2:], 2, dtype=bool), z, 0),
        lambda: z * jax.random.bernoulli(jax.random.key(0), 0.8, z.shape),
        lambda: jnp.concatenate(draw.shuffled([z, jnp.broadcast_to(draw.operand(thin, False), thin)]), axis),
        lambda: _sliced(draw, z, draw.pick(*range(z.ndim))),
        lambda: jnp.pad(z, edges((1, 2))),
        lambda: draw.pick(jnp.flip, jnp.sort, lax.cummax, lambda z, axis: 0.2 * jnp.cumsum(z, axis))(z, axis),
        lambda: jnp.roll(z, 1, axis),
        lambda: z.reshape(-1, z.shape[-1]),
        lambda: z.reshape(2, -1, z.shape[-1]) if z.size // z.shape[-1] % 2 == 0 else z,
        lambda: jnp.swapaxes(z, 0, -2),
        lambda: jnp.stack([z, 2 * z], axis).sum(axis),
        lambda: z.at[..., 0].set(0.5),
        lambda: z.at[..., draw.integers((2,), 0, z.shape[-1])].add(1.0),
        lambda: lax.dynamic_slice_in_dim(z, draw.integers((), 0, 3), max(z.shape[axis] - 1, 1), axis),
        lambda: lax.dynamic_update_slice_in_dim(z, draw.array(*thin), draw.integers((), 0, 3), axis),
        lambda: z + jnp.tanh(draw.array(*z.shape[:-1], 2) @ draw.array(2, z.shape[-1])),
        lambda: z * jax.nn.softmax(draw.array(*z.shape)),
        lambda: z * jax.nn.one_hot(draw.integers(z.shape[:-1], 0, z.shape[-1]), z.shape[-1]),
        lambda: draw.called(lambda z: z * jnp.tanh(z), z),
        lambda: draw.annotated(z),
        lambda: _with_rule(draw, z),
        lambda: _with_rule(draw, z),
        lambda: _with_tangent_rule(draw, z),
    )()


def _picked(draw, z):
    labels = draw.integers(z.shape[:-1], -1, z.shape[-1])
    counts = draw.pick(jnp, np).indices(labels.shape, sparse=True)
    return draw.pick(
        lambda: jnp.take_along_axis(z, labels[..., None], -1),
        lambda: z[(*counts, labels)],
        lambda: z[(*(each[::-1] for each in counts), labels)],
        lambda: jnp.tanh(z.at[(*counts, labels)].add(-1.0)).sum(-1),
    )()


def _shrunk(draw, z):
    axes = draw.pick(-1, -1, -1, None, (0, -1), tuple(range(z.ndim - 1)), -2)
    return draw.pick(
        lambda: draw.pick(jnp.sum, jnp.mean, jnp.max, jnp.min, jax.nn.logsumexp, jnp.var)(z, axes),
        lambda: draw.pick(jnp.sum, jnp.mean, jnp.max, jnp.min)(z, axes),
        # Ties share the gradient of a maximum.
        lambda: (
            (z + lax.stop_gradient(jnp.round(z) - z)).round().max(axes) + (z - lax.stop_gradient(z)).max(axes)
        ),
        lambda: draw.pick(jnp.any, jnp.all, jnp.sum)(z > 0.123, axes),
        lambda: z.argmax(draw.pick(-1, -1, 0)),
        lambda: lax.top_k(z, min(2, z.shape[-1]))[0],
        lambda: _picked(draw, z),
        lambda: _picked(draw, z),
        lambda: z[..., 0],
        lambda: jnp.tanh(_sliced(draw, z, z.ndim - 2)).sum(-1),
        lambda: z @ draw.array(z.shape[-1], 1),
        lambda: jnp.einsum("...tv,...t->v", z, draw.array(*z.shape[:-1])),
    )()


def _summed(draw, results):
    terms = [x * draw.operand(x.shape, False) for x in results if jnp.issubdtype(x.dtype, jnp.floating)]
    total = sum((draw.pick(jnp.sum, jnp.mean, lambda x: jnp.tanh(x).sum())(x) for x in terms), jnp.float32(0))
    return draw.pick(
        lambda: total,
        lambda: total / 7,
        lambda: total + 1,
        lambda: jnp.tanh(total / 9),
        lambda: total * draw.array(),
    )()


def _ended(draw, z):
    values = [z]
    for _ in range(draw.pick(1, 2, 3)):
        values.append(_step(draw, values[-1]))
    results = [_shrunk(draw, each) for each in [values[-1], *(each for each in values if draw.chance(0.25))]]
    if draw.chance(0.6):
        return [_summed(draw, results), *draw.leaked(*results * 4, z)]
    return [*results, *draw.leaked(z)]


def head(draw):
    *rows, classes = *(draw.pick(2, 4, 6, 7, 11) for _ in range(draw.pick(1, 2))), draw.pick(40, 44)
    rows[-1] = classes if draw.chance(0.1) else rows[-1] + 4
    x, w = draw.array(*rows, 2), draw.array(2, classes)
    return _ended(
        draw,
        draw.pick(
            lambda: x @ w,
            lambda: (x.reshape(-1, 2) @ w).reshape(*rows, classes),
            lambda: jnp.einsum("vd,...d->...v", w.T, x),
            lambda: jax.checkpoint(lambda x: jnp.tanh(x) @ w)(x),
        )(),
    )


def pairs(draw):
    batch, length = draw.pick(1, 2, 3), draw.pick(12, 13)
    q, k, v = (draw.array(batch, length, 2) for _ in range(3))
    scores = jnp.einsum("bqd,bkd->bqk", q, k)
    weights = _step(draw, scores)
    if weights.shape != scores.shape:
        return _ended(draw, weights)
    return [jnp.einsum("bqk,bkd->bqd", weights, v), *([_shrunk(draw, scores)] if draw.chance(0.4) else [])]


REGIONS = [head, head, pairs]
