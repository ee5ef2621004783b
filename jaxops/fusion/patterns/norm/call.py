"""Runs a matched norm, in the layout of the program and the dtypes of autocast."""

import dataclasses
import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.pattern import Autocast
from jaxops.fusion.patterns.norm.polynomials import Polynomial
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import Layout
from jaxops.ir.terms import Bindings, Term
from jaxops.ops.norm.rule import Norm


def evaluated(polynomial: Polynomial, order: list[Term], known: Bindings, target: Layout) -> Array:
    """The order of the factors is fixed, since every process must build the same program."""
    terms = []
    for key, coefficient in polynomial.terms.items():
        powers = dict(key)
        factors: list[Any] = [term.evaluated(known, target) for term in order if term in powers]
        if len(polynomial.terms) == 1 and coefficient == 1 and list(powers.values()) == [1]:
            return factors[0]
        raised = (
            x.astype(FLOAT32) ** powers[term]
            for x, term in zip(factors, filter(powers.get, order), strict=True)
        )
        terms.append(
            functools.reduce(operator.mul, raised, jnp.full([1] * len(target.dims), coefficient, FLOAT32))
        )
    return functools.reduce(operator.add, terms)


@dataclasses.dataclass(frozen=True)
class NormCall:
    op: Norm  # In the dtypes of the program.
    x: Layout
    rows: Layout  # As the op has them, with the features last.
    out: Layout
    parameters: dict[str, Polynomial]  # Any of the scale, the bias and epsilon.
    later: dict[str, Polynomial]  # A scale and a bias that differ between rows.
    terms: list[Term]  # The symbols of all those.
    # Whether the program casts to float32 what it normalises, and a term of the residual sum.
    widens_input: bool
    widens_term: bool = False

    def _typed(self, autocast: Autocast, arrays: Arrays) -> Norm:
        op, inputs = self.op, [name for name in ("x", "residual") if name in arrays]
        if self.later:
            op = dataclasses.replace(op, out_dtype=FLOAT32, out_dtype_is_explicit=True)
        if not autocast.casts:
            return op
        total = FLOAT32 if self.widens_term else autocast.dtype("add", *inputs)
        if "residual" in arrays:
            op = dataclasses.replace(op, sum_dtype=total)
        if op.out_dtype_is_explicit:
            return op
        root = autocast.dtype("rsqrt", FLOAT32 if self.widens_input else total)
        return dataclasses.replace(
            op,
            out_dtype=autocast.dtype("mul", root, *autocast.floats),
            widens_out=autocast.has_wide_cotangent and op.out_dtype == FLOAT32,
        )

    def run(self, known: Bindings, autocast: Autocast, operands: Arrays) -> Arrays:
        arrays = {name: arranged(array, self.x, self.rows) for name, array in operands.items()}
        for name, polynomial in self.parameters.items():
            target = Layout(() if name == "epsilon" else self.rows.dims[-1:])
            vector = jnp.broadcast_to(evaluated(polynomial, self.terms, known, target), target.shape)
            arrays[name] = vector.astype(FLOAT32) if name == "epsilon" else vector
        results = autocast.apply(self._typed(autocast, arrays), arrays)
        for name, polynomial in self.later.items():
            other = evaluated(polynomial, self.terms, known, self.rows).astype(FLOAT32)
            results["out"] = results["out"] * other if name == "scale" else results["out"] + other
        if self.later and (self.op.out_dtype_is_explicit or not autocast.casts):
            results["out"] = results["out"].astype(self.op.out_dtype)
        return {
            name: arranged(result, self.rows, self.out if name == "out" else self.x)
            for name, result in results.items()
        }
