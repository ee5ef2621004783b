"""The dtypes and activations that tests go through, listed apart from jaxops' own tables."""

import ml_dtypes
import numpy as np

F16, BF16, F32 = DTYPES = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32)))
HALVES = (F16, BF16)
ACTIVATIONS = ("relu", "squared_relu", "sigmoid", "silu", "gelu", "gelu_tanh")
