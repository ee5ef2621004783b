"""Recognises Flax NNX's objects without importing it. None can exist until the user has."""

import sys
from typing import Any

import jax


def loaded_nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_variable(value: Any) -> bool:
    return (nnx := loaded_nnx()) is not None and isinstance(value, nnx.Variable)


def is_module(value: Any) -> bool:
    """`Rngs` and optimizers count."""
    return (nnx := loaded_nnx()) is not None and isinstance(value, nnx.Pytree)


def is_node(value: Any) -> bool:
    """Whether it can be changed in place."""
    return is_module(value) or is_variable(value)


def without_variables(tree: Any) -> Any:
    """With each `Variable` replaced by its value."""
    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)
