"""Autocast for one block of a tiled region, which is traced later, and at several sizes."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxops.amp.calls import Interpret
from jaxops.amp.plan import plan_of, planned
from jaxops.amp.requests import Origin
from jaxops.amp.rules import Rules
from jaxops.amp.uses import Use
from jaxops.amp.values import Role, Value
from jaxops.ir.jaxprs import Equation, Var, variables


@dataclasses.dataclass(frozen=True)
class BlockCaster:
    """See `fusion.pattern.Caster`. It has the whole program's plan for the operands and results."""

    interpret: Interpret
    rules: Rules
    roles: tuple[Role, ...]
    origins: tuple[Origin, ...]
    uses: tuple[Use, ...]
    rounded: tuple[str, ...]

    @classmethod
    def of(
        cls,
        interpret: Interpret,
        rules: Rules,
        inputs: Sequence[str],
        operands: Mapping[str, tuple[Var, Role]],
        steps: Sequence[Equation],
        results: Sequence[Var],
    ) -> "BlockCaster":
        origins, uses = collections.defaultdict[Var, Origin](Origin), dict[Var, Use]()
        read_exactly = set()
        for step in steps:
            plan = plan_of(step)
            uses.update(zip(step.outvars, plan.uses, strict=True))
            for var, origin, read in zip(step.invars, plan.origins, plan.reads, strict=True):
                for each in variables([var]):
                    # Or each block's part of an activation's gradient would be rounded.
                    origins[each] = origin._replace(follows_product=False)
                    if not read.only_feeds_products:
                        read_exactly.add(each)
        # A block's backward follows its forward at once, so its chains need no rule that recomputes them.
        return cls(
            interpret,
            dataclasses.replace(
                rules,
                recipe=None,
                is_inside_block=True,
                recomputes=False,
                is_in_loop=False,
                checkpoint_policy=None,
            ),
            tuple(operands[name][1] for name in inputs),
            tuple(origins[operands[name][0]] for name in inputs),
            tuple(uses[var] for var in results),
            tuple(name for name, (var, _) in operands.items() if var not in read_exactly),
        )

    def __call__(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        more = len(inputs) - len(self.roles)
        if self.rules.casts:
            jaxpr = planned(self.rules, jaxpr, [*self.origins, *[Origin()] * more], self.uses)
        values = list(map(Value, inputs, [*self.roles, *[Role.DATA] * more]))
        return [result.array for result in self.interpret(self.rules, jaxpr, values)]
