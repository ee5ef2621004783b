// Addressing within arrays, for the drivers.
#pragma once

#include <vector>

#include "cpu/types.h"

namespace jaxops {

using Shape = std::vector<Index>;

constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index RoundUp(Index a, Index b) { return CeilDiv(a, b) * b; }

inline Index Bytes(DType dtype, Index count) {
  return count * (dtype == DType::kF32 ? 4 : dtype == DType::kI8 ? 1 : 2);
}

// The array from element `start` on. An absent one stays absent.
inline Input From(Input array, Index start) {
  return {array.data ? static_cast<const char*>(array.data) + Bytes(array.dtype, start) : nullptr,
          array.dtype};
}

inline Output From(Output array, Index start) {
  return {array.data ? static_cast<char*>(array.data) + Bytes(array.dtype, start) : nullptr, array.dtype};
}

}  // namespace jaxops
