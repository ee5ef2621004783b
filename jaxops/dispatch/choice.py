"""Chooses the kernel for a stage, and says why a better one wasn't used."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator

from jaxops.backends import devices
from jaxops.backends.stage import Avals, Kernel, Stage
from jaxops.backends.table import BACKENDS, EVERY_BACKEND, Backend
from jaxops.base.settings import Settings
from jaxops.base.tuning_file import Tuning
from jaxops.dispatch import tuned
from jaxops.dispatch.site import Site

_XLA = Kernel(lambda stage, operands: stage.xla(operands))
_XLA_ON_ACCELERATOR = Kernel(lambda stage, operands: stage.xla_on_accelerator(operands))
_XLA_ON_TPU = Kernel(lambda stage, operands: stage.xla_on_tpu(operands))


@dataclasses.dataclass(frozen=True)
class Choice:
    implementation: str = "xla"
    kernel: Kernel = _XLA
    why: str = ""
    is_partitioned: bool = False  # Whether the kernel takes one device's shards of an Auto mesh.


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"jaxops is using slower kernels because {message}", RuntimeWarning, stacklevel=1)


def _candidates(
    backend: Backend, stage: Stage, operands: Avals, settings: Settings, site: Site
) -> Iterator[Kernel | str]:
    """Each kernel that fits, or the reason why it doesn't, best first."""
    is_default = not settings.implementation
    if why := site.why_not_program(backend, stage, operands):
        yield why
        return
    kernels = backend.kernels(stage, settings.interpret)
    for kernel in kernels[settings.skipped_kernels :] or kernels:
        why = kernel.why_unsupported(stage, operands)
        if not why and (why := backend.why_not_installed()) and is_default:
            _warn_once(why)
        yield why or (is_default and kernel.why_slower(stage, operands)) or kernel


def _lacks_kernel(backend: Backend) -> str:
    return f"it has no {backend.implementation} kernel for {backend.platform}"


def _why_unproven(backend: Backend) -> str | None:
    if backend.is_proven:
        return None
    return f"{backend.implementation} runs only by name, or with a file from `python -m jaxops tune`"


def _tuned(tuning: Tuning, stage: Stage, operands: Avals, interpret: bool, site: Site) -> Choice | str:
    """Or why the file has no say."""
    if why := tuning.why_not_for(devices.description(site.platform)):
        warnings.warn(f"{why}. Run `python -m jaxops tune` again.", RuntimeWarning, stacklevel=1)
        return why
    offered = dict(tuned.offers(stage, operands, site, interpret))
    if not offered:
        return f"no kernel in {tuning.path} can run this"
    entry = tuned.nearest(tuning, tuned.TuningKey.of(stage, operands), offered)
    if entry is None:
        return f"{tuning.path} has timed nothing like this call"
    reasons = [f"{entry.winner} won in {tuning.path}"]
    for name in itertools.takewhile("xla".__ne__, tuned.ranking(entry)):
        offer = offered.get(name)
        if offer and not offer.why_unsupported:
            return Choice(offer.implementation, offer.kernel, "; ".join(reasons))
        reasons.append(f"{name} can't run here" + (f": {offer.why_unsupported}" if offer else ""))
    return Choice(why="; ".join(reasons))


def _default(stage: Stage, operands: Avals, settings: Settings, site: Site) -> Choice:
    here = [
        backend
        for backend in BACKENDS
        if backend.platform == site.platform and backend.is_opted_in() and backend.concerns(stage)
    ]
    if not here:
        return Choice(why=f"there are no kernels for {site.platform}")
    if site.exported:
        return Choice(why="an exported program must run without jaxops")
    if not any(backend.listed(stage) for backend in here):
        return Choice(
            why="; ".join(_lacks_kernel(each) for each in here if each.name not in stage.left_to_xla)
        )

    reasons: dict[str, None] = {}
    if settings.tuning:
        choice = _tuned(settings.tuning, stage, operands, settings.interpret, site)
        if isinstance(choice, Choice):
            return choice
        reasons[choice] = None
    for backend in (backend for backend in here if backend.listed(stage)):
        assumption = site.assumption_of(backend)
        why = site.why_not_hardware_of(backend) or _why_unproven(backend) or (site.lowering and assumption)
        for outcome in [why] if why else _candidates(backend, stage, operands, settings, site):
            if isinstance(outcome, Kernel):
                return Choice(
                    backend.implementation, outcome, "; ".join(filter(None, [*reasons, assumption]))
                )
            reasons[outcome] = None
    return Choice(why="; ".join(reasons))


def _named(stage: Stage, operands: Avals, settings: Settings, site: Site) -> Choice | str:
    """Or why there is none."""
    backends = [backend for backend in BACKENDS if backend.implementation == settings.implementation]
    backends.sort(key=lambda backend: not backend.listed(stage))
    is_interpreted = settings.interpret and backends[0].has_interpreter
    backend = next((each for each in backends if is_interpreted or each.platform == site.platform), None)
    if backend is None:
        platforms = " and ".join(sorted({each.platform for each in backends}))
        return f"it runs on {platforms}, and this program is for {site.platform}"
    if backend.name in stage.left_to_xla:
        return Choice()
    if not backend.listed(stage):
        return _lacks_kernel(backend)
    if not is_interpreted and (why := site.why_not_hardware_of(backend)):
        return why

    reasons: dict[str, None] = {}
    for outcome in _candidates(backend, stage, operands, settings, site):
        if isinstance(outcome, Kernel):
            return Choice(backend.implementation, outcome, "; ".join(reasons))
        reasons[outcome] = None
    return "; ".join(reasons)


def choose(stage: Stage, operands: Avals, settings: Settings, site: Site) -> Choice:
    """Raises if `settings` names an implementation that can't run the stage."""
    choice: Choice | str = Choice()
    if settings.implementation != "xla" and stage.left_to_xla != EVERY_BACKEND:
        choice = (_named if settings.implementation else _default)(stage, operands, settings, site)
    if isinstance(choice, str):
        raise ValueError(f"implementation={settings.implementation!r} can't run {stage.name}: {choice}")
    if choice.kernel.is_callback:
        return choice
    needs_shards = site.shards > 1 and (choice.kernel is not _XLA or stage.needs_shards)
    if needs_shards and not site.why_not_partitioned(stage, operands):
        choice = dataclasses.replace(choice, is_partitioned=True)
    # This comes first: an accelerator's kernel would have XLA add up parts that are already rounded.
    elif site.shards > 1:
        kernel = Kernel(lambda stage, operands: stage.xla_in_shards(operands, site.shards, site.platform))
        return dataclasses.replace(choice, kernel=kernel)
    if choice.kernel is _XLA and site.platform != "cpu":
        return dataclasses.replace(
            choice, kernel=_XLA_ON_TPU if site.platform == "tpu" else _XLA_ON_ACCELERATOR
        )
    return choice
