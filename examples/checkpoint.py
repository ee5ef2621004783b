"""Saves and restores train_lm.py's state, bit for bit."""

import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np


def _named(state: Any) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(state)}


def save(path: Path, run: str, step: int, state: Any) -> None:
    # NumPy's format has no bfloat16, so arrays are stored as bytes.
    arrays: dict[str, Any] = {
        name: np.frombuffer(leaf.tobytes(), np.uint8) for name, leaf in _named(state).items()
    }
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        np.savez(file, run=run, step=step, **arrays)
    partial.replace(path)  # An interruption leaves the last checkpoint whole.


def restore(path: Path, run: str, like: Any) -> tuple[int, Any]:
    """`run` describes what must not have changed since."""
    try:
        with np.load(path) as stored:
            if stored["run"] != run:
                raise SystemExit(f"{path} is from a run with {stored['run']}, and this one has {run}")
            leaves = [
                stored[name].view(leaf.dtype).reshape(leaf.shape) for name, leaf in _named(like).items()
            ]
            return int(stored["step"]), jax.tree.unflatten(jax.tree.structure(like), leaves)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        raise SystemExit(f"{path} isn't a checkpoint of this model; name another file") from None
