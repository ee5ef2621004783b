"""The user's function and batch, as a pure function of a list of arrays."""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from jaxops.amp.nnx_state import as_tree
from jaxops.base import compat
from jaxops.base.dtypes import FLOAT32, working_dtype
from jaxops.base.nnx_objects import is_variable, loaded_nnx
from jaxops.base.packed import is_packed
from jaxops.base.paths import path_name
from jaxops.base.settings import config
from jaxops.ir.jaxprs import Program, opened
from jaxops.ir.tracing import is_array
from jaxops.weights import dequantize_weights

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]
_LONGEST_DESCRIPTION = 300


class _Shown(str):
    __repr__ = str.__str__


def _described(tree: Any) -> str:
    """With its arrays as their types."""

    def short(leaf: Any) -> Any:
        return _Shown(f"{leaf.dtype}{list(leaf.shape)}") if is_array(leaf) else leaf

    return textwrap.shorten(repr(jax.tree.map(short, tree)), _LONGEST_DESCRIPTION)


def _is_loss(value: Any) -> bool:
    return is_array(value) and value.shape == () and jnp.issubdtype(value.dtype, jnp.floating)


def _loss_in(result: Any, has_aux: bool) -> Any:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not (is_pair and _is_loss(result[0])):
        raise TypeError(f"with has_aux=True, fn must return (a scalar loss, aux); got {_described(result)}")
    if not has_aux and not _is_loss(result):
        hint = ". If the second is not part of the loss, pass has_aux=True" * (
            is_pair and _is_loss(result[0])
        )
        raise TypeError(f"fn must return a scalar floating-point loss; got {_described(result)}{hint}")
    return result[0] if has_aux else result


def _argument_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[place] if place < len(names) else f"args[{place}]" for place in range(count)]


@dataclasses.dataclass(frozen=True)
class PureFunction:
    arrays: list[jax.Array]
    names: list[str]
    trained: list[int]  # The places of the arrays that are differentiated.
    rebuild: Callable[
        [Sequence[Any]], Any
    ]  # The function, its arguments and its keywords, with other arrays.
    has_aux: bool

    @classmethod
    def of(
        cls, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], argnums: Sequence[int], has_aux: bool
    ) -> "PureFunction":
        if not all(-len(args) <= place < len(args) for place in argnums):
            raise TypeError(f"argnums={argnums} needs more positional arguments; got {len(args)}")
        chosen, arguments = {place % len(args) for place in argnums}, _argument_names(fn, len(args))
        structure: Any
        inner: Any
        entries, structure = jax.tree.flatten_with_path(
            (as_tree(fn), tuple(args), kwargs), lambda node: is_variable(node) or is_packed(node)
        )
        # An NNX variable that two layers share stays one.
        keys = [id(leaf) if is_variable(leaf) else (place,) for place, (_, leaf) in enumerate(entries)]
        nodes: dict[Any, Any] = {}
        names, trained = [], []
        for key, ((part, *path), node) in zip(keys, entries, strict=True):
            if key in nodes:
                continue
            is_chosen = part.idx == 1 and path[0].idx in chosen
            prefix = ["fn"] if part.idx == 0 else [arguments[path.pop(0).idx]] if part.idx == 1 else []
            if is_variable(node):
                is_chosen &= isinstance(node, loaded_nnx().Param)
                node = loaded_nnx().with_vars(node, ref=False, hijax=False)
            nodes[key] = dequantize_weights(node)
            name = "/".join(
                [*prefix[: not (is_chosen and len(chosen) == 1 and path)], *filter(None, [path_name(path)])]
            )
            for leaf in jax.tree.leaves(node, is_packed):
                names.append(name)
                trained.append(
                    is_chosen and is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0
                )
        leaves, inner = jax.tree.flatten(list(nodes.values()))
        places = [place for place, leaf in enumerate(leaves) if is_array(leaf)]
        for leaf in leaves:
            if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
                raise TypeError(f"diagnose needs a real batch, outside jit, grad and vmap; got {leaf!r}")
        if not any(trained):
            received = _described([args[place] for place in argnums])
            raise TypeError(f"argnums={argnums} must choose some floating-point arrays; got {received}")

        def rebuild(arrays: Sequence[Any]) -> Any:
            replaced = dict(zip(places, arrays, strict=True))
            copies = inner.unflatten(replaced.get(place, leaf) for place, leaf in enumerate(leaves))
            by_key = dict(zip(nodes, copies, strict=True))
            return structure.unflatten(by_key[key] for key in keys)

        arrays = [jnp.asarray(leaves[place]) for place in places]
        differentiated = [index for index, place in enumerate(places) if trained[place]]
        return cls(arrays, [names[place] for place in places], differentiated, rebuild, has_aux)

    def _loss(self, transform: Transform, *arrays: Any) -> Any:
        fn, args, kwargs = self.rebuild(arrays)
        loss = _loss_in(transform(fn)(*args, **kwargs), self.has_aux)
        return jnp.asarray(loss, working_dtype(loss.dtype))

    def forward(self) -> Any:
        with compat.inspectable_calls():
            return jax.make_jaxpr(functools.partial(self._loss, lambda fn: fn))(*self.arrays)

    def gradient(self, transform: Transform = lambda fn: fn) -> Program:
        """From a loss scale and the arrays, to the loss and the scaled gradients."""

        def function(scale: Any, *arrays: Any) -> list[Any]:
            def loss(some: dict[int, Any]) -> Any:
                return self._loss(transform, *(some.get(i, array) for i, array in enumerate(arrays)))

            value, pull_back = jax.vjp(loss, {place: arrays[place] for place in self.trained})
            return [value, *pull_back(scale.astype(value.dtype))[0].values()]

        # Our kernels skip roundings that the XLA form of their op makes, as it does on other devices.
        with compat.inspectable_calls(), config(implementation="xla"):
            closed = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), FLOAT32), *self.arrays)
        live, _ = partial_eval.dce_jaxpr(opened(closed), [True] * len(closed.out_avals), instantiate=True)
        return Program(live.constvars, closed.consts, live.invars, live.eqns, live.outvars)
