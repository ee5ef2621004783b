// The vector code of batch, group and instance norms. Like types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// out = activation((x - centre) * gain + offset + residual), with the three numbers given for each column.
// Every array of such numbers has room up to a multiple of kMaxWidth.
struct Normalised {
  Input x, residual;
  Input out;  // For a ReLU's backward. If present, it gives the slope.
  Activation activation = Activation::kIdentity;
  Index cols = 0;
  const float *centre = nullptr, *gain = nullptr, *offset = nullptr;
};

// With g = dout * slope: dx = g * gain + (x - centre) * along + shared, and dresidual = g.
struct NormalisedGradients {
  Output dx, dresidual;
  const float *along, *shared;
};

// Each takes the rows from `first` up to `end`.
struct GroupNormKernels {
  // Sets `centre` to the first row, and the others to the sums of x - centre and of its square.
  void (*moments)(Input x, Index cols, Index first, Index end, float* centre, float* sums, float* squares);
  void (*normalise)(const Normalised& job, Index first, Index end, Output out);
  // Sets them to the sums of g and of g * (x - centre).
  void (*correlate)(const Normalised& job, Index first, Index end, Input dout, float* sums, float* products);
  void (*differentiate)(const Normalised& job, Index first, Index end, Input dout,
                        const NormalisedGradients& to);
};

}  // namespace jaxops
