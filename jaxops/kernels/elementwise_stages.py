"""The stages of the elementwise ops. Axes count from the end, so that `vmap` can add leading ones."""

import dataclasses

from jaxops.kernels.stage import Avals, Stage


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedForward(Stage):
    """gate, up -> out"""

    name = "gated_forward"
    activation: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedBackward(Stage):
    """dout, gate, [up] -> any of dgate, dup"""

    name = "gated_backward"
    activation: str

    def reads(self, operand: str) -> bool:
        return operand != "up" or "dgate" in self.results


@dataclasses.dataclass(frozen=True, kw_only=True)
class GluForward(Stage):
    """x -> out"""

    name = "glu_forward"
    activation: str
    axis: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class GluBackward(Stage):
    """dout, x -> dx"""

    name = "glu_backward"
    activation: str
    axis: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArithmeticForward(Stage):
    """x, y -> out. All have the same rank."""

    xla_only = True
    op: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.op}_forward"

    def broadcasts(self, operand: str) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArithmeticBackward(Stage):
    """dout, [x], [y] -> any of dx, dy. All have the same rank."""

    op: str
    # The axes that each gradient is summed over. They stay, with size 1.
    dx_axes: tuple[int, ...]
    dy_axes: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.op}_backward"

    def summed_axes(self, result: str) -> tuple[int, ...]:
        return self.dx_axes if result == "dx" else self.dy_axes

    def reads(self, operand: str) -> bool:
        return operand == "dout" or any(operand in gradient_reads(self.op, result) for result in self.results)

    def shapes(self, operands: Avals) -> dict[str, tuple[int, ...]]:
        """Of the operands and the results."""
        axes = list(enumerate(operands["dout"].shape, -operands["dout"].ndim))
        return {name: operand.shape for name, operand in operands.items()} | {
            name: tuple(1 if axis in self.summed_axes(name) else size for axis, size in axes)
            for name in self.results
        }


def why_nothing_to_fuse(stage: ArithmeticBackward, operands: Avals) -> str | None:
    if len(stage.results) == 1 and not stage.summed_axes(*stage.results):
        return "XLA can fuse one gradient with no sum into its neighbours"
    return None


def gradient_reads(op: str, gradient: str) -> tuple[str, ...]:
    """The operands that a gradient of an arithmetic op depends on."""
    reads: dict[str, dict[str, tuple[str, ...]]] = {
        "multiply": {"dx": ("y",), "dy": ("x",)},
        "divide": {"dx": ("y",), "dy": ("x", "y")},
    }
    return reads[op][gradient] if op in reads else ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dropout(Stage):
    """x, key, threshold, scale, origin -> out. Its backward is itself.

    x is [*examples, *block], where the block is all or a shard of the array that the mask is defined on. Each
    example has two key words, a threshold, a scale, and the position of its block's first element.
    """

    name = "dropout"
    # The shape of the whole mask, with 1 along the axes that share it.
    mask_shape: tuple[int, ...]
