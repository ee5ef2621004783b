"""Which of JAX's primitives autocast treats how. It leaves any that isn't listed here in its own dtypes."""

from jax.extend.core import JaxprEqn, Literal


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("dot_general conv_general_dilated ragged_dot_general")

# One float operand, whose values only move.
MOVES = _names("""
    all_gather all_to_all broadcast_in_dim copy device_put dynamic_slice expand_dims name ppermute pvary
    reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile transpose unstack
""")
# Moves whose backward is a sum.
COPIES = _names("broadcast_in_dim pvary tile")
COMPARISONS = _names("argmax argmin eq ge gt is_finite le lt ne")

LOOKUPS = _names("gather scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
SUMS = _names("""
    cumlogsumexp cumprod cumsum psum psum_invariant reduce_prod reduce_scatter reduce_sum reduce_window_sum
""")
# Their results leave float16's range, or magnify their input's rounding. "square" also stands for x * x, and
# "reciprocal" for 1 / x.
_SENSITIVE = _names("""
    acos acosh asin atanh cosh digamma erf_inv exp exp2 expm1 integer_pow lgamma log log1p pow reciprocal
    rsqrt sinh square tan
""")
ELEMENTWISE = _SENSITIVE | _names("""
    abs add add_any asinh atan atan2 cbrt ceil clamp cos div erf erfc floor logistic max min mul neg
    one_minus_square rem round select_n sign sin sqrt sub tanh
""")
_OTHER = _names("""
    concatenate cummax cummin dynamic_update_slice pad reduce_max reduce_min reduce_window_max
    reduce_window_min select_and_gather_add select_and_scatter_add stack
""")
SELECTIONS = _names("approx_top_k argmax argmin reduce_max reduce_min sort top_k")
REDUCTIONS = _names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
# What a chain may hold: not communication, updates in place, or names that checkpoint policies read.
RECOMPUTABLE = (
    ELEMENTWISE
    | COMPARISONS
    | REDUCTIONS
    | _names("""
    and broadcast_in_dim concatenate convert_element_type copy dynamic_slice expand_dims gather iota not or
    pad pvary reshape rev sharding_constraint slice split squeeze stack stop_gradient tile transpose unstack
    xor
""")
)

FULL = {
    # With reduce_max in float32, softmax subtracts its maximum in float32 too.
    "O1": _SENSITIVE | SUMS | LOOKUPS | {"reduce_max"},
    "O2": LOOKUPS,
    "OD": frozenset[str](),
}
KNOWN = PRODUCTS | MOVES | COMPARISONS | LOOKUPS | SUMS | ELEMENTWISE | _OTHER

# Other names for the `low` and `full` arguments.
ALIASES = {
    "conv": "conv_general_dilated",
    "divide": "div",
    "embedding": "gather",
    "matmul": "dot_general",
    "multiply": "mul",
    "sigmoid": "logistic",
    "subtract": "sub",
    "sum": "reduce_sum",
}

SOLVERS = _names("""
    cholesky custom_linear_solve eig eigh geqrf hessenberg householder_product lu qr schur svd
    triangular_solve tridiagonal tridiagonal_solve
""")


def listed_name(eqn: JaxprEqn) -> str:
    """What autocast's lists call the equation."""
    name = eqn.primitive.name
    if name == "mul" and eqn.invars[0] is eqn.invars[1]:
        return "square"
    if name == "div" and isinstance(eqn.invars[0], Literal):
        return "reciprocal"
    return name
