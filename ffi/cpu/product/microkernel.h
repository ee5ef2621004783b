// Chooses a microkernel, and says how its packed blocks are sized.
#pragma once

#include "cpu/arrays.h"
#include "cpu/kernels.h"

namespace jaxops {

// The most products of int8 levels whose sum fits an int32.
inline constexpr Index kMaxIntegerDepth = 1 << 17;

// The fastest for operands that may be rounded to `compute`.
inline const Microkernel& SelectMicrokernel(const Kernels& kernels, DType compute) {
  if (compute == DType::kI8) return *kernels.levels;
  return compute == DType::kBF16 && kernels.pairs ? *kernels.pairs : *kernels.floats;
}

inline const Packers& PackersFor(const Microkernel& micro, bool depth_major) {
  return depth_major ? micro.of_rows : micro.of_columns;
}

inline Index Words(const Microkernel& micro, Index depth) { return CeilDiv(depth, micro.per_word); }
inline Index DeepestBlock(const Microkernel& micro) { return micro.per_word * kBlockDepth; }

}  // namespace jaxops
