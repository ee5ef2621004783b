"""Judges `diagnose` on a model with a planted fault. `python -m bench.diagnosis survey` runs them all.

A model is a function of a `Draw` and a strength `k`, and is healthy with `k = 1`. Its line to blame ends in
"# planted". The labels are model-labelled.
"""

import dataclasses
import functools
import linecache
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


class Draw:
    """Seeded weights, batches and depths."""

    def __init__(self, *seeds):
        self._random = np.random.default_rng(seeds)

    def normal(self, *shape):
        return jnp.asarray(self._random.standard_normal(shape, np.float32))

    def weight(self, *shape):
        return self.normal(*shape) / shape[-2] ** 0.5

    def integers(self, limit, *shape):
        return self._random.integers(limit, size=shape, dtype=np.int32)

    def below(self, limit):
        return int(self._random.integers(limit))


class Call:
    """A loss with its arguments."""

    def __init__(self, loss, *args, has_aux=False, **kwargs):
        self.loss, self.args, self.kwargs, self.has_aux = loss, args, kwargs, has_aux

    def diagnose(self, policy, **options):
        return jaxops.diagnose(self.loss, policy, has_aux=self.has_aux, **options)(*self.args, **self.kwargs)

    def _gradient(self, transform, scale):
        def scaled(first):
            result = transform(self.loss)(first, *self.args[1:], **self.kwargs)
            return scale * (result[0] if self.has_aux else result)

        step = jax.jit(jax.grad(scaled), compiler_options={"xla_allow_excess_precision": False})
        return np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(step(self.args[0]))]) / scale

    def error(self, policy, scale=1.0, **options):
        """Of the gradient under autocast, as a user would measure it without `diagnose`."""
        exact = self._gradient(lambda fn: fn, 1.0)
        mixed = self._gradient(jaxops.autocast(policy, **options), scale)
        return np.linalg.norm(mixed - exact) / np.linalg.norm(exact)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def is_planted(source):
    file, _, number = source.rpartition(":")
    return bool(file) and linecache.getline(file, int(number)).rstrip().endswith("# planted")


@dataclasses.dataclass(frozen=True)
class Case:
    model: Callable[[Draw, float], Call]
    k: float
    kind: str
    direction: str = "forward"
    dtype: str = "f16"
    options: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return "-".join([self.model.__name__, self.dtype, *self.options])

    def call(self, k, seed=0):
        return self.model(Draw(zlib.crc32(str(self).encode()), seed), k)


@dataclasses.dataclass(frozen=True)
class Trial:
    case: Case
    seed: int = 0

    @property
    def policy(self):
        return f"c={self.case.dtype}"

    @functools.cached_property
    def call(self):
        return self.case.call(self.case.k, self.seed)

    @functools.cached_property
    def faulty(self):
        return self.call.diagnose(self.policy, progress=False, **self.case.options)

    @functools.cached_property
    def twin(self):
        return self.case.call(1.0, self.seed).diagnose(self.policy, progress=False, **self.case.options)

    @functools.cached_property
    def error_after(self):
        report = self.faulty
        return self.call.error(
            self.policy, report.loss_scale, full_scopes=report.full_scopes, **self.case.options
        )

    @property
    def is_found_first(self):
        return any(is_planted(first.source) for first in self.faulty.findings[:1])

    @property
    def has_right_kind(self):
        found = [(first.kind, first.direction) for first in self.faulty.findings[:1]]
        return found == [(self.case.kind, self.case.direction)]

    @property
    def is_only_finding(self):
        return bool(self.faulty.findings) and all(is_planted(each.source) for each in self.faulty.findings)

    @property
    def is_fixed(self):
        """The twin is another function, so its error is only about the same."""
        return self.error_after <= 2 * self.twin.error

    @property
    def has_no_false_alarm(self):
        return self.twin.is_healthy and not self.twin.findings

    CHECKS = ("is_found_first", "has_right_kind", "is_only_finding", "is_fixed", "has_no_false_alarm")

    @property
    def failures(self):
        return [name for name in self.CHECKS if not getattr(self, name)]

    def __str__(self):
        found = (f"{f.kind}:{f.direction}:{f.source.rpartition(':')[2]}" for f in self.faulty.findings)
        errors = f"{self.faulty.error:.2g} -> {self.error_after:.2g}, twin {self.twin.error:.2g}"
        return " ".join(
            [f"{self.case!s:<44} {errors:<32}", *found, *(f"NOT {name}" for name in self.failures)]
        )
