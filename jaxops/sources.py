"""Finds the user's own line in the traceback that JAX keeps for an equation."""

import os
import sys
from collections.abc import Iterable
from typing import Any

# A layer of theirs is known by the line that calls it.
_LIBRARIES = ("equinox", "flax", "haiku", "jax", "jaxlib", "jaxops", "optax")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def user_line(tracebacks: Iterable[Any]) -> str:
    """As "path/file.py:line", or empty. A traceback ends at a `jit`, so those of its callers follow it."""
    folders = tuple(
        os.path.join(folder, "")
        for name in _LIBRARIES
        for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    for traceback in tracebacks:
        for frame in traceback.frames if traceback else ():
            file = frame.file_name
            if not file.startswith(folders) and os.path.dirname(file) != _STANDARD_LIBRARY:
                return f"{file}:{frame.line_num}"
    return ""
