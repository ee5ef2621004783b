"""What the dispatch layer and the kernels say to each other."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxops.backends.shards import AxisLabels, Shapes, Shards
from jaxops.base.dtypes import working_dtype

Arrays = dict[str, jax.Array]
Avals = Mapping[str, Any]  # Anything with a shape and a dtype.
Refs = dict[str, Any]  # Inside a Pallas kernel.
Shape = tuple[int, ...]
Run = Callable[["Stage", Arrays], Arrays]


class Batchable:
    """How `vmap` can fold a batch into an op or a stage, and a mesh can share its rows."""

    results: tuple[str, ...]
    # Whether a mesh axis that splits only what it needs whole splits its rows, so that no work is repeated.
    spreads_rows: ClassVar[bool] = False

    def batch_axis(self, name: str) -> int | None:
        """Where an operand or result can take one more batch dimension, if it can."""
        return 0

    def broadcasts(self, operand: str) -> bool:
        """Whether that dimension may have size 1 in an operand that the examples share."""
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Batchable, abc.ABC):
    """The static description of one kernel call, which maps named operands to named results."""

    name: ClassVar[str]
    # The package whose cpu.py, cuda.py and pallas.py list this stage's kernels. Any of them may be absent.
    family: ClassVar[str | None] = None
    # The back ends that could do no better than XLA, so that using XLA under their name is no fallback.
    left_to_xla: ClassVar[tuple[str, ...]] = ()
    # If it computes in a dtype that autocast chooses, the name in autocast's lists that decides which.
    listed_as: ClassVar[str | None] = None
    # Whether even its XLA kernels need each device's shard: to cut blocks from, or to take scales from.
    needs_shards: ClassVar[bool] = False
    # Whether its reference runs other stages, which `explain` then lists too.
    calls_ops: ClassVar[bool] = False
    result_dtypes: tuple[tuple[str, np.dtype], ...]

    @abc.abstractmethod
    def reference(self, operands: Arrays) -> Arrays:
        """The stage in plain JAX. It gives the shapes and the derivatives of every kernel."""

    def xla(self, operands: Arrays) -> Arrays:
        """The kernel of the "xla" implementation. It is never differentiated, so it may work in blocks."""
        return self.reference(operands)

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        """The same for whole arrays on a GPU or TPU, whose libraries sum in float32 whatever they store."""
        return self.xla(operands)

    def xla_on_tpu(self, operands: Arrays) -> Arrays:
        return self.xla_on_accelerator(operands)

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        """The same where XLA may split the arrays into this many shards, in a way that we can't see."""
        return self.xla(operands)

    def labels(self, shapes: Shapes) -> AxisLabels | None:
        """As in `Op.labels`. Without them, no kernel runs on an Auto mesh."""
        return None

    def for_sending(self, operands: Arrays) -> Arrays:
        """The operands, with those rounded already that devices may have to gather."""
        return operands

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        """On one device of an Auto mesh. Parts of a sum are added up before they are rounded."""
        dtypes = ((name, working_dtype(x) if shards.summed[name] else x) for name, x in self.result_dtypes)
        parts = run(dataclasses.replace(self, result_dtypes=tuple(dtypes)), operands)
        return {name: shards.total(name, parts[name]).astype(dtype) for name, dtype in self.result_dtypes}

    @property
    def results(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for name, _ in self.result_dtypes)

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        return dict(self.result_dtypes)

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype that `explain` counts the stage under."""
        return self.result_dtypes[0][1]

    @property
    def eight_bits(self) -> str:
        """The 8-bit formats that it multiplies in, if any, for `explain`."""
        return ""

    def all_dtypes(self, operands: Avals) -> set[np.dtype]:
        return {self.compute_dtype, *self.dtypes.values(), *(operand.dtype for operand in operands.values())}

    @property
    def form(self) -> str:
        """What else than its sizes and dtype sets its speed, such as an activation."""
        return ""

    def sizes(self, operands: Avals) -> tuple[int, ...]:
        """Those that a tuning file knows a call by. Here, the rows and columns of the largest operand."""
        shape = max((operand.shape for operand in operands.values()), key=math.prod)
        return math.prod(shape[:-1]), math.prod(shape[-1:])

    def reads(self, operand: str) -> bool:
        """Whether `results` depend on this operand."""
        return True

    def in_dtype(self, dtype: np.dtype) -> "Stage":
        """The stage as autocast runs it, if it is `listed_as` anything. Its results keep their dtypes."""
        return self

    def as_product(self, operands: Avals) -> tuple[Sequence[Any], Any] | None:
        """If checkpoint policies should see it as a `dot_general`, its operands and dimension numbers."""
        return None

    def remark(self, shards: int) -> str:
        """A cost for `explain` to point out. XLA may split the arrays into this many shards."""
        return ""

    def keeping(self, results: tuple[str, ...]) -> "Stage":
        """The stage that gives at least these results."""
        return dataclasses.replace(self, result_dtypes=tuple((name, self.dtypes[name]) for name in results))


Reason = Callable[[Any, Avals], str | None]


def no_reason(stage: Any, operands: Avals) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One way to run a stage. Each of the two reasons is None when it doesn't apply."""

    run: Callable[[Any, Arrays], Arrays]
    why_unsupported: Reason = no_reason
    # Only the default choice heeds this one.
    why_slower: Reason = no_reason
    # Whether it works only under JAX's default flags, and on arrays that don't say how they vary over a mesh.
    needs_plain_jax: bool = False
    # Whether it runs in a callback, which JAX gives whole arrays on an Auto mesh.
    is_callback: bool = False
    # Whether it can read "w" as a `QuantizedArray` with blocks along its rows. Others get it unpacked.
    unpacks_w: bool = False
