"""Carries what a function does to Flax NNX modules out of the trace that autocast runs it in."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.base.nnx_objects import is_node, is_variable, loaded_nnx
from jaxops.base.settings import FULL_PRECISION_SCOPE

# Calls a function on arguments and keywords, by way of a trace.
Caller = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
# A node's place in the graph, and the name of its attribute. A Variable has only its value.
Slot = tuple[int, str]
_DELETED = object()


def as_tree(fn: Any) -> Any:
    """Brings out the modules that a method or a partial holds."""
    if inspect.ismethod(fn):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if isinstance(fn, functools.partial):
        return jax.tree_util.Partial(_call, as_tree(fn.func), fn.args, fn.keywords)
    return fn


def _call(fn: Any, first: Sequence[Any], keywords: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*first, *args, **keywords | kwargs)


def _nodes(roots: Any) -> list[Any]:
    return [node for _, node in loaded_nnx().iter_graph(roots, graph=True) if is_node(node)]


def _slots(nodes: list[Any]) -> dict[Slot, Any]:
    return {
        (place, name): value
        for place, node in enumerate(nodes)
        for name, value in ({"": node.get_raw_value()} if is_variable(node) else vars(node)).items()
    }


def _watch(nodes: list[Any]) -> Callable[[], dict[Slot, Any]]:
    """Returns a function that tells which slots have been written since."""
    flatten: Any = functools.partial(jax.tree.flatten, is_leaf=is_node)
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


def _write(node: Any, name: str, value: Any) -> None:
    if is_variable(node) and node.ref:
        node.get_raw_value()[...] = value
    elif is_variable(node):
        node.set_raw_value(value)
    elif value is _DELETED:
        del vars(node)[name]
    else:
        vars(node)[name] = value


def _run_on_copies(graphdef: Any, state: Any, others: Any, rebuild: Callable[..., Any]) -> Any:
    """The function's result, the slots that it wrote, and which of those it also returns."""
    nnx = loaded_nnx()
    roots = nnx.merge(graphdef, state, copy=True)
    nodes = _nodes(roots)
    # At O2 every input counts as half, and a running mean in bfloat16 would stop short of its target.
    with jax.named_scope(FULL_PRECISION_SCOPE):
        for node in nodes:
            if isinstance(node, nnx.BatchStat):
                node.set_raw_value(jax.tree.map(jnp.copy, node.get_raw_value()))
    watched = _watch(nodes)
    fn, args, kwargs = rebuild(roots, others)
    result = fn(*args, **kwargs)
    changes, outputs = watched(), set(map(id, jax.tree.leaves(result)))
    returned = (
        slot for slot, value in changes.items() if outputs.issuperset(map(id, jax.tree.leaves(value)))
    )
    return result, changes, frozenset(returned)


def run_keeping_state(run: Caller, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Leaves the modules, `Rngs` and `Variable`s of `fn` and its arguments as a plain call would."""
    if (nnx := loaded_nnx()) is None:
        return run(fn, args, kwargs)
    from flax.errors import TraceContextError

    structure: Any
    leaves, structure = jax.tree.flatten((as_tree(fn), args, kwargs), is_leaf=is_node)
    roots = {place: leaf for place, leaf in enumerate(leaves) if is_node(leaf)}
    # What else `fn` holds isn't traced, as it wouldn't be without a module.
    held = structure.children()[0].num_leaves
    others = {place: leaf for place, leaf in enumerate(leaves) if place >= held and place not in roots}

    def rebuild(roots: dict[int, Any], others: dict[int, Any]) -> Any:
        new = roots | others
        return structure.unflatten(new.get(place, leaf) for place, leaf in enumerate(leaves))

    try:
        if not roots:
            return run(fn, args, kwargs)
        with nnx.set_graph_mode(True):  # One graph of all the roots keeps what they share.
            graphdef, state = nnx.split(nnx.with_vars(roots, ref=False, hijax=False))
        result, changes, returned = run(_run_on_copies, (graphdef, state, others, rebuild), {})
    except TraceContextError as error:
        raise TraceContextError(
            f"{error}. jaxops.autocast can change a module that is an argument of "
            "the function, but not one that it closes over"
        ) from error

    # Only what changed is written back, so a module that belongs to an outer trace can still be read.
    nodes = _nodes(roots)
    for (place, name), value in changes.items():
        try:
            _write(nodes[place], name, value)
        except TraceContextError:
            if (place, name) not in returned:  # Otherwise the caller has the new value, and nothing is lost.
                raise
    return result
