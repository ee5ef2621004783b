// An operand of an int8 product: rotated along the contraction, and scaled by each line's largest magnitude.
#pragma once

#include <cstdint>

#include "cpu/parallel.h"
#include "cpu/quantize/kernels.h"

namespace jaxops {

inline Index PaddedDepth(Index depth) { return RoundUp(depth, kRotationSize); }

// `from` is [depth, lines] if it is `depth_major`, and otherwise [lines, depth]. `levels` is always
// [lines, PaddedDepth(depth)]. A line with an inf or a NaN gets a scale that isn't finite.
void Quantize(const Context& context, const Source& from, Index lines, Index depth, bool depth_major,
              std::int8_t* levels, float* scales);

}  // namespace jaxops
