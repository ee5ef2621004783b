// The innermost product of a convolution, which reads its windows in place.
#pragma once

#include "cpu/vector/multiply.h"

namespace jaxops::JAXOPS_ISA {

template <typename Arithmetic, bool by_column, int rows, int vectors>
void GatherRegisters(const Gathered& product, Index row, Index col) {
  const Index step = product.step, right_step = product.right_step, group_step = product.group_step;
  const float* right = product.right + col / kTileCols * group_step;
  const float* lefts[rows];
  F32 sums[rows][vectors];
  JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
    lefts[r] = product.lefts[row + r];
    JAXOPS_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = F32{};
  }

  for (const Run* run = product.runs; run != product.runs + product.run_count; ++run) {
    Index at = run->offset + (by_column ? col : 0);
    const Index end = at + run->count * step;
    do {
      F32 column[vectors];
      JAXOPS_UNROLL for (int v = 0; v < vectors; ++v) {
        column[v] = LoadRegister(right + v / kTileParts * group_step + v % kTileParts * kLanes);
      }
      JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
        JAXOPS_UNROLL for (int v = 0; v < vectors; ++v) {
          sums[r][v] = by_column ? Fma(LoadRegister(lefts[r] + at + v * kLanes), column[v], sums[r][v])
                                 : Arithmetic::AddProducts(lefts[r] + at, column[v], sums[r][v]);
        }
      }
      at += step, right += right_step;
    } while (at != end);
  }

  const Index stride = product.stride;
  const bool adds = product.adds;
  float* const out = product.out + row * stride + col;
  JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
    JAXOPS_UNROLL for (int v = 0; v < vectors; ++v) {
      float* const at = out + r * stride + v * kLanes;
      StoreRegister(at, adds ? sums[r][v] + LoadRegister(at) : sums[r][v]);
    }
  }
}

// Each tile is the widest that the remaining columns fill. No bit depends on that.
template <typename Arithmetic, bool by_column = false>
void Gather(const Gathered& product) {
  constexpr bool kWidens = kTileRows == 12;
  for (Index col = 0; col < product.cols;) {
    const Index rest = product.cols - col;
    const bool is_wide = kWidens && rest > 2 * kTileCols - kLanes;
    for (Index row = 0; row < product.rows; row += is_wide ? kTileRows / 2 : kTileRows) {
      if (!is_wide) {
        (rest > kLanes ? GatherRegisters<Arithmetic, by_column, kTileRows, kTileParts>
                       : GatherRegisters<Arithmetic, by_column, kTileRows, 1>)(product, row, col);
      } else if constexpr (kWidens) {
        GatherRegisters<Arithmetic, by_column, kTileRows / 2, 2 * kTileParts>(product, row, col);
      }
    }
    col += is_wide ? 2 * kTileCols : kTileCols;
  }
}

}  // namespace jaxops::JAXOPS_ISA
