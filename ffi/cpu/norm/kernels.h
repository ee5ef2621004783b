// What the norms' vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// The rows to normalise: those of x + residual, or of x alone. A layer norm `centres` them first.
struct NormRows {
  bool centres = false;
  Index rows = 0, cols = 0;
  Input x, residual;
};

// `mean` and `rstd`, the reciprocal of the deviation, have one value for each row. `mean` is only near the
// true mean, which float32 may not hold: both directions find the remainder themselves.
struct NormForward {
  NormRows input;
  float epsilon = 0;
  Output out, sum;  // Any result may be absent.
  float *mean = nullptr, *rstd = nullptr;
};

// dx and dresidual get the same values.
struct NormBackward {
  NormRows input;
  Input dout, dsum;
  const float *mean = nullptr, *rstd = nullptr;
  Output dx, dresidual;
};

// The vectors have a float for each column, and room up to a multiple of kMaxWidth. Only `gain` is required.
struct NormKernels {
  void (*forward)(const NormForward& arrays, const float* gain, const float* bias);
  // Adds to dscale and dbias.
  void (*backward)(const NormBackward& arrays, const float* gain, float* dscale, float* dbias);
};

}  // namespace jaxops
