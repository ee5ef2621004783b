"""What `diagnose` returns."""

import dataclasses
import math
import os
from typing import Any

from jaxops.diagnose import plot, text


@dataclasses.dataclass(frozen=True)
class Finding:
    """A place where half precision starts to harm the gradients.

    Attributes:
        kind: "overflow", "underflow", "rounding", or "quantization" for a layer that 8 bits harm.
        direction: "forward" or "backward".
        source: Your own line, as "path/file.py:line".
        scope: The op's name stack, which holds `jax.named_scope` and Flax module names.
        op: The name of the op, as `explain` shows it.
        detail: What happens there, in words.
        error: The largest relative error that this alone makes in the gradients, or in one parameter's.
        steps: The step of each loop around it, outermost first and from 0. It is empty outside loops, or if
            many steps share the blame for a rounding.
        parameter: The path of the weight that the op multiplies by, if there is one.
        callers: Your lines that lead to `source`, innermost first.
        related: The other lines that go wrong for the same reason.
    """

    kind: str
    direction: str
    source: str
    scope: str
    op: str
    detail: str
    error: float
    steps: tuple[int, ...] = ()
    parameter: str = ""
    callers: tuple[str, ...] = ()
    related: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class OwnFault:
    """Where an inf or a NaN starts in float32. The fields are a `Finding`'s, and empty for an argument."""

    detail: str
    direction: str = ""
    source: str = ""
    scope: str = ""
    steps: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The error of one array's gradient, before and after the fix.

    If `is_noise`, float32 doesn't get that gradient right either, and its errors are ignored. That is so for
    one that should be zero, as a bias's before a batch norm.
    """

    name: str
    shape: tuple[int, ...]
    error: float
    error_after: float
    is_noise: bool = False


@dataclasses.dataclass(frozen=True)
class Range:
    """The sizes in float32 of all that one op rounds, forward (`values`) and backward (`gradients`).

    Each runs from the mean magnitude of the smallest array to the largest element of any, or is None if
    there are only zeros. Gradients include the loss scale that was examined. `blamed` has the directions of
    its findings.
    """

    name: str
    source: str
    scope: str
    values: tuple[float, float] | None
    gradients: tuple[float, float] | None
    blamed: tuple[str, ...] = ()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Prints as the verdict, the findings, the call to paste, and the parameters with the largest errors.

    An error is the norm of the difference from float32's gradient, over the norm of that gradient. It is inf
    if the run gave an inf or a NaN.

    Attributes:
        verdict: A sentence or two.
        is_healthy: Whether the model can train as it was examined.
        findings: A `Finding` for each cause, the worst first. What follows from a cause is left out.
        own_fault: An `OwnFault` if the loss or a gradient isn't finite even in float32, and otherwise None.
        loss_scale: A power of two that keeps the backward in range, with room to spare. It is 1 for bfloat16.
        full_scopes: Patterns for `autocast` that fix the rest, after any that you passed.
        half_scopes: Likewise, those that leave the harmed layers out of 8 bits.
        call: The code that applies them.
        error: That of all the gradients together, as examined.
        error_after: The same, from another run with `loss_scale` and those patterns.
        loss: The loss as examined.
        float32_loss: The loss in float32.
        parameters: A `Parameter` for each array that is differentiated.
        ranges: A `Range` for each op that rounds to 16 bits, in the order of the forward.
        dtype: The name of the compute dtype.
        examined_scale: The loss scale that was examined.
    """

    verdict: str
    is_healthy: bool
    findings: list[Finding]
    own_fault: OwnFault | None
    loss_scale: float
    full_scopes: list[str]
    half_scopes: list[str]
    call: str
    error: float
    error_after: float
    loss: float
    float32_loss: float
    parameters: list[Parameter]
    ranges: list[Range]
    dtype: str
    examined_scale: float

    def __repr__(self) -> str:
        return text.screen(self)

    def table(self) -> str:
        """Every parameter's gradient error, before and after the fix."""
        return text.table(self.parameters)

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON, in which an inf or a NaN is None."""
        return _plain(dataclasses.asdict(self))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws `ranges` against the dtype's limits, in the suffix's format. Needs matplotlib."""
        plot.save(self, path)
