"""`jaxops.nnx.autocast`: autocast for functions that change NNX modules."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops.amp.autocast import autocast as pure_autocast
from jaxops.amp.autocast import full_precision

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# A node's place in the graph, and the name of its attribute. A Variable has only its value.
Slot = tuple[int, str]
_DELETED = object()


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _as_tree(fn: Any) -> Any:
    """Brings out the modules that a method or a partial holds."""
    if inspect.ismethod(fn):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if isinstance(fn, functools.partial):
        return jax.tree_util.Partial(_call, _as_tree(fn.func), *fn.args, **fn.keywords)
    return fn


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _nodes(roots: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(roots, graph=True) if _is_node(node)]


def _slots(nodes: list[Any]) -> dict[Slot, Any]:
    return {
        (place, name): value
        for place, node in enumerate(nodes)
        for name, value in (
            {"": node.get_raw_value()} if isinstance(node, nnx.Variable) else vars(node)
        ).items()
    }


def _watch(nodes: list[Any]) -> Callable[[], dict[Slot, Any]]:
    """Returns a function that tells which slots have been written since."""
    flatten: Any = functools.partial(jax.tree.flatten, is_leaf=_is_node)
    before = {slot: flatten(value) for slot, value in _slots(nodes).items()}

    def is_unchanged(slot: Slot, value: Any) -> bool:
        (leaves, structure), (old_leaves, old_structure) = flatten(value), before[slot]
        return structure == old_structure and all(map(operator.is_, leaves, old_leaves))

    def changes() -> dict[Slot, Any]:
        now = dict.fromkeys(before, _DELETED) | _slots(nodes)
        return {
            slot: value for slot, value in now.items() if slot not in before or not is_unchanged(slot, value)
        }

    return changes


def _write(nodes: list[Any], changes: dict[Slot, Any]) -> None:
    for (place, name), value in changes.items():
        node = nodes[place]
        if isinstance(node, nnx.Variable) and node.ref:
            node.get_raw_value()[...] = value
        elif isinstance(node, nnx.Variable):
            node.set_raw_value(value)
        elif value is _DELETED:
            del vars(node)[name]
        else:
            vars(node)[name] = value


def _run_on_copies(graphdef: Any, state: Any, others: Any, rebuild: Callable[..., Any]) -> Any:
    roots = nnx.merge(graphdef, state, copy=True)
    nodes = _nodes(roots)
    # At O2 every input counts as half, and a running mean in bfloat16 would stop short of its target.
    with full_precision():
        for node in nodes:
            if isinstance(node, nnx.BatchStat):
                node.set_raw_value(jax.tree.map(jnp.copy, node.get_raw_value()))
    changes = _watch(nodes)
    fn, args, kwargs = rebuild(roots, others)
    return fn(*args, **kwargs), changes()


def autocast(fn: Callable[Arguments, Result], policy: Any, **options: Any) -> Callable[Arguments, Result]:
    """`jaxops.autocast` that keeps what `fn` does to modules, such as drawing keys and updating statistics.

    It works inside and outside `nnx.jit`, `nnx.grad` and NNX's other transforms.

    Args:
        fn: A function that takes its modules, `Rngs` and `Variable`s as arguments. A module, one of its
            methods, or a `functools.partial` that holds it will do too.
        policy: As in `jaxops.autocast`.
        **options: Those of `jaxops.autocast`, such as `level` and `fuse`.

    Returns:
        A function with `fn`'s arguments and results.

    Example:
        >>> import jaxops.nnx
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> _ = jaxops.nnx.autocast(norm, "c=bf16")(jnp.array([[2.0], [4.0]]))
        >>> norm.mean[...]
        Array([1.5], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module; got {fn!r}")
    run = pure_autocast(_run_on_copies, policy, **options)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((_as_tree(fn), args, kwargs), is_leaf=_is_node)
        roots = {place: leaf for place, leaf in enumerate(leaves) if _is_node(leaf)}
        others = {place: leaf for place, leaf in enumerate(leaves) if place not in roots}

        def rebuild(roots: dict[int, Any], others: dict[int, Any]) -> Any:
            return jax.tree.unflatten(structure, [leaf for _, leaf in sorted((roots | others).items())])

        with nnx.set_graph_mode(True):  # One graph of all the roots keeps what they share.
            graphdef, state = nnx.split(nnx.with_vars(roots, ref=False, hijax=False))
        result, changes = run(graphdef, state, others, rebuild)
        # Only what changed is written back, so a module that belongs to an outer trace can still be read.
        _write(_nodes(roots), changes)
        return result

    return wrapped
