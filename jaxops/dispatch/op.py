"""What an op tells the dispatch layer."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxops.backends.shards import AxisLabels, Shapes
from jaxops.backends.stage import Arrays, Avals, Batchable, Run

# The gradients to compute, by operand. The dtype is float32 where a sum across devices follows.
Wanted = Mapping[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(Batchable, abc.ABC):
    """The static arguments of one call, with its rules.

    Its dtypes must not depend on its operands', which are widened when `vmap` will sum their gradients.
    """

    name: ClassVar[str]
    # Its name in autocast's lists, which `low` and `full` take. By default, `name`.
    listed_as: ClassVar[str | None] = None
    # Whether autocast runs it in the compute dtype, as it does products, or else like an elementwise step.
    multiplies: ClassVar[bool] = False
    # Whether autocast must not round its operands, even where only products read its results.
    reads_exactly: ClassVar[bool] = False
    # Whether autocast casts the operands that it `rounds` beforehand if they are activations, as it does
    # for a product. Their gradients are then in the compute dtype.
    takes_activations: ClassVar[bool] = False
    # Whether any operand that it `rounds` may be a `QuantizedArray`, since it only hands those to stages.
    takes_packed: ClassVar[bool] = False
    # Whether a checkpoint policy that saves products should save its results.
    is_saved_as_product: ClassVar[bool] = False
    results: tuple[str, ...] = ("out",)
    out_dtype: Any = None
    out_dtype_is_explicit: bool = False
    # Pairs of a key, for `named`, and a name for checkpoint policies. "" is all that it gives and saves.
    checkpoint_names: tuple[tuple[str, str], ...] = ()

    def named(self, key: str, array: jax.Array) -> jax.Array:
        for own, name in self.checkpoint_names:
            array = checkpoint_name(array, name) if own == key else array
        return array

    def in_dtype(self, dtype: Any) -> "Op":
        """The op as autocast runs it."""
        return self if self.out_dtype_is_explicit else dataclasses.replace(self, out_dtype=dtype)

    def dense_sizes(self, operands: Avals) -> tuple[Any, ...]:
        """If it is made of dense layers, their rows and then their widths, from the input to the output."""
        return ()

    def with_recipe(self, recipe: Any) -> "Op":
        """If it has `dense_sizes`, the op as autocast runs it in 8 bits."""
        return self

    def in_loop(self) -> "Op":
        """The op as autocast runs it inside a scan, which keeps what it saves for each of its steps."""
        return self

    def with_vmap_inside(self, mapped: frozenset[str], size: int) -> "Op | None":
        """If examples can't be differentiated apart, an op whose results and `mapped` operands have them."""
        return None

    @property
    def asks_for_precision(self) -> bool:
        """Whether it multiplies at a precision that the user chose, which autocast then leaves alone."""
        return False

    @property
    def contracted_axes(self) -> dict[str, int]:
        """If its result is a product, plus at most a bias: the axis that it sums in each factor."""
        return {}

    @property
    def summed_mesh_axes(self) -> tuple[Any, ...]:
        """Those that its forward itself sums over, so that each device's backward needs whole cotangents."""
        return ()

    @property
    def compute_dtype(self) -> Any:
        """That of the operands that it `rounds`."""
        return None

    def rounds(self, operand: str) -> bool:
        """If it `multiplies`, whether it takes only a copy of this operand in the compute dtype."""
        return False

    def decides_dtype(self, operand: str) -> bool:
        """Whether autocast counts this operand when it picks the widest."""
        return True

    @abc.abstractmethod
    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        """The results, and what the gradients of the `perturbed` operands will need."""

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        """Gradients by operand. Cotangents that are known to be zero are left out."""
        raise NotImplementedError

    @abc.abstractmethod
    def labels(self, shapes: Shapes) -> AxisLabels:
        """Names the axes of operands and results, as einsum does. Those labelled None are never sharded.

        Where operands are sharded differently, the one listed first stays as it is.
        """

    def on_shards(
        self, call: Callable[["Op", Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        """Runs on local shards, given the mesh axes of each sharded label. `call` runs an op locally."""
        return call(self, operands)


def listed_ops(kind: type[Op] = Op) -> dict[str, bool]:
    """The names in autocast's lists of every op that is defined, and whether it multiplies."""
    listed = {}
    for each in kind.__subclasses__():
        # An op whose name varies goes by the names of JAX's primitives.
        if isinstance(name := each.listed_as or getattr(each, "name", None), str):
            listed[name] = each.multiplies
        listed |= listed_ops(each)
    return listed


def gradient_dtypes(wanted: Wanted, order: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    """The `result_dtypes` of a backward stage, which calls the gradient of x "dx"."""
    return tuple((f"d{name}", wanted[name].dtype) for name in order if name in wanted)


def by_operand(gradients: Arrays) -> Arrays:
    return {name.removeprefix("d"): gradient for name, gradient in gradients.items()}


def labels_except(axis: int, rank: int) -> tuple[Hashable, ...]:
    """Labels for an op that needs all of one axis, counted from the end, on each device."""
    return tuple(None if other == axis else other for other in range(-rank, 0))
