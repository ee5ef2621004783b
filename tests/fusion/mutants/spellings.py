"""Each function draws one spelling of a pattern, or of something near it, and returns its results."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax


def product(draw, x, width):
    size = x.shape[-1]
    return draw.pick(
        lambda: x @ draw.array(size, width),
        lambda: x @ draw.array(size, width),
        lambda: x @ draw.array(width, size).T,
        lambda: jnp.einsum("nk,...k->...n", draw.array(width, size), x),
        lambda: (x.reshape(-1, size) @ draw.array(size, width)).reshape(*x.shape[:-1], width),
    )()


def dense(draw, x, width):
    z = draw.disturbed(product(draw, x, width))
    if draw.chance(0.6):
        z = draw.either_way(draw.pick(jnp.add, jnp.add, jnp.add, jnp.subtract), z, draw.along(z.shape))
    return draw.disturbed(z)


def activated(draw, z):
    return draw.pick(
        jax.nn.relu,
        jax.nn.silu,
        jax.nn.gelu,
        jax.nn.sigmoid,
        functools.partial(jax.nn.gelu, approximate=False),
        lambda z: jax.nn.relu(z) ** 2,
        lambda z: z * jax.nn.sigmoid(draw.disturbed(z, 0.3)),
        lambda z: z / (draw.constant(1.0, z.shape) + jnp.exp(-z)),
        lambda z: draw.constant(0.5, z.shape) * z * (1 + lax.erf(z * draw.constant(0.5**0.5, z.shape))),
    )(z)


def mlp(draw):
    batch, length, width, hidden = draw.sizes(4)
    x = draw.array(batch, length, width)
    gate = dense(draw, x, hidden)
    middle = draw.disturbed(activated(draw, gate))
    if draw.chance(0.6):
        up = draw.pick(
            lambda: dense(draw, draw.disturbed(x), hidden),
            lambda: product(draw, x, hidden),
            lambda: product(draw, x, hidden),
            lambda: draw.operand(middle.shape),
            lambda: gate,
        )()
        middle = draw.disturbed(draw.either_way(jnp.multiply, middle, up))
    return [dense(draw, middle, width) if draw.chance(0.8) else middle, *draw.leaked(gate, middle)]


def norm(draw):
    shape = tuple(size + (size == 2) for size in draw.sizes(3))  # A centred pair is always ±1.
    x = draw.array(*shape)
    if has_residual := draw.chance(0.4):
        x = x + (draw.array(*shape) if draw.chance(0.7) else draw.operand(shape, widen=False))
    usual = draw.pick(-1, -1, -1, -1, 1, (1, 2))

    def mean(value):
        axes = draw.pick(0, 1, 2) if draw.chance(0.05) else usual
        total = value.sum(axes, keepdims=True)
        count = value.size // total.size + draw.chance(0.05)
        return draw.disturbed(total / draw.constant(float(count), total.shape, widen=False), 0.04)

    is_centred = draw.chance(0.5)
    centre = mean(x) if is_centred else 0.0
    centred = x - centre if is_centred else x
    square = draw.pick(jnp.square, lambda v: v * v, lambda v: v**2)
    if is_centred and draw.chance(0.3):
        variance = jnp.maximum(0.0, mean(square(x)) - square(centre))
    else:
        variance = mean(square(draw.disturbed(centred, 0.04)))
    padded = variance + draw.constant(
        draw.pick(0.01, 0.1), shape if draw.chance(0.2) else variance.shape, widen=False
    )
    scale = draw.pick(lambda: draw.along(shape), lambda: 1 + draw.along(shape), lambda: 1.0)()
    y = draw.pick(
        lambda: centred * lax.rsqrt(padded) * scale,
        lambda: scale * (centred / jnp.sqrt(padded)),
        lambda: centred * (lax.rsqrt(padded) * scale),
        lambda: draw.disturbed(centred * padded**-0.5, 0.3) * scale,
    )()
    if draw.chance(0.4):
        y = y + draw.along(y.shape)
    y = product(draw, y, 3) if draw.chance(0.3) else y
    return [y, *[x] * (has_residual and draw.chance(0.7)), *draw.leaked(variance, centred)]


def _softmax(draw, scores, axis):
    if draw.chance(0.6):
        return jax.nn.softmax(scores, axis)
    if draw.chance(0.3):
        return jnp.exp(scores - jax.nn.logsumexp(scores, axis, keepdims=True))
    largest = draw.pick(lax.stop_gradient, lambda x: x)(scores.max(axis, keepdims=True))
    terms = jnp.exp(scores - largest)
    return draw.disturbed(terms) / terms.sum(axis, keepdims=True)


def _masked(draw, scores):
    queries, keys = scores.shape[-2:]
    ahead = jnp.arange(keys) - jnp.arange(queries)[:, None]
    keep = draw.pick(
        lambda: ahead <= 0,
        lambda: ahead <= draw.pick(-1, 1, keys - queries),
        lambda: (ahead <= 0) & (ahead > -2),
        lambda: jnp.tril(jnp.ones((queries, keys), bool)) & draw.mask(scores.shape),
        lambda: draw.mask(scores.shape),
        lambda: draw.mask(scores.shape),
    )()
    fill = draw.pick(-1e9, -1e9, float(jnp.finfo("f4").min), -30.0, -2.0)
    return draw.pick(
        lambda: jnp.where(keep, scores, draw.constant(fill, scores.shape)),
        lambda: jnp.where(~keep, fill, scores),
        # With a larger fill, a row that is wholly masked would keep only its scores' rounding.
        lambda: scores + jnp.where(keep, 0.0, max(fill, -30.0)),
    )()


def attention(draw):
    batch, heads, queries, keys, width = draw.sizes(5)
    keys = draw.pick(keys, queries)
    q = draw.array(batch, queries, heads, width)
    k, v = (draw.array(batch, keys, heads, width) for _ in range(2))
    if draw.chance(0.2):
        k, v = (jnp.broadcast_to(draw.pick(x[:1], x[:, :, :1]), x.shape) for x in (k, v))
    if draw.chance(0.2):
        q = q * draw.constant(0.5, q.shape, widen=False)
    if draw.chance(0.5):
        scores = jnp.einsum("bthd,bshd->bhts", q, k)
    else:
        scores = q.swapaxes(1, 2) @ k.transpose(0, 2, 3, 1)
    steps = [
        lambda s: s * draw.constant(0.6, s.shape),
        lambda s: s / draw.constant(2.0, s.shape),
        lambda s: draw.either_way(draw.pick(jnp.add, jnp.subtract), s, draw.operand(s.shape)),
        lambda s: draw.constant(3.0, s.shape) * jnp.tanh(s / 3),
        lambda s: _masked(draw, s),
        lambda s: _masked(draw, s),
        lambda s: draw.disturbed(s, 0.5),
    ]
    for step in draw.shuffled(steps)[: draw.pick(0, 1, 2, 2, 3)]:
        scores = step(scores)
    weights = draw.disturbed(_softmax(draw, scores, -2 if draw.chance(0.05) else -1))
    if draw.chance(0.25):
        keep = draw.mask(weights.shape)
        weights = draw.pick(lambda: jnp.where(keep, weights / 0.75, 0), lambda: weights * keep)()
    # Steps that widened the scores leave more batches, or more queries or keys, than the values have.
    v = jnp.broadcast_to(v, (weights.shape[-4], weights.shape[-1], weights.shape[-3], width))
    out = jnp.einsum("...hts,...shd->...thd", weights, v) if draw.chance(0.5) else weights @ v.swapaxes(1, 2)
    return [out, *draw.leaked(scores, weights)]


def _token_losses(draw, logits, labels):
    classes = logits.shape[-1]

    def picked(values):
        return jnp.take_along_axis(values, labels[..., None], -1)[..., 0]

    def one_hot():
        hot = jax.nn.one_hot(labels, classes)
        return (
            hot * draw.constant(0.9, hot.shape) + 0.1 / classes if draw.chance(0.3) else draw.disturbed(hot)
        )

    return draw.pick(
        lambda: optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        lambda: -picked(draw.disturbed(jax.nn.log_softmax(logits))),
        lambda: jax.nn.logsumexp(draw.disturbed(logits), -1) - picked(logits),
        lambda: -(one_hot() * jax.nn.log_softmax(logits)).sum(-1),
        lambda: -(jax.nn.log_softmax(logits) * one_hot() * draw.constant(1.0, logits.shape)).sum(-1),
        lambda: -(jax.nn.log_softmax(logits) * one_hot() * draw.constant(2.0, logits.shape)).sum(-1),
        lambda: (total := jax.nn.logsumexp(logits, -1)) - picked(logits) + 0.1 * total**2,
    )()


def loss(draw):
    batch, length, width = draw.sizes(3)
    classes = draw.pick(max(length, 2), 7, 40)
    x = draw.array(batch, length, width)
    logits = dense(draw, x, classes) if draw.chance(0.8) else draw.array(batch, length, classes)
    logits = draw.pick(
        *[lambda z: z] * 3,
        lambda z: z / draw.constant(0.8, z.shape),
        lambda z: draw.constant(5.0, z.shape) * jnp.tanh(z / 5),
        lambda z: z[..., :-1, :] if z.shape[-2] > 1 else z,
    )(logits)
    has_padding = draw.chance(0.4)
    labels = draw.integers(logits.shape[:-1], -2 * has_padding, classes)
    is_real = labels >= 0
    losses = _token_losses(draw, logits, jnp.maximum(labels, 0) if has_padding else labels)
    if has_padding:
        losses = draw.pick(jnp.where(is_real, losses, 0), losses * is_real)
    losses = draw.pick(
        *[lambda: losses] * 2,
        lambda: losses * draw.operand(losses.shape),
        lambda: jnp.where(draw.mask(losses.shape), losses, draw.pick(0.0, 1.0)),
        lambda: losses * draw.constant(2.0, losses.shape),
    )()
    count = is_real.sum()
    total = draw.pick(
        losses.sum,
        losses.mean,
        lambda: losses.sum() / jnp.maximum(count, 1),
        lambda: jnp.where(count > 0, losses.sum() / jnp.maximum(count, 1), 0),
        lambda: losses.mean(-1).sum() * draw.array(),
        lambda: jnp.log1p(losses.sum() ** 2),
        lambda: losses.sum(0),
        lambda: losses,
    )()
    return [total, *draw.leaked(logits, losses, jnp.argmax(logits, -1), jax.nn.logsumexp(logits, -1))]


SPELLINGS = [attention, loss, norm, mlp]
