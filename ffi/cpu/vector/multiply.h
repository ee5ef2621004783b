// The innermost product: a few rows of the left operand, in L1, times a packed block, in L2.
#pragma once

#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE F32 AddProducts(const float* factor, F32 column, F32 sum) {
  return Fma(Splat(*factor), column, sum);
}

template <auto add_products, int rows>
void MultiplyRows(const float* left, const float* right, Index cols, Index depth, const float* carry,
                  float* out) {
  const Index group_step = (depth + 3) / 4 * 4 * kTileCols;
  Index next_left = rows * kLeftStride;
  for (Index col = 0; col < cols; col += kTileCols, right += group_step) {
    F32 sums[rows][kTileParts];
    JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
      JAXOPS_UNROLL for (int v = 0; v < kTileParts; ++v) sums[r][v] = F32{};
      for (Index line = 0; line < kTileCols; line += 16)
        PrefetchLine(carry ? carry : out, 4, r * cols + col + line);
    }
    // Each group fetches its share of the rows that the next call will use.
    for (Index line = 0; line < rows * kLeftStride * kTileCols / kBlockCols; line += 16, next_left += 16) {
      PrefetchLine(left, 4, next_left);
    }

    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
      F32 column[kTileParts];
      JAXOPS_UNROLL for (int v = 0; v < kTileParts; ++v) column[v] =
          LoadRegister(right + k * kTileCols + v * kLanes);
      JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
        JAXOPS_UNROLL for (int v = 0; v < kTileParts; ++v) {
          sums[r][v] = add_products(left + r * kLeftStride + k, column[v], sums[r][v]);
        }
      }
    }

    JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
      JAXOPS_UNROLL for (int v = 0; v < kTileParts; ++v) {
        const Index at = r * cols + col + v * kLanes;
        StoreRegister(out + at, carry ? sums[r][v] + LoadRegister(carry + at) : sums[r][v]);
      }
    }
  }
}

template <auto add_products, int most = kTileRows>
void Multiply(const float* left, const float* right, Index rows, Index cols, Index depth, const float* carry,
              float* out) {
  if (rows == most) return MultiplyRows<add_products, most>(left, right, cols, depth, carry, out);
  if constexpr (most > 1) Multiply<add_products, most - 1>(left, right, rows, cols, depth, carry, out);
}

}  // namespace jaxops::JAXOPS_ISA
