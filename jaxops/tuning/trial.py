"""One op at one size: compiles each pass with each kernel, compares the results, and times them."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import partial_eval

from jaxops.backends.devices import default_platform
from jaxops.base.settings import Settings, using_kernel
from jaxops.base.tuning_file import Entry
from jaxops.dispatch.choice import choose
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.site import Site
from jaxops.dispatch.tuned import Candidate, TuningKey, offers
from jaxops.ir.walk import walk
from jaxops.tuning.case import Case
from jaxops.tuning.passes import passes_of
from jaxops.tuning.timing import in_order, interleaved, queued_calls

# A kernel must beat the built-in choice by this factor and by this time, or noise would decide.
_MARGIN, _CPU_JITTER_SECONDS, _QUEUED_JITTER_SECONDS = 1.03, 10e-6, 2.5e-6
# Each timing's least length. One that would overrule the built-in choice is taken again, for longer.
_SECONDS, _ROUNDS, _LONGER = 0.1, 4, 5

_Pairing = tuple[str, ...]  # A kernel for each of an op's stages.


def here() -> Site:
    return Site(default_platform(), lowering=True)


@dataclasses.dataclass
class _TimedStage:
    key: TuningKey
    offered: dict[str, Candidate]  # Those that can run it.
    built_in: str
    passes: list[int]  # 0 for the forward, and 1 for the backward.


def kernel_calls(jaxpr: Any) -> Iterator[Any]:
    return (eqn for eqn, _ in walk(jaxpr) if eqn.primitive is kernel_p)


def _plus(arrays: Sequence[Array], stream: Array) -> list[Array]:
    return [arrays[0] + stream, *arrays[1:]]


class Trial:
    """Each pass is a function of `Case.inputs`, the keywords, two residual streams, and what is kept."""

    def __init__(self, case: Case) -> None:
        self.case, self.count = case, len(case.sample.operands)
        self._programs: dict[str, list[Any]] = {}
        self.stages: dict[str, _TimedStage] = {}
        for index, traced in enumerate(self._traced("xla")):
            jaxpr = traced.jaxpr.jaxpr
            for eqn in kernel_calls(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]):
                self._note(index, eqn)

    def _note(self, index: int, eqn: Any) -> None:
        stage, site = eqn.params["call"].stage, here()
        operands = dict(zip(eqn.params["call"].names, (var.aval for var in eqn.invars), strict=True))
        offered = {name: offer for name, offer in offers(stage, operands, site) if not offer.why_unsupported}
        if offered and stage.name not in self.stages:
            built_in = choose(stage, operands, Settings(), site).implementation
            name = next(
                (n for n, o in offered.items() if o.implementation == built_in and not o.is_doubted), "xla"
            )
            self.stages[stage.name] = _TimedStage(TuningKey.of(stage, operands), offered, name, [])
        if offered:
            self.stages[stage.name].passes.append(index)

    def _traced(self, kernel: str) -> list[Any]:
        case, count, benchmark = self.case, self.count, self.case.benchmark
        types = [*case.sample.types, *case.spec.result_types(case.sample)]
        given = types, case.keywords(), [types[count], types[0]]
        with using_kernel(kernel):
            passes = passes_of(case.ours, (types[:count], given[1]))

            def forward(inputs: Any, keywords: Any, streams: Any) -> Any:
                results, kept = passes.forward((inputs[:count], keywords))
                return _plus(results, streams[0]) if benchmark.joins_stream else results, kept

            def backward(inputs: Any, keywords: Any, streams: Any, kept: Any) -> Any:
                gradients = passes.backward((inputs[:count], keywords), kept, inputs[count:])
                again = [case.ours(*inputs[:count], **keywords)] if benchmark.is_recomputed else []
                return (_plus(gradients, streams[1]) if benchmark.joins_stream else gradients) + again

            first = jax.jit(forward).trace(*given)
            return [first, jax.jit(backward).trace(*given, first.out_info[1])]

    @property
    def kernels(self) -> list[str]:
        """Other than XLA's."""
        return list(dict.fromkeys(name for stage in self.stages.values() for name in stage.offered))

    def compile(self, kernel: str) -> None:
        """Only the passes in which it has a stage. The others are XLA's."""
        wanted = {i for stage in self.stages.values() if kernel in stage.offered for i in stage.passes}
        self._programs[kernel] = [
            traced.lower().compile() if kernel == "xla" or index in wanted else None
            for index, traced in enumerate(self._traced(kernel))
        ]

    def run(self, kernels: Collection[str]) -> tuple[list[Entry], dict[str, str]]:
        """Times XLA and these. Returns the entries, and why any kernel was left out of them."""
        inputs, programs = self.case.inputs(), self._programs
        given = inputs, self.case.keywords(), [jnp.copy(inputs[self.count]), jnp.copy(inputs[0])]

        def step(forward: str, backward: str) -> Any:
            results, kept = in_order(programs[forward][0](*given))
            return results, programs[backward][1](*given, kept)

        # What two forwards keep may differ, as attention's remainder does. So it is judged by its gradients.
        failures: dict[str, str] = {}
        for index in range(2):
            pairs = {name: (name, "xla") if index == 0 else ("xla", name) for name in ("xla", *kernels)}
            failures |= _disagreements(
                {
                    name: functools.partial(step, *pair)
                    for name, pair in pairs.items()
                    if programs[name][index]
                }
            )
        entries = _entries(list(self.stages.values()), {"xla", *kernels} - set(failures), step)
        programs.clear()
        return entries, failures


