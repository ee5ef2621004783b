"""The choices of one program. A spelling is a function of a `Draw`, which also hands it its inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Draw:
    """Without `inputs`, it makes them, and lists them in `made`. The same seed then takes them in order."""

    def __init__(self, seed, inputs=None):
        self._rng, self._values = (np.random.default_rng([seed, stream]) for stream in range(2))
        self._inputs = None if inputs is None else iter(inputs)
        self._floats, self.made = [], []

    def pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def chance(self, probability):
        return self._rng.random() < probability

    def shuffled(self, items):
        return [items[index] for index in self._rng.permutation(len(items))]

    def sizes(self, count):
        """Often all equal, so that a wrong axis still fits. An axis of 1 can be broadcast."""
        common = self.pick(None, None, 3, 4)
        return [1 if self.chance(0.12) else common or self.pick(2, 3, 4, 5) for _ in range(count)]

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

    def broadcastable(self, shape, widen=0.15):
        """A shape that broadcasts with this one, and that may be the larger of the two."""
        sizes = [3 if size == 1 and self.chance(2 * widen) else self.pick(size, size, 1) for size in shape]
        return (2, *sizes) if self.chance(widen / 2) else tuple(sizes[self.pick(*range(len(sizes) + 1)) :])

    def _spread(self, value, shape):
        return (
            jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, shape)) if self.chance(0.2) else value
        )

    def operand(self, shape, widen=0.15):
        return self._spread(self.array(*self.broadcastable(shape, widen)), shape)

    def mask(self, shape, widen=0.15):
        own = self.broadcastable(shape, widen)
        if self.chance(0.25):
            return self._spread(self._rng.random(own) < np.float32(0.7), shape)
        return self._spread(self.integers(own, 0, 4) > 0, shape)

    def constant(self, value, shape, widen=0.15):
        """A number, or an array that is filled with it."""
        own = self.broadcastable(shape, widen)
        return self.pick(value, value, np.float32(value), jnp.full(own, value), np.full(own, value, "f4"))

    def along(self, shape, axis=-1):
        """A parameter along this axis, or else another operand."""
        if self.chance(0.25):
            return self.operand(shape)
        vector = self.array(shape[axis])
        if self.chance(0.2):
            return lax.broadcast_in_dim(vector, shape, (axis % len(shape),))
        return self._spread(jnp.expand_dims(vector, range(1, len(shape) - axis % len(shape))), shape)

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
            lambda: x * self.constant(self.pick(1.0, 0.5), x.shape, widen=0),
            lambda: x + self.constant(self.pick(0.0, 0.25), x.shape, widen=0),
            lambda: lax.stop_gradient(x),
            lambda: jax.jit(lambda x: x)(x),
            lambda: jnp.where(self.mask(x.shape, widen=0), x, 1.0),
        )()

    def leaked(self, *values):
        """Intermediate values that the program returns too."""
        return [value for value in values if self.chance(0.06)]
