"""Finds the user's own line in the traceback that JAX keeps for an equation, or on the stack."""

import inspect
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A layer of theirs is known by the line that calls it.
_LIBRARIES = ("equinox", "flax", "haiku", "jax", "jaxlib", "jaxops", "keras", "optax")
_BLAME = "Under autocast, this came from"
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _is_users() -> Callable[[str], bool]:
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _LIBRARIES)
    folders = tuple(os.path.join(folder, "") for package in packages for folder in package)
    return lambda file: not file.startswith(folders) and os.path.dirname(file) != _STANDARD_LIBRARY


def user_lines(tracebacks: Iterable[Any]) -> Iterator[str]:
    """As "path/file.py:line", innermost first. A traceback ends at a `jit`, so its callers' follow it."""
    is_users = _is_users()
    frames = (frame for each in tracebacks if each for frame in each.frames)
    return (f"{frame.file_name}:{frame.line_num}" for frame in frames if is_users(frame.file_name))


def user_line(tracebacks: Iterable[Any]) -> str:
    """The innermost, or empty."""
    return next(user_lines(tracebacks), "")


def code_at(line: str) -> str:
    """Empty if the file can't be read."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number else ""


def warn_user(message: str) -> None:
    """The warning gets the user's line, however many transformations lie between."""
    is_users = _is_users()
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    level = next((level for level, (frame, _) in frames if is_users(frame.f_code.co_filename)), 1)
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def blame(error: BaseException, where: Any) -> None:
    """The user's function returned long before an equation of it ran, so no traceback has its line."""
    if (line := user_line([where])) and not any(
        note.startswith(_BLAME) for note in getattr(error, "__notes__", ())
    ):
        file, _, number = line.rpartition(":")
        error.add_note(f'{_BLAME}\n  File "{file}", line {number}\n    {code_at(line)}')
