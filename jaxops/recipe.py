"""Which 8-bit formats a layer's three matmuls use."""

import dataclasses
import warnings
from typing import Any

import jax.numpy as jnp

from jaxops.backends import devices
from jaxops.base import validate

PRODUCT_NAMES = ("forward", "dx", "dw")
NO_UNIT = "this device has no unit for"
_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")
# docs/8-bit.md says where they come from.
_LEAST_SIDE_OF_INT8_ON_A_CPU, _LEAST_SIDE = 192, 1024


@dataclasses.dataclass(frozen=True)
class Format:
    """How one operand of a matmul is rounded to 8 bits.

    Args:
        dtype: "int8", "float8_e4m3fn" or "float8_e5m2".
        scale: "line" for a scale on each row or column that the matmul sums along, or "tensor" for one in
            all. It comes from the largest magnitude. For floats it is a power of two.
        rotate: Whether each run of 64 elements along the sum is first multiplied by a Hadamard matrix, which
            spreads an outlier over the run. Both operands must agree, and then their rotations cancel.
    """

    dtype: str
    scale: str = "line"
    rotate: bool = False

    def __post_init__(self) -> None:
        is_type = isinstance(self.dtype, type | jnp.dtype)
        name = jnp.dtype(self.dtype).name if is_type else self.dtype
        object.__setattr__(self, "dtype", validate.one_of("dtype", name, _DTYPES))
        object.__setattr__(self, "scale", validate.one_of("scale", self.scale, ("line", "tensor")))
        object.__setattr__(self, "rotate", validate.flag("rotate", self.rotate))

    @property
    def kind(self) -> str:
        """Either "int8" or "fp8"."""
        return "int8" if self.dtype == "int8" else "fp8"


Formats = tuple[Format, Format]
INT8 = Format("int8", "line", rotate=True)
_E4M3, _E5M2 = Format("float8_e4m3fn", "tensor"), Format("float8_e5m2", "tensor")
_NAMED = {
    "int8": dict.fromkeys(PRODUCT_NAMES, (INT8, INT8)),
    "fp8": {"forward": (_E4M3, _E4M3), "dx": (_E5M2, _E4M3), "dw": (_E4M3, _E5M2)},
}


def _checked_formats(product: str, entry: Any) -> Formats | None:
    if entry is None:
        return None
    if isinstance(entry, str):
        return _NAMED[validate.one_of(product, entry, _NAMED)][product]
    pair = (entry, entry) if isinstance(entry, Format) else entry
    if not (isinstance(pair, tuple | list) and [type(each) for each in pair] == [Format, Format]):
        raise TypeError(f"{product} must be None, 'int8', 'fp8', a Format or a pair of them; got {entry!r}")
    left, right = pair
    if (left.kind, left.rotate) != (right.kind, right.rotate):
        raise ValueError(
            f"the operands of {product} must both be int8 or both floats, and agree on rotate; got {entry!r}"
        )
    return left, right


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The formats of a dense layer's three matmuls, for `quantize=`.

    Each is "int8", "fp8", a `Format` for both operands, a pair of `Format`s, or None for the compute dtype.
    `quantize="int8"` is short for `Recipe("int8", "int8", "int8")`, and likewise "fp8".

    Args:
        forward: For `x @ w`.
        dx: For `dout @ w.T`.
        dw: For `x.T @ dout`.
        least_side: Autocast quantises a layer only if its rows, inputs and outputs all number at least this.
            By default 192 for int8 on a CPU, and otherwise 1,024.

    Example:
        >>> import jaxops
        >>> jaxops.Recipe(forward="fp8", dx="fp8", dw=None).dx[0]
        Format(dtype='float8_e5m2', scale='tensor', rotate=False)
    """

    forward: Any = None
    dx: Any = None
    dw: Any = None
    least_side: int | None = None

    def __post_init__(self) -> None:
        for product in PRODUCT_NAMES:
            object.__setattr__(self, product, _checked_formats(product, getattr(self, product)))
        if self.least_side is not None and (type(self.least_side) is not int or self.least_side < 0):
            raise ValueError(f"least_side must be None or an integer from 0 up; got {self.least_side!r}")

    def __repr__(self) -> str:
        def shown(product: str) -> Any:
            entry = getattr(self, product)
            return next((name for name, named in _NAMED.items() if named[product] == entry), entry)

        fields = [f"{product}={shown(product)!r}" for product in PRODUCT_NAMES]
        fields += [f"least_side={self.least_side}"] * (self.least_side is not None)
        return f"Recipe({', '.join(fields)})"


def kinds_of(recipe: Recipe, products: tuple[str, ...] = PRODUCT_NAMES) -> list[str]:
    entries = (getattr(recipe, product) for product in products)
    return list(dict.fromkeys(entry[0].kind for entry in entries if entry))


def least_side(recipe: Recipe) -> int:
    if recipe.least_side is not None:
        return recipe.least_side
    is_cheap = kinds_of(recipe) == ["int8"] and devices.intended_platform() == "cpu"
    return _LEAST_SIDE_OF_INT8_ON_A_CPU if is_cheap else _LEAST_SIDE


def checked_recipe(quantize: Any) -> Recipe | None:
    """None if it quantises nothing."""
    if quantize is None or isinstance(quantize, Recipe):
        return quantize if quantize and kinds_of(quantize) else None
    if not isinstance(quantize, str) or quantize.strip().lower() not in _NAMED:
        raise ValueError(f"quantize must be None, 'int8', 'fp8' or a jaxops.Recipe; got {quantize!r}")
    return Recipe(quantize, quantize, quantize)


def warn_if_no_faster(recipe: Recipe | None) -> None:
    """It has this line and not the user's, so that Python shows it once for a whole model."""
    if lacking := [kind for kind in (kinds_of(recipe) if recipe else ()) if devices.lacks_unit_for(kind)]:
        warnings.warn(
            f"{NO_UNIT} {' or '.join(lacking)} matmuls, so no speed is gained. "
            "The numbers are those that a device with one would give.",
            RuntimeWarning,
            stacklevel=1,
        )
