"""Each function draws one spelling of a pattern, or of something near it, and returns its results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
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


def _two_of_one_product(draw, x, hidden):
    """Parts of one layer, which are mostly its two halves."""
    size, count = x.shape[-1], draw.pick(2, 2, 2, 3)
    order = draw.pick((0, 1), (0, 1), (1, 0), (0, count - 1), (1, 1))

    def stacked(subscripts, axis, *shape):
        z = draw.annotated(jnp.einsum(subscripts, x, draw.array(*shape)))
        z = z + draw.operand(z.shape, widen=False) if draw.chance(0.3) else z
        take = draw.pick(functools.partial(lax.index_in_dim, keepdims=False), jnp.take)
        return [take(z, place, axis) for place in range(count)]

    def wide():
        return draw.annotated(dense(draw, x, count * hidden))

    parts = draw.pick(
        lambda: jnp.split(wide(), count, -1),
        lambda: [z[..., place::count] for z in [wide()] for place in range(count)],
        lambda: [z[..., place : place + hidden] for z in [wide()] for place in range(count)],
        lambda: jnp.unstack((z := wide()).reshape(*z.shape[:-1], count, hidden), axis=-2),
        lambda: stacked("btd,dnf->btnf", 2, size, count, hidden),
        lambda: stacked("btd,nfd->btnf", 2, count, hidden, size),
        lambda: stacked("btd,ndf->nbtf", 0, count, size, hidden),
    )()
    return [draw.annotated(parts[place]) for place in order]


def mlp(draw):
    batch, length, width, hidden = draw.sizes(4)
    x = draw.array(batch, length, width)
    if draw.chance(0.35):
        gate, up = _two_of_one_product(draw, x, hidden)
        middle = draw.annotated(draw.either_way(jnp.multiply, activated(draw, gate), draw.disturbed(up)))
        return [dense(draw, middle, width), *draw.leaked(gate, up)]
    gate = draw.annotated(dense(draw, x, hidden))
    middle = draw.disturbed(activated(draw, gate))
    if draw.chance(0.6):
        up = draw.pick(
            lambda: dense(draw, draw.disturbed(x), hidden),
            lambda: product(draw, x, hidden),
            lambda: product(draw, x, hidden),
            lambda: draw.operand(middle.shape),
            lambda: gate,
        )()
        if draw.chance(0.15):
            middle = functools.reduce(jnp.multiply, draw.shuffled([up, gate, jax.nn.sigmoid(gate)]))
        else:
            middle = draw.disturbed(draw.either_way(jnp.multiply, middle, up))
    return [
        dense(draw, draw.annotated(middle), width) if draw.chance(0.8) else middle,
        *draw.leaked(gate, middle),
    ]


def norm(draw):
    shape = tuple(size + (size == 2) for size in draw.sizes(3))  # A centred pair is always ±1.
    results = _normalised(draw, draw.array(*shape))
    return (
        [*_normalised(draw, results[0]), *results[1:]]
        if results[0].shape == shape and draw.chance(0.2)
        else results
    )


def _normalised(draw, x):
    shape = x.shape
    if has_residual := draw.chance(0.4):
        x = x + (draw.array(*shape) if draw.chance(0.7) else draw.operand(shape, widen=False))
    usual = draw.pick(-1, -1, -1, -1, 1, (1, 2))

    def mean(value):
        axes = draw.pick(0, 1, 2) if draw.chance(0.05) else usual
        total = value.sum(axes, keepdims=True)
        count = value.size // total.size + draw.chance(0.05)
        total = jnp.broadcast_to(total, value.shape) if draw.chance(0.15) else draw.annotated(total)
        return draw.disturbed(total / draw.constant(float(count), total.shape, widen=False), 0.04)

    is_centred = draw.chance(0.5)
    centre = mean(x) if is_centred else 0.0
    centred = x - centre if is_centred else x
    square = draw.pick(jnp.square, lambda v: v * v, lambda v: v**2, lambda v: abs(v) ** 2)
    if is_centred and draw.chance(0.3):
        variance = jnp.maximum(0.0, mean(square(x)) - square(centre))
    else:
        squares = square(draw.disturbed(centred, 0.04))
        variance = mean(squares + 0.02 if draw.chance(0.1) else squares)
    epsilon = draw.constant(draw.pick(0.01, 0.1), shape if draw.chance(0.2) else variance.shape, widen=False)
    if draw.chance(0.25):
        epsilon = 0.05 + jnp.square(draw.array() if draw.chance(0.7) else draw.operand(shape, widen=False))
    padded = variance + epsilon
    scale = draw.pick(lambda: draw.along(shape), lambda: 1 + draw.along(shape), lambda: 1.0)()
    y = draw.pick(
        lambda: centred * lax.rsqrt(padded) * scale,
        lambda: scale * (centred / jnp.sqrt(padded)),
        lambda: centred * (lax.rsqrt(padded) * scale),
        lambda: centred * jnp.sqrt(draw.pick(1, 2) / padded) / (2 + scale**2),
        lambda: draw.disturbed(centred * padded**-0.5, 0.3) * scale,
        lambda: x * (factor := lax.rsqrt(padded) * scale) + (draw.along(shape) - centre * factor),
        lambda: x * lax.rsqrt(padded) * scale - centre * lax.rsqrt(padded) * draw.pick(scale, scale, 1.0),
        lambda: (x * scale - centre * scale) / jnp.sqrt(padded),
        lambda: jnp.einsum("...d,d->...d", centred / jnp.sqrt(padded), draw.array(shape[-1])),
    )()
    if draw.chance(0.4):
        y = y + draw.along(y.shape)
    y = product(draw, y, 3) if draw.chance(0.3) else y
    return [y, *[x] * (has_residual and draw.chance(0.7)), *draw.leaked(variance, centred)]


def _is_first(x, axis):
    return lax.broadcasted_iota(int, x.shape, axis % x.ndim) == 0


def _softmax(draw, scores, axis):
    """The weights, and what is left to divide by."""
    if draw.chance(0.4):
        return jax.nn.softmax(scores, axis), None
    if draw.chance(0.25):
        return jax.nn.softmax(scores, axis, where=draw.mask(scores.shape, widen=False)), None
    if draw.chance(0.2):
        return jnp.exp(scores - jax.nn.logsumexp(scores, axis, keepdims=True)), None
    largest = draw.pick(lax.stop_gradient, lambda x: x)(scores.max(axis, keepdims=True))
    terms = draw.pick(jnp.exp, jnp.exp, jnp.exp2, lambda s: jnp.exp(s / 2))(scores - largest)
    if draw.chance(0.15):  # With the cap and the first key, no sum is 0.
        terms = jnp.exp(jnp.tanh(scores)) * (draw.mask(scores.shape, widen=False) | _is_first(scores, axis))
    total = terms.sum(axis, keepdims=True)
    return (terms, total) if draw.chance(0.6) else (draw.disturbed(terms) / total, None)


def _seen(draw, shape):
    batch, _, queries, keys = shape
    ahead = jnp.arange(keys) - jnp.arange(queries)[:, None]

    def of_vectors(combine):
        ids = draw.integers((batch, keys), draw.pick(-1, 0, 0), 3)
        own = ids if queries == keys and draw.chance(0.7) else draw.integers((batch, queries), 0, 3)
        return combine(own[:, None, :, None], ids[:, None, None])

    def one():
        return draw.pick(
            lambda: ahead <= 0,
            lambda: ahead <= draw.pick(-1, 1, keys - queries),
            lambda: (ahead <= 0) & (ahead > -2),
            lambda: jnp.tril(jnp.ones((queries, keys), bool)),
            lambda: np.tri(queries, keys, draw.pick(0, 0, 1), bool),
            lambda: draw.mask(shape),
            lambda: draw.mask(shape),
            lambda: of_vectors(draw.pick(jnp.equal, jnp.equal, jnp.not_equal, jnp.less_equal)),
            lambda: of_vectors(lambda a, b: draw.pick(jnp.multiply, jnp.minimum, jnp.add)(a, b) > 0),
            lambda: of_vectors(lambda a, b: draw.pick(a == b, a > 0) & draw.pick(b > 0, b != 0, a != 0)),
        )()

    return draw.pick(
        one,
        one,
        lambda: one() & one(),
        lambda: draw.pick(jnp.multiply, jnp.minimum, jnp.maximum)(1.0 * one(), 1.0 * one()) > 0,
        lambda: ~(~one() | draw.pick(jnp.logical_not, jnp.asarray)(one())),
    )()


def _masked(draw, keep, lowest, scores):
    fill = max(lowest, draw.pick(-1e9, -1e9, float(jnp.finfo("f4").min), -30.0, -2.0))
    return draw.pick(
        lambda: jnp.where(keep, scores, draw.constant(fill, scores.shape)),
        lambda: jnp.where(~keep, fill, scores),
        lambda: jnp.where(jnp.where(keep, 0.0, fill) >= fill / 2, scores, fill),
        # With a larger fill, a row that is wholly masked would keep only its scores' rounding.
        lambda: scores + jnp.where(keep, 0.0, max(fill, -30.0)),
        lambda: scores + (1.0 - keep) * max(fill, -30.0),
        lambda: scores * keep + (1.0 - keep) * max(fill, -1e9),
    )()


def _factor(draw, shape):
    """For the scores or the weights."""
    return draw.pick(
        draw.array,
        lambda: draw.array(shape[-3], 1, 1),
        lambda: jnp.ones((shape[-3], 1, 1), draw.pick(np.int32, bool, np.float32)),
        lambda: draw.integers((shape[-3], 1, 1), 0, 3),
        lambda: draw.operand(shape),
    )()


def _attended(draw, masks, k, v, q):
    if draw.chance(0.2):
        q = q * draw.constant(0.5, q.shape, widen=False)
    (batch, queries, heads, width), keys = q.shape, k.shape[1]
    if heads > k.shape[2] and draw.chance(0.6):
        grouped = q.reshape(batch, queries, k.shape[2], -1, width)
        scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k).reshape(batch, heads, queries, keys)
    elif draw.chance(0.5):
        scores = jnp.einsum("bthd,bshd->bhts", q, jnp.repeat(k, heads // k.shape[2], 2))
    else:
        scores = q.swapaxes(1, 2) @ jnp.repeat(k, heads // k.shape[2], 2).transpose(0, 2, 3, 1)
    # The gradient of a scale that multiplies a huge fill is only rounding.
    is_scaled = draw.chance(0.4)
    steps = [
        lambda s: s * draw.constant(0.6, s.shape),
        lambda s: s / draw.constant(2.0, s.shape),
        *[lambda s: s * jnp.tanh(_factor(draw, s.shape))] * 2 * is_scaled,
        *[lambda s: draw.either_way(draw.pick(jnp.add, jnp.subtract), s, draw.operand(s.shape))] * 2,
        lambda s: draw.constant(3.0, s.shape) * jnp.tanh(s / 3),
        *(functools.partial(_masked, draw, keep, -30.0 if is_scaled else -np.inf) for keep in masks),
        lambda s: draw.disturbed(s, 0.5),
        lambda s: s - s.max(draw.pick(-1, -1, -2), keepdims=True),
    ]
    for step in draw.shuffled(steps)[: draw.pick(0, 1, 2, 3, 3, 4)]:
        scores = draw.annotated(step(scores))
    weights, total = _softmax(draw, scores, -2 if draw.chance(0.05) else -1)
    weights = draw.disturbed(weights)
    if draw.chance(0.25):
        keep = draw.mask(weights.shape)
        weights = draw.pick(lambda: jnp.where(keep, weights / 0.75, 0), lambda: weights * keep)()
    if draw.chance(0.25):
        weights = weights * _factor(draw, weights.shape)
    v = draw.pick(*[jnp.repeat] * 4, lambda v, n, _: jnp.tile(v, (n, 1)))(v, heads // v.shape[2], 2)
    # Steps that widened the scores leave more batches, or more queries or keys, than the values have.
    v = jnp.broadcast_to(v, (weights.shape[-4], weights.shape[-1], weights.shape[-3], width))
    out = jnp.einsum("...hts,...shd->...htd", weights, v) if draw.chance(0.5) else weights @ v.swapaxes(1, 2)
    if total is not None:
        total = total[..., :1]
        out = draw.pick(lambda: out / total, lambda: out.swapaxes(-2, -3) * (1 / total).swapaxes(-2, -3))()
    return [out, *draw.leaked(scores, weights)]


def attention(draw):
    batch, key_heads, queries, keys, width = draw.sizes(5)
    keys, heads = draw.pick(keys, queries), key_heads * draw.pick(1, 1, 2)
    q = draw.array(batch, queries, heads, width)
    k, v = (draw.array(batch, keys, key_heads, width) for _ in range(2))
    if draw.chance(0.2):
        k, v = (jnp.broadcast_to(draw.pick(x[:1], x[:, :, :1]), x.shape) for x in (k, v))
    masks = [_seen(draw, (batch, heads, queries, keys)) for _ in range(3)]
    return draw.called(functools.partial(_attended, draw, masks, k, v), q)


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
    if draw.chance(0.9):
        logits = draw.annotated(draw.called(lambda x: dense(draw, jnp.tanh(x), classes), x))
    else:
        logits = draw.array(batch, length, classes)
    is_padded = draw.chance(0.2) and classes > 2
    if is_padded and draw.chance(0.5):
        kept = draw.pick(slice(-1), slice(1, None), slice(None, None, 2))
        places = np.arange(classes)[kept]
        logits = logits[..., draw.pick(kept, kept, places, places - classes, np.roll(places, 1))]
    elif is_padded:
        # A label may be masked, and a larger fill would swamp the others' losses.
        fill = draw.pick(-30.0, -2.0)
        logits = draw.pick(
            lambda: jnp.where(jnp.arange(classes) < classes - 1, logits, fill),
            lambda: jnp.where(draw.mask(logits.shape, widen=False), logits, fill),
            lambda: logits.at[..., -1:].set(fill),
            lambda: logits.at[..., np.array([1, 0, 1])].add(fill / 4),
        )()
    classes = logits.shape[-1]
    logits = draw.pick(
        *[lambda z: z] * 3,
        lambda z: z / draw.constant(0.8, z.shape),
        lambda z: draw.constant(5.0, z.shape) * jnp.tanh(z / 5),
        lambda z: z / (1 + jnp.square(draw.array() if draw.chance(0.6) else draw.operand(z.shape))),
        lambda z: z[..., :-1, :] if z.shape[-2] > 1 else z,
    )(logits)
    has_padding = draw.chance(0.4)
    labels = draw.integers(logits.shape[:-1], -2 * has_padding, classes)
    is_real = labels >= 0
    if draw.chance(0.25):
        weights = draw.pick(is_real[..., None], 1.0 * is_real[..., None], draw.operand(logits.shape))
        hot, log_softmax = jax.nn.one_hot(labels, classes), jax.nn.log_softmax(logits)
        terms = draw.pick(
            lambda: log_softmax * (hot * weights),
            lambda: log_softmax * weights * hot,
            lambda: jnp.where(hot > 0, log_softmax, 0) * weights,
            lambda: log_softmax * ((0.9 * hot + 0.01) * weights),
        )()
        if draw.chance(0.15):
            return [-jnp.vdot(draw.pick(hot, hot, hot.swapaxes(0, 1)), log_softmax)]
        return [-terms.sum(draw.pick(None, None, -1, (0, -1))) / 3, *draw.leaked(logits)]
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


def experts(draw):
    count, rows, width, hidden = draw.sizes(4)
    is_ragged, sizes = draw.chance(0.6), np.array([draw.pick(0, 1, rows) for _ in range(count)], np.int32)

    def each(x, features):
        if draw.chance(0.3):
            w = draw.array(count, features, x.shape[-1]).mT
        else:
            w = draw.array(count, x.shape[-1], features)
        if not is_ragged:
            return draw.pick(jnp.matmul, lambda x, w: jnp.einsum("edf,ecd->ecf", w, x))(x, w)
        return lax.ragged_dot(x, w, sizes)

    x = draw.array(count * rows, width) if is_ragged else draw.array(count, rows, width)
    gate, up = draw.annotated(each(x, hidden)), each(draw.disturbed(x), hidden)
    return [each(activated(draw, gate) * up, width), *draw.leaked(gate)]


def convolutional(draw):
    """A convolution, a norm over any of its axes, a residual sum and a pool."""
    batch, length, width = (size + 1 for size in draw.sizes(3))
    x, groups = draw.array(batch, length, 2 * width), draw.pick(1, 1, 2, 2 * width)
    w, numbers = draw.array(2, 2 * width // groups, 2 * width), ("NWC", "WIO", "NWC")
    z = draw.disturbed(lax.conv_general_dilated(x, w, (1,), "SAME", None, None, numbers, groups))
    z = draw.annotated(z + draw.along(z.shape, draw.pick(-1, -1, 1)) if draw.chance(0.4) else z)
    parts, axes = draw.pick(
        (z, (0, 1)), (z, (0, 1)), (z, (0, 2)), (z.reshape(batch, length, 2, width), (1, 3))
    )
    mean, variance = (draw.disturbed(each(parts, axes, keepdims=True)) for each in (jnp.mean, jnp.var))
    y = ((parts - mean) * lax.rsqrt(jnp.abs(variance) + 0.1 if draw.chance(0.1) else variance + 0.1)).reshape(
        z.shape
    )
    y = y * draw.along(z.shape) + draw.along(z.shape)
    y = jax.nn.silu(y + x if draw.chance(0.5) else y)
    # JAX 0.10.2 pads with zeros if it pools an array that XLA also convolves, so this is another.
    pooled = lax.reduce_window(
        draw.array(batch, length, 2 * width + 1), -np.inf, lax.max, (1, 2, 1), (1, draw.pick(1, 2), 1), "SAME"
    )
    return [y, pooled, *[mean, variance] * draw.chance(0.4), *draw.leaked(z)]


SPELLINGS = [attention, loss, norm, mlp]