@jax.jit
def _distance(results: Any, wanted: Any) -> Array:
    """Norm-wise, of the array that is farthest."""
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True)
    wide = [(a.astype(float), b.astype(float)) for a, b in pairs if jnp.issubdtype(a.dtype, jnp.floating)]
    return jnp.stack([jnp.linalg.norm(a - b) / (jnp.linalg.norm(b) + 1e-20) for a, b in wide]).max()


def _disagreements(calls: Mapping[str, Callable[[], Any]]) -> dict[str, str]:
    """The check against float64 can't afford these sizes, and some faults show only here."""
    wanted, failures = calls["xla"](), {}
    for name in list(calls)[1:]:
        try:
            distance = float(_distance(calls[name](), wanted))
        except jax.errors.JaxRuntimeError as error:
            failures[name] = str(error)
        else:
            if not distance <= 4 * jnp.finfo(jnp.bfloat16).eps:
                failures[name] = f"it differs from XLA by {distance:.1e}"
    return failures


def _timed(steps: Mapping[_Pairing, Callable[[], Any]], length: int = 1) -> dict[_Pairing, float]:
    queued = queued_calls()

    def repeat(step: Callable[[], Any]) -> None:
        for _ in range(queued - 1):
            step()
        jax.block_until_ready(step())

    runs = {name: functools.partial(repeat, step) for name, step in steps.items()}
    # The first call after a rival's can be a third slower, so a timing that can overrule leaves it out.
    before = operator.call if length > 1 else lambda run: None
    timings = interleaved(runs, length * _SECONDS, length * _ROUNDS, before)
    return {name: timing.median / queued for name, timing in timings.items()}


def _challengers(seconds: Mapping[_Pairing, float], built_in: _Pairing) -> list[_Pairing]:
    jitter = _CPU_JITTER_SECONDS if queued_calls() == 1 else _QUEUED_JITTER_SECONDS
    to_beat = min(seconds[built_in] / _MARGIN, seconds[built_in] - jitter)
    return [pairing for pairing in seconds if seconds[pairing] < to_beat]


def _contest(
    steps: Mapping[_Pairing, Callable[[], Any]], built_in: _Pairing
) -> tuple[_Pairing, dict[_Pairing, float]]:
    """The winner, and each pairing's time."""
    seconds = _timed(steps)
    if not (challengers := _challengers(seconds, built_in)):
        return built_in, seconds
    final = _timed({pairing: steps[pairing] for pairing in (built_in, *challengers)}, _LONGER)
    drift = final[built_in] / seconds[built_in]
    won = min(_challengers(final, built_in), key=final.__getitem__, default=built_in)
    return won, {pairing: final.get(pairing, drift * first) for pairing, first in seconds.items()}


def _by_pass(stages: Sequence[_TimedStage], pairing: _Pairing) -> list[str]:
    """A backward that repeats its forward runs both with the backward's kernel."""
    kernels = {index: name for stage, name in zip(stages, pairing, strict=True) for index in stage.passes}
    return [kernels.get(index, "xla") for index in (0, 1)]


def _entries(
    stages: Sequence[_TimedStage], sound: Collection[str], step: Callable[[str, str], Any]
) -> list[Entry]:
    """Both passes run in every pairing: which forward is best depends on the backward that follows it."""
    choices = [[name for name in ("xla", *stage.offered) if name in sound] for stage in stages]
    steps = {each: functools.partial(step, *_by_pass(stages, each)) for each in itertools.product(*choices)}
    built_in = tuple(stage.built_in if stage.built_in in sound else "xla" for stage in stages)
    won, seconds = _contest(steps, built_in)
    return [
        Entry(
            *stage.key,
            won[i],
            {name: float(f"{seconds[*won[:i], name, *won[i + 1 :]]:.4g}") for name in names},
            [name for name in names[1:] if stage.offered[name].is_doubted],
        )
        for i, (stage, names) in enumerate(zip(stages, choices, strict=True))
    ]
