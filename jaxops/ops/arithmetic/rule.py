"""The forward and backward of arithmetic, and what it saves."""

import dataclasses

from jaxops.backends.stage import Arrays
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.arithmetic.stages import ArithmeticBackward, ArithmeticForward, gradient_reads


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic(Op):
    """Its operands have the same rank."""

    op: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.op

    @property
    def listed_as(self) -> str:  # type: ignore[override]
        return {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}[self.op]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        stage = ArithmeticForward(op=self.op, result_dtypes=(("out", self.out_dtype),))
        saved = {
            name: operands[name]
            for wanted in sorted(perturbed)
            for name in gradient_reads(self.op, f"d{wanted}")
        }
        return run(stage, operands), saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dout = cotangents["out"]

        def summed_axes(name: str) -> tuple[int, ...]:
            shape = wanted[name].shape if name in wanted else dout.shape
            return tuple(axis for axis in range(-dout.ndim, 0) if shape[axis] != dout.shape[axis])

        # A kernel would only copy these.
        unchanged = {
            name: dout
            for name in {"add": ("x", "y"), "subtract": ("x",)}.get(self.op, ())
            if name in wanted and (wanted[name].shape, wanted[name].dtype) == (dout.shape, dout.dtype)
        }
        dtypes = gradient_dtypes(wanted, tuple(name for name in ("x", "y") if name not in unchanged))
        if not dtypes:
            return unchanged
        stage = ArithmeticBackward(
            op=self.op, dx_axes=summed_axes("x"), dy_axes=summed_axes("y"), result_dtypes=dtypes
        )
        return unchanged | by_operand(run(stage, {"dout": dout, **saved}))

    def labels(self, shapes: Shapes) -> AxisLabels:
        labels = {
            name: tuple(None if size == 1 else axis for axis, size in enumerate(shapes[name]))
            for name in "xy"
        }
        # The larger operand stays where it is.
        order = sorted(labels, key=lambda name: labels[name].count(None))
        return {**{name: labels[name] for name in order}, "out": tuple(range(len(shapes["x"])))}

    def broadcasts(self, operand: str) -> bool:
        return True
