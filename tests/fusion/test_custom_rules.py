"""The graph shows the inside of JAX's own `custom_jvp` functions, and no match takes only a part of one."""

import jax
import jax.numpy as jnp
import pytest

from jaxops.fusion.matcher import find_matches
from jaxops.fusion.pattern import Match, Pattern
from jaxops.ir.graph import Graph
from tests.constants import F32

SQUARE = jax.ShapeDtypeStruct((4, 4), F32)
FUNCTIONS = (jax.nn.softmax, jax.nn.softplus)


def graph_of(fn, functions=FUNCTIONS):
    return Graph(jax.make_jaxpr(fn)(SQUARE), functions)


def is_shut(graph):
    return [eqn.primitive.name for eqn in graph.equations] == ["custom_jvp_call"]


@pytest.mark.parametrize("fn", [*FUNCTIONS, lambda z: jax.nn.softmax(z, 0), jax.vmap(jax.nn.softmax)])
def test_jaxs_functions_are_laid_open(fn):
    names = {eqn.primitive.name for eqn in graph_of(fn).equations}
    assert "exp" in names and names.isdisjoint(("jit", "custom_jvp_call"))


def test_a_function_that_no_pattern_names_stays_shut():
    assert is_shut(graph_of(jax.nn.softplus, [jax.nn.relu]))


def test_softmax_with_its_rule_along_another_axis_stays_shut():
    @jax.custom_jvp
    def softmax(z):
        powers = jnp.exp(z - jnp.max(z, -1, initial=-jnp.inf, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    softmax.defjvp(lambda zs, dzs: (y := softmax(*zs), y * (dzs[0] - (y * dzs[0]).sum(0, keepdims=True))))
    assert is_shut(graph_of(softmax))


@pytest.mark.parametrize("primitive", ["exp", "select_n"], ids=["a middle step", "the last step"])
def test_a_part_of_a_function_with_a_rule_is_refused(primitive):
    def find(graph, end):
        if end.primitive.name == primitive:
            yield Match(
                steps=[end], operands=dict(enumerate(end.invars)), results={"out": end.outvars[0]}, run=None
            )

    found = find_matches(graph_of(jax.nn.softplus), [Pattern("part", find)], None, lambda *match: None)
    assert not found.matches and found.refused
    assert all("a part of a function that has a derivative rule" in each.miss.why for each in found.refused)
