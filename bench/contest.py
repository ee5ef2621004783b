"""Enters every contender for a case, checks their results, and times them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax

from bench import contenders, suites
from bench.checking import check
from bench.contenders import Entrant
from bench.limits import Limits
from bench.results import OURS, PLAIN, SAME_AS_DEFAULT, Result, Row
from jaxops.tuning.case import Case
from jaxops.tuning.timing import Timing, interleaved

_LONGEST_HOPELESS_SIDE = 256


@dataclasses.dataclass(frozen=True)
class Rules:
    seconds: float
    rounds: int
    calls: int  # Queued before each wait.
    implementations: Sequence[str]  # Entered by name, beside the default.
    torch_modes: Sequence[str]


class _NotEnteredError(Exception):
    pass


def _ours(row: Row, case: Case, inputs: Sequence[jax.Array], implementation: str | None) -> Entrant:
    fn = contenders.our_function(case, implementation)
    try:
        kernels = contenders.kernels(case, fn, inputs)
    except ValueError as error:
        if not str(error).startswith(f"implementation={implementation!r} can't run"):
            raise
        raise _NotEnteredError(str(error).partition(": ")[2]) from None
    if implementation is None:
        row.kernels.extend(kernels)
    elif OURS in row.results and _same_kernels(kernels, row.kernels):
        raise _NotEnteredError(SAME_AS_DEFAULT)
    return contenders.jax_entrant(
        case, fn, inputs, "+".join(sorted({name for _, name, _ in kernels})) or "xla"
    )


def _same_kernels(named: Sequence[tuple[str, str, str]], default: Sequence[tuple[str, str, str]]) -> bool:
    """With any reason but a plain win, the default has passed over the implementation's first kernel."""
    reasons = ["" if name == "xla" or why.startswith(f"{name} won in ") else why for _, name, why in default]
    return [(op, name, why) for (op, name, _), why in zip(default, reasons, strict=True)] == list(named)


def _smaller_torch(case: Case) -> Entrant:
    small = suites.case(
        case.group, case.dtype, tuple(min(side, _LONGEST_HOPELESS_SIDE) for side in case.shape)
    )
    return contenders.torch_entrant(small, small.inputs(), case.dtype)


def _entries(row: Row, case: Case, rules: Rules) -> Iterator[tuple[str, bool, Callable[[], Entrant]]]:
    """Each one's name, whether it is a peer, and how to build it."""
    inputs = case.inputs()
    for implementation in (None, *rules.implementations):
        yield implementation or OURS, False, functools.partial(_ours, row, case, inputs, implementation)
    yield PLAIN, True, functools.partial(contenders.jax_entrant, case, case.plain, inputs)

    suffixes = {case.dtype: ""}
    if rules.torch_modes and case.products and contenders.torch_device() == "cpu":
        suffixes.setdefault("float32", " in float32")  # On many CPUs it is faster than 16 bits.
        if not contenders.torch_can_multiply(case.dtype):
            yield "torch", True, functools.partial(_smaller_torch, case)
            del suffixes[case.dtype]
    for (dtype, suffix), mode in itertools.product(suffixes.items(), rules.torch_modes):
        build = functools.partial(contenders.torch_entrant, case, inputs, dtype, mode == "torch.compile")
        yield mode + suffix, True, build


def hold(case: Case, rules: Rules, limits: Limits) -> Row:
    """A contender that fails is reported and not timed, and the others go on."""
    row = Row(case.group, case.size, case.dtype, limits.seconds(case), [], {}, {}, {})
    entrants: dict[str, Entrant] = {}
    references: dict[str, list[jax.Array]] = {}
    for name, is_peer, build in _entries(row, case, rules):
        try:
            entrant = build()
            check(entrant, not is_peer, references)
        except _NotEnteredError as error:
            row.skipped[name] = str(error)
        except Exception as error:
            row.failed[name] = f"{type(error).__name__}: {error}"
        else:
            entrants[name], scaled_from = entrant, entrant.case.size * (entrant.case.size != case.size)
            row.results[name] = Result(
                Timing(0, 0), is_peer, entrant.ran, entrant.temporary_bytes, scaled_from
            )
    references.clear()

    runs = {name: functools.partial(entrant.run, rules.calls) for name, entrant in entrants.items()}
    for name, timing in interleaved(runs, rules.seconds, rules.rounds).items():
        scale = case.flops / entrants[name].case.flops if case.flops else 1
        timing = Timing(timing.median * scale / rules.calls, timing.spread)
        row.results[name] = dataclasses.replace(row.results[name], timing=timing)
    return row
