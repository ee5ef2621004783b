"""The forward and backward of `gated_mlp`, made of the stages of `linear` and `gated`."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from jax import Array, lax

from jaxops.backends.stage import Arrays, Avals
from jaxops.base.dtypes import working_dtype
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted
from jaxops.dispatch.sharding import summed_over, varying_axes
from jaxops.ops.gated.stages import GatedBackward, GatedForward
from jaxops.ops.linear.layer import Layer, matrix_sizes
from jaxops.ops.linear.quantized import SAVED_LEVELS, backward_stage, forward_stage, saved_input
from jaxops.ops.linear.stages import LinearForward
from jaxops.recipe import Recipe

PROJECTIONS = ("gate", "up", "down")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedMlp(Op):
    """Its operands are x, and each projection's weight and optional bias: w_gate, bias_gate and so on."""

    name = "gated_mlp"
    listed_as = "linear"
    multiplies = is_saved_as_product = takes_packed = True
    activation: str
    gate: Layer
    up: Layer
    down: Layer
    # The mesh axes over which x's features are sharded.
    feature_axes: tuple[Any, ...] = ()
    # Whether the two terms of x's gradient are rounded before their sum, as autocast's products would be.
    rounds_dx_terms: bool = False

    def _stage(self, projection: str, dtype: Any) -> LinearForward:
        return forward_stage(getattr(self, projection), (("out", dtype),))

    def _project(self, run: Run, projection: str, x: Array, operands: Arrays) -> Array:
        is_last, compute = projection == "down", self.down.compute_dtype
        inputs, bias = {"x": x, "w": operands[f"w_{projection}"]}, operands.get(f"bias_{projection}")
        # Rounded with a sizeable bias, the gate would lose digits of its product that the activation needs.
        dtype = working_dtype(compute) if projection == "gate" and bias is not None else compute
        stage = self._stage(projection, self.out_dtype if is_last else dtype)
        if is_last or not self.feature_axes:
            return run(stage, inputs if bias is None else inputs | {"bias": bias})["out"]
        part = run(stage.unrounded(), inputs)["out"]
        return stage.epilogue(lax.psum(part, self.feature_axes), bias)["out"]

    def _gated(self, run: Run, gate: Array, up: Array) -> Array:
        stage = GatedForward(activation=self.activation, result_dtypes=(("out", self.down.compute_dtype),))
        return run(stage, {"gate": gate, "up": up})["out"]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        # The products round x anyway, so the smaller copy is the one to save.
        x = operands["x"].astype(self.gate.compute_dtype) if perturbed else operands["x"]
        gate, up = (self.named(name, self._project(run, name, x, operands)) for name in ("gate", "up"))
        hidden = self._gated(run, gate, up)
        results = {"out": self._project(run, "down", hidden, operands)}

        if perturbed <= {"w_down", "bias_down"}:
            return results, {"hidden": hidden}
        saved = {"gate": gate, "up": up, "w_down": operands["w_down"]}
        if perturbed & {"w_gate", "w_up"}:
            is_shared = self.gate.formats("dw") == self.up.formats("dw")
            saved |= saved_input(run, self.gate, x) if is_shared else {"x": x}
        if "x" in perturbed:
            saved |= {name: operands[name] for name in ("w_gate", "w_up")}
        return results, saved

    def _pull_back(
        self, run: Run, projection: str, operands: Arrays, wanted: Wanted, dx_dtype: Any = None
    ) -> Arrays:
        """The wanted gradients of one projection's parameters and, given a dtype, its input's as "x"."""
        names = {"dx": "x", "dw": f"w_{projection}", "dbias": f"bias_{projection}"}
        dtypes = {} if dx_dtype is None else {"dx": dx_dtype}
        dtypes |= {key: wanted[names[key]].dtype for key in ("dw", "dbias") if names[key] in wanted}
        if not dtypes:
            return {}
        stage = backward_stage(getattr(self, projection), tuple(dtypes.items()))
        return {names[key]: gradient for key, gradient in run(stage, operands).items()}

    def _through_gate(self, run: Run, saved: Arrays, dout: Array) -> tuple[Array, Arrays]:
        """The recomputed hidden activations, and the gradients of the two projections."""
        compute = self.down.compute_dtype
        across = varying_axes(dout, saved["w_down"]) - varying_axes(saved["gate"], saved["up"])
        dtype = working_dtype(compute) if across else compute
        part = self._pull_back(run, "down", {"dout": dout, "w": saved["w_down"]}, {}, dtype)["x"]
        dhidden = summed_over(part, across).astype(compute)

        # XLA must neither reuse the forward's hidden nor recompute it early, or it stays in memory. The CPU
        # back end of JAX 0.10 drops barriers, so hidden also comes from a kernel that needs dhidden: with
        # up and dhidden swapped, the backward stage gives the same dgate, and hidden in place of dup.
        gate, up, dhidden = lax.optimization_barrier((saved["gate"], saved["up"], dhidden))
        stage = GatedBackward(
            activation=self.activation, result_dtypes=(("dgate", compute), ("dup", compute))
        )
        swapped = run(stage, {"dout": up, "gate": gate, "up": dhidden})
        return swapped["dup"], {"gate": swapped["dgate"], "up": self._gated(run, gate, dhidden)}

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dout = cotangents["out"]
        hidden, douts = (saved["hidden"], {}) if "hidden" in saved else self._through_gate(run, saved, dout)
        gradients = self._pull_back(run, "down", {"dout": dout, "x": hidden}, wanted)
        compute, dx_terms = self.gate.compute_dtype, []
        dx_dtype = None if "x" not in wanted else compute if self.rounds_dx_terms else working_dtype(compute)
        for name, dprojection in douts.items():
            names = {key: key for key in ("x", *SAVED_LEVELS)} | {"w": f"w_{name}"}
            operands = {key: saved[kept] for key, kept in names.items() if kept in saved}
            gradients |= self._pull_back(run, name, {"dout": dprojection, **operands}, wanted, dx_dtype)
            dx_terms += [gradients.pop("x").astype(working_dtype(compute))] if "x" in wanted else []
        return gradients | {"x": lax.add(*dx_terms)} if dx_terms else gradients

    def in_dtype(self, dtype: Any) -> Op:
        layers = {name: getattr(self, name).in_dtype(dtype) for name in PROJECTIONS}
        return Op.in_dtype(dataclasses.replace(self, **layers), dtype)

    def dense_sizes(self, operands: Avals) -> tuple[Any, ...]:
        *rows, k = operands["x"].shape
        return math.prod(rows), k, *matrix_sizes(self.down, {"w": operands["w_down"]})[1:]

    def with_recipe(self, recipe: Recipe) -> Op:
        layers = {name: getattr(self, name).with_recipe(recipe) for name in PROJECTIONS}
        return dataclasses.replace(self, **layers)

    @property
    def asks_for_precision(self) -> bool:
        return self.down.asks_for_precision

    @property
    def summed_mesh_axes(self) -> tuple[Any, ...]:
        return self.feature_axes

    @property
    def compute_dtype(self) -> Any:
        return self.down.compute_dtype

    def rounds(self, operand: str) -> bool:
        return not operand.startswith("bias")

    def labels(self, shapes: Shapes) -> AxisLabels:
        rows = tuple(range(len(shapes["x"]) - 1))
        labels: dict[str, tuple[Hashable, ...]] = {"x": (*rows, "k"), "out": (*rows, "n")}
        for name, axes in zip(PROJECTIONS, [("k", "h"), ("k", "h"), ("h", "n")], strict=True):
            labels[f"w_{name}"] = axes[::-1] if getattr(self, name).transpose_w else axes
            labels[f"bias_{name}"] = axes[1:]
        return labels

    def batch_axis(self, name: str) -> int | None:
        return 0 if name in ("x", "out") else None

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        op = dataclasses.replace(self, feature_axes=mesh_axes.get("k", ()))
        if "h" not in mesh_axes:
            return call(op, operands)
        # Each device has a part of every output. The last bias and the rounding wait for the whole.
        op = dataclasses.replace(
            op,
            down=dataclasses.replace(self.down, may_round=False),
            out_dtype=working_dtype(self.down.compute_dtype),
            out_dtype_is_explicit=True,
            rounds_dx_terms=False,
        )
        part = call(op, {name: array for name, array in operands.items() if name != "bias_down"})["out"]
        return self._stage("down", self.out_dtype).epilogue(
            lax.psum(part, mesh_axes["h"]), operands.get("bias_down")
        )
