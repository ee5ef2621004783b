// The innermost product: a few rows of the left operand, in L1, times a packed block, in L2.
#pragma once

#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

// A microkernel's arithmetic. Sums of any type are held in the bits of an F32.
struct FloatArithmetic {
  // What the sums of a packed row of the left operand start from.
  static JAXOPS_INLINE F32 Start(const float*) { return F32{}; }
  static JAXOPS_INLINE F32 AddProducts(const float* word, F32 column, F32 sum) {
    return Fma(Splat(*word), column, sum);
  }
  static JAXOPS_INLINE F32 Add(F32 a, F32 b) { return a + b; }
};

// One register tile: `rows` from `row` on, by `groups` of columns from `col` on.
template <typename Arithmetic, int rows, int groups>
void MultiplyRegisters(const Strip& strip, Index row, Index col) {
  constexpr int kVectors = groups * kTileParts;
  const Index depth = strip.depth, group_step = strip.group_step, stride = strip.stride;
  const float* const left = strip.left + row * kLeftStride;
  const float* const right = strip.right + col / kTileCols * group_step;
  const float* const carry = strip.carry ? strip.carry + row * stride + col : nullptr;
  float* const out = strip.out + row * stride + col;

  F32 sums[rows][kVectors];
  JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
    JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Arithmetic::Start(left + r * kLeftStride);
    for (Index line = 0; line < groups * kTileCols; line += 16)
      PrefetchLine(carry ? carry : out, 4, r * stride + line);
  }
  // Each tile fetches its share of the rows that the next call will use.
  constexpr Index kShare = groups * kTileCols * kLeftStride / kBlockCols;
  const Index next_left = strip.rows * kLeftStride + col * rows * kLeftStride / kBlockCols;
  for (Index line = 0; strip.prefetches_left && line < rows * kShare; line += 16)
    PrefetchLine(left, 4, next_left + line);

  _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
    F32 column[kVectors];
    JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      column[v] = LoadRegister(right + v / kTileParts * group_step + k * kTileCols + v % kTileParts * kLanes);
    }
    JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
      JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Arithmetic::AddProducts(left + r * kLeftStride + k, column[v], sums[r][v]);
      }
    }
  }

  JAXOPS_UNROLL for (int r = 0; r < rows; ++r) {
    JAXOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = r * stride + v * kLanes;
      StoreRegister(out + at, carry ? Arithmetic::Add(sums[r][v], LoadRegister(carry + at)) : sums[r][v]);
    }
  }
}

// Spreads a strip's fetches over its groups of columns, since more at once would stall the multiplying.
class Fetcher {
 public:
  explicit Fetcher(const Strip& strip)
      : next_(strip.ahead),
        left_(strip.lines_ahead),
        share_(left_ ? left_ * kTileCols / strip.cols + 1 : 0) {}

  JAXOPS_INLINE void Fetch() {
    for (Index count = Least(share_, left_); count > 0; --count, --left_, --run_.count, run_.address += 64) {
      if (run_.count == 0) run_ = *next_++;
      __builtin_prefetch(reinterpret_cast<const void*>(run_.address), 0, 2);
    }
  }

 private:
  const Lines* next_;
  Lines run_{0, 0};
  Index left_;
  const Index share_;
};

// If it `widens`, tiles are half as tall and twice as wide, which takes fewer loads. No bit depends on that.
template <typename Arithmetic, bool widens, int rows = kTileRows>
void Multiply(const Strip& strip) {
  if constexpr (rows > 1) {
    if (strip.rows < rows) return Multiply<Arithmetic, widens, rows - 1>(strip);
  }
  Fetcher fetcher(strip);
  Index col = 0;
  if constexpr (widens) {
    constexpr int kFirst = 2 * rows > kTileRows ? (rows + 1) / 2 : rows;
    for (; col + 2 * kTileCols <= strip.cols; col += 2 * kTileCols) {
      fetcher.Fetch();
      MultiplyRegisters<Arithmetic, kFirst, 2>(strip, 0, col);
      fetcher.Fetch();
      if constexpr (kFirst < rows) MultiplyRegisters<Arithmetic, rows - kFirst, 2>(strip, kFirst, col);
    }
  }
  for (; col < strip.cols; col += kTileCols) {
    fetcher.Fetch();
    MultiplyRegisters<Arithmetic, rows, 1>(strip, 0, col);
  }
}

}  // namespace jaxops::JAXOPS_ISA
