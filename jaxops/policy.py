"""Mixed-precision policies, compatible with jmp's."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops.base import validate
from jaxops.base.casts import cast_floats
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS
from jaxops.base.paths import PathFilter

Tree = TypeVar("Tree")

# As jmp prints them.
_SHORT_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "full", FLOAT64: "f64"}
_DTYPES = {
    **{short: dtype for dtype, short in _SHORT_NAMES.items()},
    **{dtype.name: dtype for dtype in FLOATS},
    **{"fp16": FLOAT16, "fp32": FLOAT32, "fp64": FLOAT64, "f32": FLOAT32},
}
_KEYS = ("p", "params", "param", "c", "compute", "o", "output")


def half_dtype() -> DTypeLike:
    """bfloat16 on TPUs and float16 elsewhere, as in jmp. Starts JAX's back end."""
    return jnp.bfloat16 if jax.default_backend() == "tpu" else jnp.float16


def _parse_dtype(argument: str, name: str) -> np.dtype:
    name = validate.one_of(argument, name, [*_DTYPES, "half"])
    return np.dtype(half_dtype()) if name == "half" else _DTYPES[name]


@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes in which a model keeps its parameters, computes, and returns its output.

    The casts change float arrays of 16 bits or more. Integers, keys, 8-bit floats, loss scales and other
    leaves pass through. Their `keep_full` keeps chosen arrays in float32. It takes a function of paths such
    as "blocks/0/norm/scale", or regular expressions that are searched for in them, ignoring case.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> policy = jaxops.Policy(jnp.float32, jnp.bfloat16, jnp.float32)
        >>> policy.cast_to_compute({"w": jnp.ones(1), "step": jnp.array(3)})
        {'step': Array(3, dtype=int32...), 'w': Array([1], dtype=bfloat16)}
    """

    param_dtype: DTypeLike
    compute_dtype: DTypeLike
    output_dtype: DTypeLike

    def __post_init__(self) -> None:
        for field in ("param_dtype", "compute_dtype", "output_dtype"):
            value = getattr(self, field)
            if isinstance(value, str):
                value = _parse_dtype(field, value)
            validate.float_dtype(field, value)
            # Like jmp's, the fields are jax.numpy's scalar types, which can be called to make an array.
            object.__setattr__(self, field, getattr(jnp, np.dtype(value).name))

    def cast_to_param(self, x: Tree, *, keep_full: PathFilter = ()) -> Tree:
        """Casts the float arrays of a tree to the dtype of the parameters."""
        return cast_floats(x, self.param_dtype, keep_full)

    def cast_to_compute(self, x: Tree, *, keep_full: PathFilter = ()) -> Tree:
        """Casts the float arrays of a tree to the dtype of the computation."""
        return cast_floats(x, self.compute_dtype, keep_full)

    def cast_to_output(self, x: Tree, *, keep_full: PathFilter = ()) -> Tree:
        """Casts the float arrays of a tree to the dtype of the output."""
        return cast_floats(x, self.output_dtype, keep_full)

    def with_output_dtype(self, output_dtype: DTypeLike) -> "Policy":
        """A copy with another output dtype."""
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        dtypes = (self.param_dtype, self.compute_dtype, self.output_dtype)
        return "p={},c={},o={}".format(*(_SHORT_NAMES[np.dtype(dtype)] for dtype in dtypes))


def _is_dtype(value: Any) -> bool:
    """NumPy's and `jax.numpy`'s scalar types count."""
    if isinstance(value, type):
        return issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    return isinstance(value, np.dtype)


def is_policy(value: Any) -> bool:
    """Whether `get_policy` reads its kind. A module may have a `compute_dtype` too, but is callable."""
    return (
        isinstance(value, str)
        or _is_dtype(value)
        or (hasattr(value, "compute_dtype") and not callable(value))
    )


def get_policy(policy_name: Any) -> Policy:
    """Reads a policy from a string, ignoring case and spaces, or from a dtype, `Policy` or `jmp.Policy`.

    A role that is named twice raises.

    Args:
        policy_name: One dtype for all three roles, or comma-separated `role=dtype` parts. The roles are `p`
            (`params`), `c` (`compute`) and `o` (`output`). Parameters default to float32, compute to the
            parameters' dtype, and output to the compute dtype.

    Example:
        >>> import jaxops
        >>> print(jaxops.get_policy("compute = BF16"))
        p=full,c=bf16,o=bf16
    """
    if hasattr(policy_name, "compute_dtype"):
        return Policy(policy_name.param_dtype, policy_name.compute_dtype, policy_name.output_dtype)
    if _is_dtype(policy_name):
        validate.float_dtype("a policy's dtype", policy_name)
        return Policy(policy_name, policy_name, policy_name)
    if not isinstance(policy_name, str):
        raise TypeError(
            f"policy must be a Policy, a dtype or a string such as 'p=f32,c=bf16'; got {policy_name!r}"
        )
    if "=" not in policy_name:
        dtype = _parse_dtype("a policy without '='", policy_name)
        return Policy(dtype, dtype, dtype)

    roles: dict[str, np.dtype] = {}
    for part in filter(str.strip, policy_name.split(",")):
        if part.count("=") != 1:
            raise ValueError(f"policy {policy_name!r} must be comma-separated role=dtype parts; got {part!r}")
        key, name = part.split("=")
        role = validate.one_of(f"a role in policy {policy_name!r}", key, _KEYS)[0]
        if role in roles:
            raise ValueError(f"policy {policy_name!r} sets {key.strip()!r} twice")
        roles[role] = _parse_dtype(f"a dtype in policy {policy_name!r}", name)
    param = roles.get("p", FLOAT32)
    compute = roles.get("c", param)
    return Policy(param, compute, roles.get("o", compute))


def compute_dtype(policy: Any) -> np.dtype:
    return validate.float_dtype("the policy's compute_dtype", get_policy(policy).compute_dtype)
