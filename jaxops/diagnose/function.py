"""`diagnose`."""

import operator
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxops.amp.autocast import autocast
from jaxops.amp.regions import checked_patterns
from jaxops.base import validate
from jaxops.base.dtypes import FLOAT16
from jaxops.base.nnx_objects import without_variables
from jaxops.diagnose.eight_bits import examine_8_bits
from jaxops.diagnose.examination import DiagnoseOptions, Examination
from jaxops.diagnose.own_fault import own_fault
from jaxops.diagnose.progress import Progress
from jaxops.diagnose.report import Report
from jaxops.diagnose.subject import PureFunction
from jaxops.diagnose.summary import summary, with_8_bits
from jaxops.policy import compute_dtype
from jaxops.recipe import NO_UNIT, checked_recipe

_OPTIONS = ("level", "promote", "low", "full", "fuse", "full_scopes", "quantize", "half_scopes")


def _checked_argnums(argnums: Any) -> tuple[int, ...]:
    places = argnums if isinstance(argnums, tuple | list | range) else [argnums]
    if not places or not all(hasattr(place, "__index__") and not isinstance(place, bool) for place in places):
        raise TypeError(f"argnums must be an integer, or a tuple of them; got {argnums!r}")
    return tuple(map(operator.index, places))


def _as_text(pattern: re.Pattern[str]) -> str:
    """With its flags, so that it can go into JSON."""
    flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def diagnose(
    fn: Callable[..., Any],
    policy: Any,
    *,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    loss_scale: Any = 1.0,
    tolerance: float | None = None,
    progress: bool | None = None,
    **autocast_options: Any,
) -> Callable[..., Report]:
    """Returns a function that runs `fn` on a real batch, and reports where half precision breaks it.

    It compares the gradients under `autocast` with those in float32. If they differ, it finds the lines where
    overflow, underflow or rounding starts, chooses a loss scale and `full_scopes`, and runs again with them.
    The arguments are left as they were, Flax NNX modules included.

    Call it outside `jit`. It sees into loops, conditionals, `jax.checkpoint`, `shard_map`, derivative rules
    and jaxops' ops. Callbacks and prints in `fn` run several times.

    A value out of range is a finding only if it takes the error over the tolerance, or one parameter's over
    25%. So a mask's -inf is none. If the error is spread over the model, the verdict says that only float32
    helps. If near ties go the other way, as at a ReLU or in `top_k`, the model counts as healthy up to five
    times the tolerance. If a line casts to 16 bits itself, the verdict says to remove that cast.

    With `quantize`, it then runs the batch with only some layers in 8 bits, up to about forty times. Its
    findings include the layers that do the most harm, up to eight, and its `half_scopes` leave those out.

    XLA's excess precision is off, and jaxops' ops run in their XLA forms. So it sees roundings that your
    device may skip and another would make.

    Args:
        fn: Returns a scalar loss. It is traced as by `autocast`, and runs several times.
        policy: As for `autocast`.
        argnums: The arguments to differentiate: their floating-point arrays, or an NNX module's `Param`s.
        has_aux: Whether `fn` returns the pair of the loss and something else, which is ignored.
        loss_scale: The scale that you train with, as a number or one of jaxops' loss scales.
        tolerance: The relative error in the gradients up to which a model is healthy. By default 0.03 for
            float16, 0.06 for bfloat16, and 0.15 for 8 bits.
        progress: Whether to print a line on stderr for each run. By default it does after five seconds.
        **autocast_options: Those of `autocast`, such as `fuse` and `full_scopes`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> def loss(w, x):
        ...     return jnp.sum(x @ w) * 1e-9
        >>> report = jaxops.diagnose(loss, "c=f16")(jnp.ones((4, 2)), jnp.ones((3, 4)))
        >>> [(finding.kind, finding.direction) for finding in report.findings]
        [('underflow', 'backward')]
        >>> report.error, report.error_after < 0.001
        (1.0, True)
    """
    for name in autocast_options.keys() - set(_OPTIONS):
        raise TypeError(f"diagnose passes only {', '.join(_OPTIONS)} on to autocast; got {name!r}")
    options = {
        name: list(value) if isinstance(value, Iterable) and not isinstance(value, str | jax.Array) else value
        for name, value in autocast_options.items()
    }
    autocast(fn, policy, **options)  # It checks them.
    full_scopes = tuple(map(_as_text, checked_patterns(options.pop("full_scopes", ()))))
    half_scopes = tuple(map(_as_text, checked_patterns(options.pop("half_scopes", ()), "half_scopes")))
    quantize = options.pop("quantize", None)
    places, has_aux = _checked_argnums(argnums), validate.flag("has_aux", has_aux)
    progress = None if progress is None else validate.flag("progress", progress)
    scale = without_variables(getattr(loss_scale, "loss_scale", loss_scale))
    scale = validate.number("loss_scale", scale, "from 2**-126 to 2**127", 2.0**-126, 2.0**127)
    tolerances = 0.03 if compute_dtype(policy) == FLOAT16 else 0.06, 0.15
    if tolerance is not None:
        tolerances = (validate.number("tolerance", tolerance, "from 1e-4 to 0.9", 1e-4, 0.9),) * 2
    settings = DiagnoseOptions(
        policy, options, full_scopes, scale, tolerances[0], quantize, half_scopes, tolerances[1]
    )

    def report(*args: Any, **kwargs: Any) -> Report:
        subject, says = PureFunction.of(fn, args, kwargs, places, has_aux), Progress(progress)
        with jax.debug_nans(False), jax.debug_infs(False):  # Meeting them is the job.
            examination = Examination(subject, settings, says)
            trials = examination.trials
            if not trials.is_finite_in_float32:
                says("looking for the first inf or NaN")
                return summary(fn, trials, settings, own_fault(subject, trials.sites))
            outcome = examination.outcome()
            found = summary(fn, trials, settings, outcome)
            if not checked_recipe(quantize):
                return found
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", NO_UNIT, RuntimeWarning)
                return with_8_bits(fn, trials, settings, found, examine_8_bits(examination, outcome))

    return report
