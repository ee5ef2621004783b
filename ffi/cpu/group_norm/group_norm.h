// Normalises [examples, rows, channels] over the rows and over each group of channels. A batch norm has one
// example, and a group for each channel.
#pragma once

#include "cpu/parallel.h"

namespace jaxops {

struct GroupNorm {
  Index examples = 0, rows = 0, channels = 0, groups = 1;
  Input x, residual;
  const float *scale = nullptr, *bias = nullptr;  // Either may be null.
  float epsilon = 0;
  Activation activation = Activation::kIdentity;
};

// Each is [examples, groups]. The true mean is `mean` plus `remainder`, which float32 can't add.
template <typename T>
struct GroupStatistics {
  T *mean, *remainder, *variance;
};

// `out` may be absent.
void GroupNormForward(const Context& context, const GroupNorm& norm, Output out,
                      GroupStatistics<float> statistics);

// Any may be absent but `dout`. `out` is as in Normalised.
struct GroupNormGradients {
  Input dout, out;
  const float *dmean = nullptr, *dvariance = nullptr;
  Output dx, dresidual;
  float *dscale = nullptr, *dbias = nullptr;
};

void GroupNormBackward(const Context& context, const GroupNorm& norm, GroupStatistics<const float> statistics,
                       const GroupNormGradients& gradients);

}  // namespace jaxops
