// The vector code that unpacks frozen weights. Like types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// A matrix of int8 codes, or of 4-bit ones in which each byte has two rows, the even one in its low half.
// Each `block` of rows has a row of scales.
struct Codes {
  const std::uint8_t* bytes = nullptr;
  const float* scales = nullptr;
  const float* table = nullptr;  // What each of the 16 codes stands for. It is null for int8.
  Index cols = 0, block = 1;
  DType round_to = DType::kF32;
};

struct PackedKernels {
  void (*unpack)(const Codes& from, Block block, float* to, Index stride);
};

}  // namespace jaxops
