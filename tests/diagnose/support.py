"""Small losses that the tests of `diagnose` share. Lines are found by their comments."""

import inspect

import jax.numpy as jnp
import numpy as np

from tests.diagnose.survey import Draw

_draw = Draw(0)
W, V, X = _draw.weight(8, 8), _draw.weight(8, 8), _draw.normal(16, 8)


def line_of(function, comment="planted"):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + i for i, line in enumerate(lines) if line.rstrip().endswith(f"# {comment}"))
    return f"{inspect.getsourcefile(function)}:{number}"


def blamed(report):
    return [(each.kind, each.direction, each.source) for each in report.findings]


def relative_error(got, exact):
    return np.linalg.norm(np.float64(got) - np.float64(exact)) / np.linalg.norm(np.float64(exact))


def two_layers(params, x, gain=1.0, weight=1.0):
    """The gains are arrays to `diagnose`, so all of these compile once."""
    z = (x * gain) @ params["w"]  # planted
    y = jnp.tanh(z / gain) @ params["v"]  # head
    return weight * jnp.mean(jnp.square(y - 1))


def inputs(gain=1.0, weight=1.0):
    return {"w": W, "v": V}, X, np.float32(gain), np.float32(weight)
