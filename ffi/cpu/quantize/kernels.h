// The vector code that turns floats into int8 levels. Like types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// Each run of this many elements of the contraction is rotated: see jaxops/ops/linear/levels.py.
inline constexpr Index kRotationSize = 64;

// A peak is the bits of the largest magnitude. As integers, NaN is above inf, so neither gets lost.
using Peak = std::int32_t;

// `rotated` has the block's rows, each padded to a multiple of kRotationSize, and as many more as that takes
// along the contraction. A factor is what its line of the block is multiplied by before rounding.
struct Quantizer {
  // Raises the peak of each of the block's lines, which is a row or a column.
  void (*rotate)(const Source& from, Block block, float* rotated, Peak* peaks);
  // Writes each line to a row of `levels`.
  void (*round)(const float* rotated, Block block, const float* factors, std::int8_t* levels, Index stride);
};

struct QuantizeKernels {
  Quantizer rows, columns;
};

}  // namespace jaxops
