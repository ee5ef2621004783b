"""The steps from a product to its statistics, if nothing else needs the logits."""

import dataclasses

from jaxops.fusion.patterns.cross_entropy.labels import Labels, OutOfRange
from jaxops.fusion.patterns.cross_entropy.steps import AtLabel, LossReader, Total
from jaxops.ir.axes import Layout, covered
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ir.softmax.reader import LARGEST, Combination, Form, Quantity

_PICKS = ("gather", "mul", "select_n", "dot_general", "reduce_sum")


@dataclasses.dataclass(frozen=True)
class Region:
    reader: LossReader
    steps: list[Equation]  # The product first.
    exits: dict[Var, Quantity]  # What the rest of the program takes.
    labels: Labels
    tokens: Layout  # Those of every exit.


def parts_of(terms: Combination) -> tuple[Combination, Combination]:
    """Those that every token has, and those that it has if its label is in range."""
    at_label = Combination({key.term: value for key, value in terms.items() if isinstance(key, AtLabel)})
    return Combination({key: value for key, value in terms.items() if not isinstance(key, AtLabel)}), at_label


def _labels_in(value: Quantity) -> list[Labels]:
    return [key.labels for key in value.terms if isinstance(key, AtLabel)]


def _tokens_of(value: Quantity) -> Layout:
    return value.tokens if isinstance(value, Total) else value.layout


def _why_no_exit(value: Quantity, labels: Labels, tokens: Layout) -> str | None:
    if value.is_large:
        return "the logits" if value.form is Form.SUM else "the exponentials of the logits"
    if value.form in (Form.EXP, Form.IS_FINITE):
        return "a sum of exponentials" if value.form is Form.EXP else "the largest logit"
    if any(each != labels for each in _labels_in(value)):
        return "the logits, for other labels"
    always, at_label = parts_of(value.terms)
    if LARGEST in always.plus(at_label) or (LARGEST in always and labels.out_of_range is OutOfRange.ZERO):
        return "the largest logit"
    own = _tokens_of(value)
    return (
        None
        if (covered(own.axes), own.picks) == (covered(tokens.axes), tokens.picks)
        else "the results of other tokens"
    )


def region_of(reader: LossReader) -> Region:
    """Raises UnlikeError."""
    graph, known = reader.graph, reader.known
    picked = next((value for value in known.values() if _labels_in(value)), None)
    if picked is None:
        at = next((eqn for eqn in reader.strangers if eqn.primitive.name in _PICKS), reader.total)
        raise UnlikeError(at, "nothing picks one integer label for each token, by a gather or a one-hot")
    labels, tokens = _labels_in(picked)[0], _tokens_of(picked)
    steps: list[Equation] = [graph.maker(var) for var in known]
    exits, kept, errors = {}, set(steps), []
    for eqn in reversed(steps):
        var = eqn.outvars[0]
        users, value = [user for user in graph.users(var) if user not in kept], known[var]
        if not users and var not in graph.outputs:
            continue
        if (what := _why_no_exit(value, labels, tokens)) is None:
            exits[var] = value
            continue
        why = f"{users[0].primitive.name} also needs {what}" if users else f"the function also returns {what}"
        errors.append(UnlikeError(users[0] if users else eqn, why))
        sources = [known[each] for each in variables(eqn.invars) if each in known]
        if not sources or any(source.is_large for source in sources):
            raise errors[-1 if value.is_large and value.form is Form.SUM else 0]
        kept.remove(eqn)  # It can run on what it takes.
    return Region(
        reader,
        [eqn for eqn in steps if eqn in kept],
        exits,
        labels,
        tokens.with_dims(filter(None, tokens.dims)),
    )
