"""The choices of one program. A spelling is a function of a `Draw`, which also hands it its inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

COPIES = 2  # Of an input that a transformation maps. The others are shared.


def mesh():
    return jax.make_mesh((COPIES,), ("i",), (jax.sharding.AxisType.Auto,))


class Draw:
    """Without `inputs`, it makes them, and lists them in `made`. The same seed then takes them in order."""

    def __init__(self, seed, inputs=None):
        self._rng, self._values = (np.random.default_rng([seed, stream]) for stream in range(2))
        self._inputs = None if inputs is None else iter(inputs)
        self._floats, self.made = [], []
        self._widens = self.chance(0.35)  # Whether operands are often larger than what they meet.

    def pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def chance(self, probability):
        return self._rng.random() < probability

    def shuffled(self, items):
        return [items[index] for index in self._rng.permutation(len(items))]

    def sizes(self, count):
        """Often all equal, so that a wrong axis still fits. An axis of 1 can be broadcast."""
        common = self.pick(None, None, 3, 4)
        sizes = [1 if self.chance(0.06) else common or self.pick(2, 3, 4, 5) for _ in range(count)]
        if self._widens:
            sizes[self.pick(*range(count - 1))] = 1
        return sizes

    def _input(self, shape, values):
        """`values` takes a generator and a shape, since a transformation may want several of them."""
        if self._inputs is not None:
            return next(self._inputs)
        self.made.append(lambda *lead: jnp.asarray(values(self._values, (*lead, *shape))))
        return jnp.zeros(shape, values(self._values, shape).dtype)

    def array(self, *shape):
        """Now and then one that the program has used already."""
        alike = [each for each in self._floats if each.shape == shape]
        if alike and self.chance(0.12):
            return self.pick(*alike)
        self._floats.append(self._input(shape, lambda rng, shape: np.float32(0.7 * rng.normal(size=shape))))
        return self._floats[-1]

    def integers(self, shape, low, high):
        return self._input(shape, lambda rng, shape: np.asarray(rng.integers(low, high, shape), np.int32))

    def _wider(self, shape, widen):
        """Mostly the same shape."""
        if widen and self._widens and self.chance(0.5):
            return tuple(3 if size == 1 else size for size in shape)
        return (2, *shape) if widen and self.chance(0.03) else shape

    def _broadcastable(self, shape):
        sizes = [self.pick(size, size, 1) for size in shape]
        return tuple(sizes[self.pick(0, *range(len(sizes) + 1)) :])

    def _spread(self, value, shape):
        return jnp.broadcast_to(value, shape) if self.chance(0.6 if self._widens else 0.15) else value

    def operand(self, shape, widen=True):
        shape = self._wider(shape, widen)
        return self._spread(self.array(*self._broadcastable(shape)), shape)

    def mask(self, shape, widen=True):
        own = self._broadcastable(shape := self._wider(shape, widen))
        if self.chance(0.25):
            return self._spread(self._rng.random(own) < np.float32(0.7), shape)
        return self._spread(self.integers(own, 0, 4) > 0, shape)

    def constant(self, value, shape, widen=True):
        """A number, or an array that is filled with it."""
        own = self._broadcastable(self._wider(shape, widen))
        if self.chance(0.7 if self._widens else 0.25):
            return self.pick(jnp.full, jnp.full, np.full)(own, value, np.float32)
        return self.pick(value, value, np.float32(value))

    def along(self, shape, axis=-1):
        """A parameter along this axis, or else another operand."""
        if self.chance(0.25):
            return self.operand(shape)
        vector = self.array(shape[axis])
        if self.chance(0.2):
            return lax.broadcast_in_dim(vector, shape, (axis % len(shape),))
        return self._spread(
            jnp.expand_dims(vector, range(1, len(shape) - axis % len(shape))), self._wider(shape, True)
        )

    def either_way(self, combine, a, b):
        return combine(*self.shuffled([a, b]))

    def disturbed(self, x, probability=0.08):
        """Mostly `x`. Else a step between two that a pattern expects, which may change the meaning or not."""
        if not self.chance(probability):
            return x
        return self.pick(
            lambda: x.reshape(-1).reshape(x.shape),
            lambda: x.T.reshape(x.shape),
            lambda: x[::-1] if x.ndim else x,
            lambda: x * self.constant(self.pick(1.0, 0.5), x.shape, widen=False),
            lambda: x + self.constant(self.pick(0.0, 0.25), x.shape, widen=False),
            lambda: lax.stop_gradient(x),
            lambda: jax.jit(lambda x: x)(x),
            lambda: checkpoint_name(x, "saved"),
            lambda: self._constrained(x),
            lambda: jnp.where(self.mask(x.shape, widen=False), x, 1.0),
        )()

    def _constrained(self, x):
        axis = self.pick(*range(x.ndim), None)
        spec = P(
            *("i" if place == axis and size % COPIES == 0 else None for place, size in enumerate(x.shape))
        )
        if jax.sharding.get_abstract_mesh().manual_axes:
            return x
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh(), spec))

    def annotated(self, x):
        steps = self.shuffled([lambda x: checkpoint_name(x, "saved"), self._constrained, *[lambda x: x] * 6])
        return steps[0](steps[1](x))

    def called(self, fn, x):
        """`fn(x)`, now and then in a call of its own. What it closes over is then made outside."""

        def scanned(x):
            return jax.tree.map(lambda y: y[0], lax.scan(lambda _, x: ((), fn(x)), (), x[None])[1])

        return self.pick(*[fn] * 6, jax.jit(fn), jax.checkpoint(fn), scanned)(x)

    def leaked(self, *values):
        """Intermediate values that the program returns too."""
        return [value for value in values if self.chance(0.06)]
