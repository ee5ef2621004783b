// The innermost product: a few rows of the left operand, in L1, times a packed block, in L2.
#pragma once

#include "cpu/vector/formats.h"

namespace jaxops::JAXOPS_ISA {

template <int rows>
void MultiplyRows(const float* left, const float* right, Index cols, Index depth, const float* carry, float* out) {
  const Index group_step = (depth + 3) / 4 * 4 * kWidth;
  Index next_left = rows * kLeftStride;
  for (Index col = 0; col < cols; col += kWidth, right += group_step) {
    F32 sums[rows][kVectors];
    JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
      JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = F32{};
      for (Index line = 0; line < kWidth; line += 16) Prefetch(carry ? carry : out, DType::kF32, r * cols + col + line);
    }
    // Each group fetches its share of the rows that the next call will use.
    for (Index line = 0; line < rows * kLeftStride * kWidth / kBlockCols; line += 16, next_left += 16) {
      Prefetch(left, DType::kF32, next_left);
    }

    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
      const Floats column = Load(right + k * kWidth);
      JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
        const F32 factor = Splat(left[r * kLeftStride + k]);
        JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Fma(factor, column.part[v], sums[r][v]);
      }
    }

    JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
      JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index at = r * cols + col + v * kLanes;
        StoreRegister(out + at, carry ? sums[r][v] + LoadRegister(carry + at) : sums[r][v]);
      }
    }
  }
}

template <int most = kTileRows>
void Multiply(const float* left, const float* right, Index rows, Index cols, Index depth, const float* carry,
              float* out) {
  if (rows == most) return MultiplyRows<most>(left, right, cols, depth, carry, out);
  if constexpr (most > 1) Multiply<most - 1>(left, right, rows, cols, depth, carry, out);
}

}  // namespace jaxops::JAXOPS_ISA
