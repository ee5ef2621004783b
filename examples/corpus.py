"""Cuts a text, as bytes or tokens, into batches."""

from pydoc_data.topics import topics

import numpy as np

PYTHON_REFERENCE = "\n".join(topics.values())
HELD_OUT_ONE_IN = 10


def split(tokens: np.ndarray) -> list[np.ndarray]:
    """The part to train on, and the end, which is held out."""
    return np.split(tokens, [len(tokens) - len(tokens) // HELD_OUT_ONE_IN])


def windows(tokens: np.ndarray, count: int, size: int, seed: int) -> np.ndarray:
    """A function of the seed alone, so that every process, and a resumed run, draws the same batch."""
    starts = np.random.default_rng(seed).integers(len(tokens) - size + 1, size=(count, 1))
    return tokens[starts + np.arange(size)].astype(np.int32)
