"""The first and last step of an elementwise stage in plain JAX. XLA fuses both into the arithmetic."""

from jaxops.backends.stage import Arrays, Stage
from jaxops.base.dtypes import working_dtype


def widened(stage: Stage, operands: Arrays) -> Arrays:
    working = working_dtype(*stage.dtypes.values(), *(operand.dtype for operand in operands.values()))
    return {name: operand.astype(working) for name, operand in operands.items()}


def rounded(stage: Stage, results: Arrays) -> Arrays:
    return {name: results[name].astype(dtype) for name, dtype in stage.result_dtypes}
