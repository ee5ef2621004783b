"""The stages of a tiled function."""

import dataclasses
import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, Shards
from jaxops.backends.stage import Arrays, Run, Stage
from jaxops.backends.table import EVERY_BACKEND
from jaxops.base.dtypes import FLOAT32, FLOATS, working_dtype
from jaxops.dispatch.sharding import varying_along, varying_axes
from jaxops.ir import jaxprs
from jaxops.ops.tiled import extremes
from jaxops.ops.tiled.blocks import in_blocks, of_blocks, tiling_for
from jaxops.ops.tiled.passes import in_passes
from jaxops.ops.tiled.products import laid_open
from jaxops.ops.tiled.work import Rowwise, positions_of, ties_of


def wide(dtype: np.dtype) -> np.dtype:
    return working_dtype(dtype) if dtype in FLOATS else dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledStage(Stage):
    """operands, [cotangents] -> any of the results, their ties, and the operands' gradients

    The cotangent or gradient of x is "dx". Without cotangents, the gradients are those of the `total`.
    """

    left_to_xla = EVERY_BACKEND
    needs_shards = calls_ops = spreads_rows = True
    work: Rowwise
    perturbed: tuple[str, ...]
    recomputes: bool  # Whether a forward and a backward both run the function.

    @property
    def compute_dtype(self) -> np.dtype:
        return self.work.compute_dtype

    def batch_axis(self, name: str) -> None:
        return None

    def labels(self, shapes: Shapes) -> AxisLabels:
        return {name: axes for name, axes in self.work.labels.items() if name in (*shapes, *self.results)}

    def for_sending(self, operands: Arrays) -> Arrays:
        return operands | {name: operands[name].astype(self.compute_dtype) for name in self.work.rounded}

    def _of_block(self, results: Collection[str], block: Arrays) -> Arrays:
        work, axes = self.work, varying_axes(*block.values())
        # Otherwise each block's gradients would be summed across devices.
        block = {name: varying_along(array, axes) for name, array in block.items()}
        cotangents = {name: block.pop(f"d{name}") for name, _ in work.dtypes if f"d{name}" in block}
        has_gradients = any(f"d{name}" in results for name in self.perturbed)
        seeds = (list(cotangents) or [work.total or ""]) if has_gradients else []

        def seeded(varied: Arrays) -> tuple[list[Array], Arrays]:
            found = work.compute(block | varied)
            return [found[name] for name in seeds], found

        # Even for the results alone, since a `custom_vjp` may give others when it is differentiated.
        varied = {name: block[name].astype(wide(block[name].dtype)) for name in self.perturbed}
        outputs, pull_back, found = jax.vjp(seeded, varied, has_aux=True)
        if has_gradients:
            given = (cotangents.get(name, jnp.ones(())) for name in seeds)
            (gradients,) = pull_back(
                [varying_along(x.astype(out.dtype), axes) for x, out in zip(given, outputs, strict=True)]
            )
            found |= {f"d{name}": gradient for name, gradient in gradients.items()}
        dtypes = {name: dtype for name, dtype in self.result_dtypes if not work.lacks(name)}
        return {
            name: varying_along(found[name].astype(dtypes.get(name, wide(found[name].dtype))), axes)
            for name in results
        }

    def _added_to(self, platform: str, results: Collection[str], block: Arrays, sums: Arrays) -> Arrays:
        def function(block: Arrays, sums: Arrays) -> Arrays:
            found = self._of_block(results, block)
            return found | {name: lax.add(earlier, found[name]) for name, earlier in sums.items()}

        jaxpr, types = jax.make_jaxpr(function, return_shape=True)(block, sums)
        program, inputs = laid_open(jaxpr, platform != "cpu"), jax.tree.leaves((block, sums))
        rows = math.prod(len(block[positions_of(axis)]) for axis in range(self.work.axes))
        if platform == "cpu":
            return jax.tree.unflatten(
                jax.tree.structure(types), jaxprs.evaluate(program, inputs, jaxprs.bind)
            )
        return jax.tree.unflatten(
            jax.tree.structure(types), in_passes(program, rows * self.work.width // 2, inputs)
        )

    def _in_blocks(self, platform: str, operands: Arrays) -> Arrays:
        work, shapes = self.work, {name: operand.shape for name, operand in operands.items()}
        tiling = tiling_for(work, shapes, platform, self.recomputes)
        # Each block has its own extremes, and its own cotangents for them, along leading dimensions.
        leading = {name: len(work.lacks(name)) for each in work.extremes for name in _kin(each)}
        labels = {
            name: (*map(of_blocks, work.lacks(name) if name in leading else ()), *own)
            for name, own in work.labels.items()
        }

        def run(results: Collection[str], operands: Arrays) -> Arrays:
            def of_block(block: Arrays, sums: Arrays) -> Arrays:
                plain = {name: lax.squeeze(x, range(leading.get(name, 0))) for name, x in block.items()}
                found = self._added_to(platform, results, plain, sums)
                return {name: lax.expand_dims(x, range(leading.get(name, 0))) for name, x in found.items()}

            return in_blocks(of_block, tiling, labels, operands)

        def join(name: str, parts: Array, ties: Array) -> extremes.Extreme:
            return extremes.of_blocks(work.extremes[name], parts, ties, leading[name])

        return self._joining_extremes(run, join, operands)

    def _joining_extremes(
        self,
        run: Callable[[Collection[str], Arrays], Arrays],
        join: Callable[[str, Array, Array], extremes.Extreme],
        operands: Arrays,
    ) -> Arrays:
        """`run` gives each part's extremes, and takes each part's share of their cotangents.

        Two runs may differ in a last bit, so the second never looks for the first one's maximum.
        """

        def joined(found: Arrays) -> dict[str, extremes.Extreme]:
            names = (name for name in self.work.extremes if name in found)
            return {name: join(name, found[name], found[ties_of(name)]) for name in names}

        if seeded := [name for name in self.work.extremes if f"d{name}" in operands]:
            inputs = {name: array for name, array in operands.items() if not name.startswith("d")}
            operands = operands | {
                f"d{name}": jnp.broadcast_to(operands[f"d{name}"], share.shape).astype(share.dtype) * share
                for name, (*_, share) in joined(run(self._with_ties(seeded), inputs)).items()
            }
        found = run(self._with_ties(self.results), operands)
        for name, extreme in joined(found).items():
            found |= {name: extreme.value, ties_of(name): extreme.ties}
        return {name: found[name].astype(dtype) for name, dtype in self.result_dtypes}

    def _with_ties(self, results: Collection[str]) -> list[str]:
        pairs = ((name, ties_of(name)) for name in self.work.extremes)
        more = (name for pair in pairs if not set(pair).isdisjoint(results) for name in pair)
        return list(dict.fromkeys([*results, *more]))

    def reference(self, operands: Arrays) -> Arrays:
        found = self._of_block(self.results, operands)
        return {name: found[name].astype(dtype) for name, dtype in self.result_dtypes}

    def xla(self, operands: Arrays) -> Arrays:
        return self._in_blocks("cpu", operands)

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        return self._in_blocks("cuda", self.for_sending(operands))

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        """A block cut from sharded rows would move between devices."""
        return self.reference(operands)

    def remark(self, shards: int) -> str:
        return "its rows can't be cut here, so they run as one block" if shards > 1 else ""

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        work = self.work

        def on_this_device(names: Collection[str], operands: Arrays) -> Arrays:
            own = dict(work.dtypes) | self.dtypes
            dtypes = {name: own.get(name, FLOAT32) for name in names}
            widened = ((name, wide(dtype) if work.lacks(name) else dtype) for name, dtype in dtypes.items())
            parts = run(dataclasses.replace(self, result_dtypes=tuple(widened)), operands)
            apart = [name for each in work.extremes for name in _kin(each)]
            return {name: part if name in apart else shards.total(name, part) for name, part in parts.items()}

        def join(name: str, part: Array, ties: Array) -> extremes.Extreme:
            return extremes.of_devices(work.extremes[name], part, ties, work.split_along(name, shards.axes))

        return self._joining_extremes(on_this_device, join, operands)


def _kin(extreme: str) -> tuple[str, ...]:
    return extreme, ties_of(extreme), f"d{extreme}"


class TiledForward(TiledStage):
    name = "tiled_forward"


class TiledBackward(TiledStage):
    name = "tiled_backward"
