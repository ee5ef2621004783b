"""Which leaves of the parameters and gradients an optimizer sees."""

import sys
from typing import Any

import jax

from jaxops.base.nnx_objects import is_variable
from jaxops.base.paths import chosen_paths, path_name
from jaxops.optim.weights import is_float


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        hint = ". For an nnx.Optimizer, use jaxops.nnx.apply_gradients" if hasattr(optimizer, "tx") else ""
        received = type(optimizer).__name__ if jax.tree.leaves(optimizer) != [optimizer] else repr(optimizer)
        raise TypeError(
            f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {received}{hint}"
        )


def _has_slow_weights(params: Any) -> bool:
    return isinstance(params, getattr(sys.modules.get("optax"), "LookaheadParams", ()))


def fast_part(params: Any) -> Any:
    """What has gradients: `optax.lookahead` keeps each parameter twice, and takes the fast one's."""
    return params.fast if _has_slow_weights(params) else params


def like_params(gradients: Any, params: Any) -> Any:
    is_single = _has_slow_weights(params) and not _has_slow_weights(gradients)
    return type(params)(gradients, gradients) if is_single else gradients


def trained_part(tree: Any, frozen: Any, *, must_match: bool = False) -> Any:
    """With None for frozen leaves, and for integers, keys and their `float0` gradients."""
    if _has_slow_weights(tree):
        return type(tree)(*(trained_part(part, frozen, must_match=must_match) for part in tree))
    # An nnx.Optimizer passes Variables to init and bare arrays to update. Both must get the same paths.
    entries, structure = jax.tree.flatten_with_path(tree, is_variable)
    floats = [path_name(keys) for keys, node in entries if any(map(is_float, jax.tree.leaves(node)))]
    trained = set(floats) - chosen_paths("frozen", frozen, floats, must_match)
    if must_match and floats and not trained:
        raise ValueError(f"frozen leaves nothing to train; the paths start with {floats[:8]}")

    def part(path: str, node: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf if path in trained and is_float(leaf) else None, node)

    return jax.tree.unflatten(structure, [part(path_name(keys), node) for keys, node in entries])
