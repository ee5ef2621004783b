// The norms, on threads.
#pragma once

#include "cpu/norm/kernels.h"
#include "cpu/parallel.h"

namespace jaxops {

// Each column is multiplied by offset + scale, or by 1 if there is no scale.
struct Gain {
  Input scale;
  float offset = 0;
};

void RunNormForward(const Context& context, const NormForward& arrays, Gain gain, Input bias);
void RunNormBackward(const Context& context, const NormBackward& arrays, Gain gain, Output dscale,
                     Output dbias);

}  // namespace jaxops
