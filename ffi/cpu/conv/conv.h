// Convolutions with the channels last, and their two gradients. No array of patches is ever made.
#pragma once

#include "cpu/conv/geometry.h"
#include "cpu/parallel.h"

namespace jaxops {

// x is [pixels, groups * inputs], and w [taps, inputs, groups * outputs]. Both are rounded to `compute`.
struct Conv {
  Windows windows;
  Index groups = 1, inputs = 0, outputs = 0;
  DType compute = DType::kF32;

  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }
  Index taps() const { return windows[1].taps * windows[2].taps * windows[3].taps; }
};

// The sink's stride is the number of output channels.
void ConvForward(const Context& context, const Conv& conv, Input x, Input w, const Sink& out);
void ConvInputGradient(const Context& context, const Conv& conv, Input dz, Input w, Output dx);
void ConvKernelGradient(const Context& context, const Conv& conv, Input x, Input dz, Output dw);

// As in JAX, the first of equal maxima gets a window's gradient. The windows have no spacing.
void MaxPoolGradient(const Context& context, const Windows& windows, Index channels, const float* x,
                     const float* dout, float* dx);

}  // namespace jaxops
