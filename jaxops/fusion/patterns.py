"""Replaces each largest pattern in a jaxpr with one equation."""

import dataclasses
import itertools
from typing import Any

from jax.extend.core import Primitive

from jaxops import jaxprs
from jaxops.amp.rules import Rules
from jaxops.dtypes import common_dtype
from jaxops.fusion.activations import Activation, Activations
from jaxops.fusion.dense import Dense, dense_layers, fits_our_ops
from jaxops.fusion.graph import Graph, Var, live_equations
from jaxops.jaxprs import Equation
from jaxops.settings import FULL_PRECISION_SCOPE

# Only the interpreter sees it. Its parameters are the pattern and the names of its operands.
fused_p = Primitive("jaxops_fused")


@dataclasses.dataclass(frozen=True)
class Gating:
    """`activation(gate) * up`"""

    activation: Activation
    up: Var


@dataclasses.dataclass(frozen=True)
class Mlp:
    activation: str
    gate: Dense
    up: Dense
    down: Dense


Pattern = Dense | Gating | Mlp


def _parameters(dense: Dense, suffix: str = "") -> dict[str, Var]:
    return {f"w{suffix}": dense.w} | ({} if dense.bias is None else {f"bias{suffix}": dense.bias})


def _operands(pattern: Pattern) -> dict[str, Var]:
    if isinstance(pattern, Gating):
        return {"gate": pattern.activation.z, "up": pattern.up}
    if isinstance(pattern, Dense):
        return {"x": pattern.x} | _parameters(pattern)
    gate, up, down = pattern.gate, pattern.up, pattern.down
    return {"x": gate.x} | _parameters(gate, "_gate") | _parameters(up, "_up") | _parameters(down, "_down")


def operand_dtype(dense: Dense) -> Any:
    return common_dtype(dense.x.aval.dtype, dense.w.aval.dtype)


class _Matcher:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self.graph, self.rules = graph, rules
        self.activations, self.layers = Activations(graph), dense_layers(graph)

    def gatings(self, var: Var) -> list[Gating]:
        product, found = self.graph.maker(var, "mul"), []
        if product is None or not var.aval.shape or not fits_our_ops(var, *product.invars):
            return []
        if any(
            (atom.aval.shape, atom.aval.dtype) != (var.aval.shape, var.aval.dtype) for atom in product.invars
        ):
            return []
        for activated, up in itertools.permutations(product.invars):
            activation = self.activations.by_output.get(activated)
            if activation is None or not self.graph.sole_user(activated):
                continue
            # z * sigmoid(1.702 * z) is no gating, but an activation that we don't have.
            if activation.z not in self.activations.functions_of(up):
                found.append(Gating(activation, up))
        return found

    def _is_one_block(self, gate: Dense, up: Dense, down: Dense) -> bool:
        return (
            self.graph.are_same(gate.x, up.x)
            and (gate.x_axes, gate.layout) == (up.x_axes, up.layout)
            and down.x_axes == gate.layout.feature_axes
            and len(down.x_axes) == 1
            and {operand_dtype(dense) for dense in (gate, up, down)} == {down.x.aval.dtype}
        )

    def mlp(self, var: Var) -> Mlp | None:
        for down in self.layers.get(var, []):
            if not any(hidden is down.x for hidden in down.product.invars):
                continue
            for gating in self.gatings(down.x) if self.graph.sole_user(down.x) else []:
                if not gating.activation.owns_z or not self.graph.sole_user(gating.up):
                    continue
                gates, ups = (self.layers.get(each, []) for each in (gating.activation.z, gating.up))
                for gate, up in itertools.product(gates, ups):
                    if self._is_one_block(gate, up, down):
                        return Mlp(gating.activation.name, gate, up, down)
        return None

    def pattern(self, var: Var) -> Pattern | None:
        fuses_mlps = "gated" not in self.rules.kept_apart
        if fuses_mlps and (mlp := self.mlp(var)):
            return mlp
        activation = self.activations.by_output.get(var)
        if activation and activation.owns_z and activation.z in self.layers:
            # A whole MLP is worth more than the activation after it.
            is_mlp = fuses_mlps and self.mlp(activation.z)
            dense = self.layers[activation.z][0]
            return None if is_mlp else dataclasses.replace(dense, activation=activation.name)
        if var in self.layers:
            return self.layers[var][0]
        return None if activation else next(iter(self.gatings(var)), None)

    def replace(self, eqn: Equation) -> Equation:
        pattern = self.pattern(eqn.outvars[0]) if len(eqn.outvars) == 1 else None
        if pattern is None:
            return eqn
        operands = _operands(pattern)
        params = {"pattern": pattern, "names": tuple(operands)}
        return eqn.replace(primitive=fused_p, invars=list(operands.values()), params=params)


def fused_equations(rules: Rules, jaxpr: Any) -> list[Equation]:
    def may_absorb(eqn: Equation) -> bool:
        is_opted_out = FULL_PRECISION_SCOPE in str(eqn.source_info.name_stack)
        return not is_opted_out and jaxprs.listed_name(eqn) not in rules.kept_apart

    graph = Graph(jaxpr, may_absorb)
    return live_equations(graph.equations, jaxpr.outvars, _Matcher(graph, rules).replace)
